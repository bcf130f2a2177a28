"""The options that `MemoryGuard` and `Guard` share, checked at construction."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from guardtrain.common.dirpaths import check_dirpath
from guardtrain.common.job_names import check_name
from guardtrain.common.sizes import Size, parse_size
from guardtrain.compiling.rungs import USER, Rung, build_ladder
from guardtrain.events import Event


@dataclass(frozen=True)
class Options:
    """What a guard was asked to do.

    Attributes:
        stops, skips: Whether `on_limit` is ``"stop"``, and whether `on_oom` is ``"skip"``.
        tracks: Whether memory is read and logged. Not so for `AutoCompile`.
        compiles: Whether compiled code is looked after. Not so for `MemoryMonitor`.
        intervenes: Whether growth is diagnosed and acted on. Not so for `MemoryMonitor` or `AutoCompile`.
        resume: True, False, or the job's lasting name.
        spill: True, False, or the absolute path of the folder.
        tries_smallest_cure: Whether `fallback` was left to the guard.
    """

    rungs: list[Rung] = field(default_factory=lambda: [USER])
    max_growth: Size = field(default=Size(0.1, is_share=True))
    host_limit: Size | None = None
    device_limit: Size | None = None
    stops: bool = False
    ignore: tuple[str, ...] = ()
    dirpath: str | None = None
    on_event: Callable[[Event], object] | None = None
    tracks: bool = True
    compiles: bool = True
    intervenes: bool = False
    skips: bool = False
    resume: bool | str = False
    spill: bool | str = False
    tries_smallest_cure: bool = False


def check_options(given: Mapping[str, Any]) -> Options:
    """Check the arguments of `MemoryGuard` or `Guard`, which `given` has by name. Any others in it are passed over.

    Raises:
        ValueError: Naming the value that is wrong, and the choices.
    """
    return Options(
        on_event=_check_on_event(given["on_event"]),
        rungs=build_ladder(given["compile"], given["fallback"]),
        max_growth=parse_size(given["max_growth"], "max_growth"),
        host_limit=_check_limit(given["host_limit"], "host_limit"),
        device_limit=_check_limit(given["device_limit"], "device_limit"),
        stops=_check_choice(given["on_limit"], "on_limit", "stop", "warn") == "stop",
        skips=_check_choice(given["on_oom"], "on_oom", "raise", "skip") == "skip",
        resume=_check_resume(given["resume"]),
        ignore=_check_patterns(given["ignore"]),
        dirpath=check_dirpath(given["dirpath"]),
        intervenes=True,
        tries_smallest_cure=given["fallback"] is None,
    )


def takes_one_argument(function: object) -> TypeGuard[Callable[[Any], object]]:
    """Tell whether the value can be called with one positional argument."""
    if not callable(function):
        return False
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature to check
        pass
    return True


def _check_on_event(on_event: object) -> Callable[[Event], object] | None:
    if on_event is None or takes_one_argument(on_event):
        return on_event
    raise ValueError(f"on_event={on_event!r} is not callable with an Event. Use a function that takes one, or None.")


def _check_limit(limit: object, option: str) -> Size | None:
    return None if limit is None else parse_size(limit, option)


def _check_choice(value: object, option: str, *choices: str) -> str:
    choice = value.strip().lower() if isinstance(value, str) else None
    if choice is None or choice not in choices:
        raise ValueError(f"{option}={value!r} is not a choice. Use {' or '.join(map(repr, choices))}.")
    return choice


def _check_resume(resume: object) -> bool | str:
    if isinstance(resume, str):
        return check_name(resume, "resume=")
    if not isinstance(resume, bool):
        raise ValueError(
            f"resume={resume!r} is not a choice. Use True, False or a job's name, and give a path to fit as ckpt_path."
        )
    return resume


def _check_patterns(ignore: Any) -> tuple[str, ...]:
    if ignore is None or (isinstance(ignore, str) and not ignore):
        return ()
    is_list = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns = tuple(ignore) if is_list else (ignore,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"ignore has {pattern!r:.80}, which is not text. Use patterns such as 'model.replay*'.")
        if "," in re.sub(r"[\[(].*[\])]", "", pattern):
            raise ValueError(f"ignore has {pattern!r:.80}, which would match no holder. Give the patterns as a list.")
    return patterns
