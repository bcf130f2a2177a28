"""The options that `MemoryGuard` and `Guard` share, checked at construction."""

import inspect
import re
from collections.abc import Callable, Iterable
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
        tracks: Whether memory is read and logged. Not so for `AutoCompile`.
        compiles: Whether compiled code is looked after. Not so for `MemoryMonitor`.
        intervenes: Whether growth is diagnosed and acted on. Not so for `MemoryMonitor` or `AutoCompile`.
        resume: True, False, or the job's lasting name.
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
    tries_smallest_cure: bool = False


def check_options(
    *,
    compile: object,
    fallback: object,
    max_growth: object,
    host_limit: object,
    device_limit: object,
    on_limit: object,
    on_oom: object,
    resume: object,
    ignore: object,
    dirpath: object,
    on_event: object,
) -> Options:
    """Read what the user passed.

    Raises:
        ValueError: Naming the value that is wrong, and the choices.
    """
    if on_event is not None and not takes_one_argument(on_event):
        raise ValueError(
            f"on_event={on_event!r} is not callable with an Event. Use a function that takes one, or None."
        )
    return Options(
        rungs=build_ladder(compile, fallback),
        max_growth=parse_size(max_growth, "max_growth"),
        host_limit=None if host_limit is None else parse_size(host_limit, "host_limit"),
        device_limit=None if device_limit is None else parse_size(device_limit, "device_limit"),
        stops=_check_choice(on_limit, "on_limit", "stop", "warn") == "stop",
        skips=_check_choice(on_oom, "on_oom", "raise", "skip") == "skip",
        resume=_check_resume(resume),
        ignore=_check_patterns(ignore),
        dirpath=check_dirpath(dirpath),
        on_event=on_event,
        intervenes=True,
        tries_smallest_cure=fallback is None,
    )


def takes_one_argument(function: object) -> TypeGuard[Callable[[Any], object]]:
    if not callable(function):
        return False
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature to check
        pass
    return True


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


def _check_patterns(ignore: object) -> tuple[str, ...]:
    if ignore is None or (isinstance(ignore, str) and not ignore):
        return ()
    patterns = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"ignore has {pattern!r:.80}, which is not text. Use patterns such as 'model.replay*'.")
        if "," in re.sub(r"[\[(].*[\])]", "", pattern):
            raise ValueError(f"ignore has {pattern!r:.80}, which would match no holder. Give the patterns as a list.")
    return patterns
