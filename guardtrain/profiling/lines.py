"""`profile_lines`: the memory that each line of a function takes."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, ParamSpec, TextIO, TypeVar, overload

import torch

from guardtrain.common.text import terminal_text
from guardtrain.common.user_code import format_location
from guardtrain.profiling.line_events import LineEvents
from guardtrain.profiling.line_recorder import LineRecorder

P = ParamSpec("P")
R = TypeVar("R")
File = str | os.PathLike[str] | TextIO | None
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@overload
def profile_lines(function: Callable[P, R], *, file: File = None) -> Callable[P, R]: ...


@overload
def profile_lines(*, file: File = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def profile_lines(function: Callable[..., Any] | None = None, *, file: File = None) -> Callable[..., Any]:
    """After each call of a function, write a table of what each of its lines did to memory.

    Compiled code runs in eager during the call. A debugger or coverage goes on working.

    Args:
        function: The function. Leave it out to get a decorator.
        file: A path to append the tables to, or an open text file. None for standard output.

    Raises:
        TypeError: If `function` is not a plain Python function or method, or `file` is neither a path nor a file.
        ValueError: If `file` is a folder, or its folder is missing.

    Example:
        >>> @profile_lines(file="memory.txt")
        ... def evaluate(model, batch):
        ...     return model(batch)
    """
    file = _check_file(file)
    if function is None:
        return functools.partial(profile_lines, file=file)
    code = _code_of(function)
    running_on: set[int] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def profile(args: Any, kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in running_on:  # a recursive call belongs to the outermost one's table
            return function(*args, **kwargs)
        recorder = LineRecorder()
        events = LineEvents(lambda each: each is code, lambda frame, event, _: recorder.on_event(event, frame.f_lineno))
        running_on.add(thread)
        try:
            recorder.start()
            with events:
                return function(*args, **kwargs)
        finally:
            recorder.close()
            running_on.discard(thread)
            title = terminal_text(format_location(code.co_filename, code.co_firstlineno, code.co_name))
            note = " (incomplete: a debugger took over)" if events.was_displaced else ""
            _write(f"{title}{note}\n{recorder.table(code).text()}\n\n", file)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return profile(args, kwargs)

    return wrapper


def _code_of(function: Callable[..., Any]) -> CodeType:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType) or isinstance(function, (staticmethod, classmethod)):
        raise TypeError(
            f"profile_lines needs a Python function, not a {type(function).__name__}. Put @profile_lines directly "
            "above the def, give a module's `forward` in place of the module, and give a path as file=."
        )
    if code.co_flags & _SUSPENDS:
        raise TypeError(
            f"profile_lines cannot follow {code.co_name}, a generator or coroutine. Profile the function that runs it."
        )
    return code


def _check_file(file: File) -> Path | TextIO | None:
    if isinstance(file, (str, os.PathLike)):
        path = Path(file).expanduser().absolute()
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"file={file!r} cannot be written. Give the path of a file in a folder that exists.")
        return path
    if file is not None and not hasattr(file, "write"):
        raise TypeError(f"file={file!r} is neither a path nor an open text file. Leave it out for standard output.")
    return file


def _write(text: str, file: File) -> None:
    if isinstance(file, (str, os.PathLike)):
        with open(file, "a", encoding="utf-8") as opened:
            opened.write(text)
    else:
        stream = sys.stdout if file is None else file
        stream.write(text)
        if hasattr(stream, "flush"):
            stream.flush()
