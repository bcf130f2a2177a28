"""`profile_lines`: the memory that each line of a function takes."""

import functools
import inspect
import linecache
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ParamSpec, TextIO, TypeVar, overload

import torch

from guardtrain.common.sizes import MIB, format_size
from guardtrain.common.text import terminal_text
from guardtrain.common.user_code import format_location
from guardtrain.profiling.ledger import StorageLedger
from guardtrain.profiling.line_events import LineEvents
from guardtrain.profiling.storages import StorageWatcher
from guardtrain.profiling.tables import Table
from guardtrain.sensing.process import open_process

P = ParamSpec("P")
R = TypeVar("R")
File = str | os.PathLike[str] | TextIO | None
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@overload
def profile_lines(function: Callable[P, R], *, file: File = None) -> Callable[P, R]: ...


@overload
def profile_lines(*, file: File = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def profile_lines(function: Callable[..., Any] | None = None, *, file: File = None) -> Callable[..., Any]:
    """Decorate a function to write, after each call, a table of what each of its lines did to memory.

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
    profiling_threads: set[int] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def profile(args: Any, kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in profiling_threads:  # a recursive call belongs to the outermost one's table
            return function(*args, **kwargs)
        recorder = _LineRecorder()
        events = LineEvents(wants=lambda called: called is code, listener=recorder.on_event)
        profiling_threads.add(thread)
        try:
            recorder.start()
            with events:
                return function(*args, **kwargs)
        finally:
            recorder.close()
            profiling_threads.discard(thread)
            title = terminal_text(format_location(code.co_filename, code.co_firstlineno, code.co_name))
            note = " (incomplete: a debugger took over)" if events.was_displaced else ""
            _write(f"{title}{note}\n{recorder.table(code).text()}\n\n", file)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return profile(args, kwargs)

    return wrapper


def _code_of(function: Callable[..., Any]) -> CodeType:
    """Return the code of `function` under its decorators, or refuse a function whose lines cannot be followed."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType) or isinstance(function, (staticmethod, classmethod)):
        raise TypeError(
            f"profile_lines needs a Python function, not a {type(function).__name__}. Put @profile_lines directly "
            "above the def, give a module's `forward` in place of the module, and give a path as file=."
        )
    if code.co_flags & _GENERATOR_FLAGS:
        raise TypeError(
            f"profile_lines cannot follow {code.co_name}, a generator or coroutine. Profile the function that runs it."
        )
    return code


def _check_file(file: File) -> Path | TextIO | None:
    """Check the option `file`, and make a path absolute, since the working folder may change before a call."""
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
        return
    stream = sys.stdout if file is None else file
    stream.write(text)
    if hasattr(stream, "flush"):
        stream.flush()


@dataclass
class _TensorBytes:
    """The bytes of the tensors that one line made, either on the host or on devices.

    Attributes:
        kept: The most that was still alive when a run of the line ended.
    """

    made: int = 0
    alive: int = 0
    kept: int = 0

    def release(self, nbytes: int) -> None:
        self.alive -= nbytes


@dataclass
class _Line:
    """The figures of one line of source, over all its runs in one call."""

    hits: int = 0
    rss: int = 0
    increment: int = 0
    host: _TensorBytes = field(default_factory=_TensorBytes)
    device: _TensorBytes = field(default_factory=_TensorBytes)

    def end_run(self, *, rss_before: int, rss_after: int) -> None:
        self.rss = max(self.rss, rss_after)
        self.increment += rss_after - rss_before
        for tensors in (self.host, self.device):
            tensors.kept = max(tensors.kept, tensors.alive)

    def cells(self, *, shows_device: bool) -> list[str]:
        sizes = [self.host.made, self.host.kept]
        if shows_device:
            sizes += [self.device.made, self.device.kept]
        return [f"{self.hits:,}", f"{self.rss / MIB:,.1f}", f"{self.increment / MIB:+,.1f}", *map(format_size, sizes)]


class _LineRecorder(StorageWatcher):
    """A watcher that charges the process's growth, and each new storage, to the line that is running."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: defaultdict[int, _Line] = defaultdict(_Line)
        self._stack: list[_Line | None] = []  # the running line at each level of a recursion, None before the first
        self._ledger = StorageLedger()
        self._process = open_process(os.getpid())
        self._rss = self._process.resident()[0]

    def close(self) -> None:
        self.stop()
        self._process.close()

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """End the run of the last line, and follow a call, a return or a move to the next line."""
        rss = self._process.resident()[0]
        ended = self._running_line()
        if ended is not None:
            ended.end_run(rss_before=self._rss, rss_after=rss)
        self._rss = rss
        if event == "call":
            self._stack.append(None)
        elif event == "return":
            self._stack.pop()
        else:
            line = self._lines[frame.f_lineno]
            line.hits += 1
            self._stack[-1] = line

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        life = self._ledger.note_result(storage, is_new=is_new)
        line = self._running_line()
        if life is None or line is None:
            return
        tensors = line.host if life.device.type == "cpu" else line.device
        tensors.made += life.nbytes
        tensors.alive += life.nbytes
        life.on_end = tensors.release

    def table(self, code: CodeType) -> Table:
        """Return a table with a row for each line of `code`. A line that never ran has no figures."""
        shows_device = any(line.device.made for line in self._lines.values())
        columns = ["hits", "RSS MiB", "increment", "host made", "host kept"]
        if shows_device:
            columns += ["device made", "device kept"]
        rows = []
        for number, source in _source_lines(code).items():
            if number in self._lines:
                cells = self._lines[number].cells(shows_device=shows_device)
            else:
                cells = [""] * len(columns)
            rows.append([str(number), *cells, source])
        header = ["line", *columns, "source"]
        return Table(header, rows, text_column=header.index("source"))

    def _running_line(self) -> _Line | None:
        return self._stack[-1] if self._stack else None


def _source_lines(code: CodeType) -> dict[int, str]:
    """Return the lines of a function by their numbers, without the indentation of its first line."""
    linecache.checkcache(code.co_filename)
    first = code.co_firstlineno
    last = max(number or first for _, _, number in code.co_lines())
    lines = {number: linecache.getline(code.co_filename, number).expandtabs() for number in range(first, last + 1)}
    indent = lines[first].removesuffix(lines[first].lstrip())
    return {number: line.removeprefix(indent).rstrip() for number, line in lines.items()}
