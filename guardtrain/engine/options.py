"""The options that `MemoryGuard` and `Guard` share, checked at construction."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from guardtrain.common.dirpaths import check_dirpath
from guardtrain.common.job_names import check_name
from guardtrain.common.sizes import Size, parse_size
from guardtrain.compiling.rungs import USER, Rung, build_ladder
from guardtrain.events import Event

_NO_FOLDERS = ("true", "yes", "on", "1", "false", "no", "off", "0", "none", "null")  # these were meant as flags


@dataclass(frozen=True)
class Options:
    """What a guard was asked to do.

    Attributes:
        stops, skips: Whether `on_limit` is ``"stop"``, and whether `on_oom` is ``"skip"``.
        tracks: Whether memory is read and logged. Not so for `AutoCompile`.
        compiles: Whether compiled code is looked after. Not so for `MemoryMonitor`.
        intervenes: Whether growth is diagnosed and acted on. Not so for `MemoryMonitor` or `AutoCompile`.
        resume: True, False, or the job's lasting name.
        spill: True, False, or the absolute path of the folder. It is False if `on_limit` is ``"warn"``.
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
    stops = _check_choice(given["on_limit"], "on_limit", "stop", "warn") == "stop"
    spill = _check_spill(given["spill"])
    return Options(
        on_event=_check_on_event(given["on_event"]),
        rungs=build_ladder(given["compile"], given["fallback"]),
        max_growth=parse_size(given["max_growth"], "max_growth"),
        host_limit=_check_limit(given["host_limit"], "host_limit"),
        device_limit=_check_limit(given["device_limit"], "device_limit"),
        stops=stops,
        skips=_check_choice(given["on_oom"], "on_oom", "raise", "skip") == "skip",
        resume=_check_resume(given["resume"]),
        spill=spill if stops else False,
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


def _check_spill(spill: object) -> bool | str:
    if isinstance(spill, bool):
        return spill
    path = os.fspath(spill) if isinstance(spill, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ValueError(f"spill={spill!r} is not a choice. Use True, False or the path of a folder.")
    if isinstance(spill, str) and spill.strip().lower() in _NO_FOLDERS:
        raise ValueError(
            f"spill={spill!r} is text, so it would name a folder. Use True or False without quotes, "
            f"or './{spill.strip()}' for that folder."
        )
    if "://" in path:
        raise ValueError(f"spill={spill!r} is a URL. Use a folder on a local disk, or True to have one chosen.")
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    for place in (folder, *folder.parents):
        if os.path.exists(place) and not os.path.isdir(place):
            raise ValueError(f"spill={spill!r} cannot be a folder, since {place} is a file. Use a folder.")
    return str(folder)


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
