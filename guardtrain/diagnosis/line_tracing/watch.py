"""Telling lookouts each time that a line of the user's code has run. No operator is intercepted."""

import os
import sys
import types
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import frame_variables, is_user_file
from guardtrain.diagnosis.census.user_source import Site, stack_of
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.program import Program
from guardtrain.profiling.line_events import LineEvents

WATCHED_CALLS = 500_000  # about a third of a second, at a trace function's call for each
WATCHED_LINES = 40_000  # the same, for looks at a holder


class Stretch(NamedTuple):
    """What has just run: a line with the library code that it called, or with no `frame` library code alone.

    Attributes:
        returned: The type of what the line has returned to library code, if it has.
    """

    frame: types.FrameType | None
    number: int
    may_be_compiled: bool
    returned: type | None = None

    @property
    def site(self) -> Site | None:
        return Site(self.frame.f_code.co_filename, self.number, self.frame.f_code.co_name) if self.frame else None


Lookout = Callable[[Stretch], None]

_open: list["_Watch"] = []


def watch(
    context: DiagnosisContext, lookouts: Sequence[Lookout], steps: int, is_done: Callable[[], bool] = lambda: False
) -> Generator[None, None, int]:
    """Returns how many steps did pass. The lookouts hear of fewer, if the budget runs out."""
    # An IDE's debugger puts a function of its own there, which objects to being called.
    if context.must_finish or not lookouts or not isinstance(sys.settrace, types.BuiltinFunctionType):
        return 0
    began, watcher = context.step, _Watch(context.program, lookouts)
    try:
        while context.step - began < steps and watcher.is_open and not (context.must_finish or is_done()):
            yield
    finally:
        watcher.close()
    if watcher.fault is not None:
        raise RuntimeError(f"following your lines failed. {watcher.fault}")
    return context.step - began


class _Watch:
    def __init__(self, program: Program, lookouts: Sequence[Lookout]) -> None:
        self._lookouts, self._running = lookouts, program.running_frames()
        self._waiting = frozenset(map(id, program.waiting_frames()))
        self._calls_left, self._looks_left = WATCHED_CALLS, WATCHED_LINES
        self._compiled_depth = 0
        self._frame: types.FrameType | None
        self._go_to(self._running[0] if self._running else None)
        self.fault: str | None = None
        self._events = LineEvents(self._wants, self._on_event, self._running)
        _open.append(self)
        self._events.__enter__()

    @property
    def is_open(self) -> bool:
        return self in _open

    def close(self) -> None:
        self._stop()
        while self._running:
            frame_variables(self._running.pop())  # drops the copy of them that tracing has left on the frame

    def _stop(self) -> None:
        if self.is_open:
            _open.remove(self)
            self._events.__exit__()
            self._frame, self._lookouts = None, ()

    def _wants(self, code: types.CodeType) -> bool:
        self._calls_left -= 1
        if self._calls_left < 0:
            self._stop()
            return False
        return is_user_file(code.co_filename) or internals.may_run_compiled(code.co_filename, code.co_name)

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        is_users = is_user_file(frame.f_code.co_filename)
        if not is_users and event == "line":
            return
        is_leaving, caller = is_users and event == "return", None
        if is_leaving:
            caller = next((each for each in stack_of(frame.f_back) if is_user_file(each.f_code.co_filename)), None)
        is_handing_over = is_leaving and (caller is None or id(caller) in self._waiting)
        stretch = Stretch(
            self._frame, self._number, self._compiled_depth > 0, type(argument) if is_handing_over else None
        )
        try:
            for lookout in self._lookouts:
                lookout(stretch)
        except Exception as error:  # it would be raised in the user's line
            self.fault = f"{type(error).__name__}: {error}"
        if not is_users:
            self._compiled_depth += 1 if event == "call" else -1
        else:
            self._go_to(caller if is_leaving else frame)
        self._looks_left -= len(self._lookouts)
        if self._looks_left < 0 or self.fault:
            self._stop()

    def _go_to(self, frame: types.FrameType | None) -> None:
        self._frame = None if id(frame) in self._waiting else frame
        self._number = (frame.f_lineno or frame.f_code.co_firstlineno) if frame else 0


def _stop_all() -> None:
    for each in _open[:]:
        each._stop()


if hasattr(os, "register_at_fork"):  # or a new worker would be traced with nobody to end it
    os.register_at_fork(after_in_child=_stop_all)
