"""Telling lookouts each time that a line of the user's code has run. No operator is intercepted.

Python reports a line as it begins. So at each event the tracer tells the lookouts of the *stretch* that has just
ended: the user's line before, with all the library code that it called. Code between the user's functions, such as
Lightning's loop, is a stretch with no line. Tracing is slow, so it stops by itself when its budget runs out.
"""

import os
import sys
import types
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from guardtrain import torch_internals as internals
from guardtrain.common.frames import stack_of
from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.source.files import Site
from guardtrain.profiling.line_events import LineEvents

_MOST_CALLS = 500_000  # about a third of a second, since each call of any function calls the trace function
_MOST_LOOKS = 40_000  # about a third of a second of calling lookouts
# Python 3.10 copies a frame's variables for each call of a trace function, and keeps the copy until the next. A file
# that the program closes by dropping it would stay open.
_TRACING_KEEPS_VALUES = sys.version_info < (3, 11)


class Stretch(NamedTuple):
    """The code that has just run: a line of the user's with the library code that it called, or library code alone.

    Attributes:
        frame: The frame of the user's line, or None for library code alone.
        number: The number of that line.
        may_be_compiled: Whether it ran within compiled code.
        returned: The type of what the line has returned to library code, if it has.
    """

    frame: types.FrameType | None
    number: int
    may_be_compiled: bool
    returned: type | None = None

    @property
    def site(self) -> Site | None:
        if self.frame is None:
            return None
        return Site(self.frame.f_code.co_filename, self.number, self.frame.f_code.co_name)


Lookout = Callable[[Stretch], None]

_active: list["_LineTracer"] = []


def trace_lines(
    context: DiagnosisContext, lookouts: Sequence[Lookout], steps: int, is_done: Callable[[], bool] = lambda: False
) -> Generator[None, None, int]:
    """Trace the user's lines for up to so many steps, or until `is_done`. Return how many steps did pass."""
    # An IDE's debugger puts a function of its own there, which objects to being called.
    can_trace = isinstance(sys.settrace, types.BuiltinFunctionType)
    if context.must_finish or not lookouts or not can_trace or _TRACING_KEEPS_VALUES:
        return 0
    began = context.step
    are_graphs_observed = context.meter is not None and bool(internals.graphs_in_sight())
    is_entry = internals.is_entry_to_observed_code if are_graphs_observed else internals.may_run_compiled
    tracer = _LineTracer(context.program, lookouts, is_entry)
    try:
        while context.step - began < steps and tracer.is_active and not (context.must_finish or is_done()):
            yield
    finally:
        tracer.stop()
    if tracer.fault is not None:
        raise RuntimeError(f"following your lines failed. {tracer.fault}")
    return context.step - began


class _LineTracer:
    """Traces lines from its creation until `stop`, a fault in a lookout, or the end of its budget.

    Args:
        is_entry: Tells, by a function's file and name, whether compiled code runs within its calls.
    """

    def __init__(self, program: Program, lookouts: Sequence[Lookout], is_entry: Callable[[str, str], bool]) -> None:
        self.fault: str | None = None
        self._is_entry = is_entry
        self._lookouts = lookouts
        running = program.running_frames()  # a frame that is kept would keep its variables after it has returned
        self._waiting = frozenset(map(id, program.waiting_frames()))
        self._calls_left = _MOST_CALLS
        self._looks_left = _MOST_LOOKS
        self._compiled_depth = 0
        self._frame: types.FrameType | None = None
        self._number = 0
        if running:
            self._go_to(running[0])
        self._events = LineEvents(self._wants, self._on_event, running)
        _active.append(self)
        self._events.__enter__()

    @property
    def is_active(self) -> bool:
        return self in _active

    def stop(self) -> None:
        """Stop tracing. This may be called from within the trace function."""
        if self.is_active:
            _active.remove(self)
            self._events.__exit__()
            self._frame = None
            self._lookouts = ()

    def _wants(self, code: types.CodeType) -> bool:
        self._calls_left -= 1
        if self._calls_left < 0:
            self.stop()
            return False
        return is_user_file(code.co_filename) or self._is_entry(code.co_filename, code.co_name)

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        if not is_user_file(frame.f_code.co_filename):  # then it is a way into compiled code
            if event == "line":
                return
            self._end_stretch()
            self._compiled_depth += 1 if event == "call" else -1
        elif event == "return":
            caller = next((above for above in stack_of(frame.f_back) if is_user_file(above.f_code.co_filename)), None)
            returns_to_library = caller is None or id(caller) in self._waiting
            self._end_stretch(returned=type(argument) if returns_to_library else None)
            self._go_to(caller)
        else:
            self._end_stretch()
            self._go_to(frame)
        self._looks_left -= len(self._lookouts)
        if self._looks_left < 0 or self.fault:
            self.stop()

    def _end_stretch(self, returned: type | None = None) -> None:
        stretch = Stretch(self._frame, self._number, may_be_compiled=self._compiled_depth > 0, returned=returned)
        try:
            for lookout in self._lookouts:
                lookout(stretch)
        except Exception as error:  # it would be raised in the user's line
            self.fault = f"{type(error).__name__}: {error}"

    def _go_to(self, frame: types.FrameType | None) -> None:
        self._frame = None if id(frame) in self._waiting else frame
        self._number = (frame.f_lineno or frame.f_code.co_firstlineno) if frame else 0


def _stop_all() -> None:
    for tracer in _active.copy():
        tracer.stop()


if hasattr(os, "register_at_fork"):  # or a new worker would be traced with nobody to end it
    os.register_at_fork(after_in_child=_stop_all)
