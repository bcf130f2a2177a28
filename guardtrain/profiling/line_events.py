"""Hearing each line of one function, while a debugger or coverage goes on hearing all that it did."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

TraceFunction = Callable[[FrameType, str, Any], Any]


class LineEvents:
    """Calls `listener` with each ``call``, ``line`` and ``return`` of `code` on this thread, within a ``with`` block.

    Attributes:
        was_displaced: Whether a debugger that started within the block took over, so that events were missed.
    """

    def __init__(self, code: CodeType, listener: Callable[[str, int], None]) -> None:
        self.was_displaced = False
        self._code, self._listener = code, listener
        self._other: Any = None
        self._is_listening = False

    def __enter__(self) -> None:
        self._other, self._is_listening = sys.gettrace(), True
        sys.settrace(self._on_call)

    def __exit__(self, *exception: object) -> None:
        self._is_listening = False
        if sys.gettrace() == self._on_call:
            sys.settrace(self._other)
        else:
            self.was_displaced = True

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        others = self._forward(self._other, frame, event, argument)
        if frame.f_code is not self._code or not self._is_listening:
            return others
        self._listener(event, frame.f_lineno)

        def on_event(frame: FrameType, event: str, argument: Any) -> TraceFunction:
            nonlocal others
            if event in ("line", "return"):
                self._listener(event, frame.f_lineno)
            if self._other is not None:
                others = self._forward(others, frame, event, argument) or others
            return on_event

        return on_event

    def _forward(
        self, other: TraceFunction | None, frame: FrameType, event: str, argument: Any
    ) -> TraceFunction | None:
        if other is None:
            return None
        installed = sys.gettrace()
        result: TraceFunction | None = other(frame, event, argument)
        # Coverage reinstalls itself on each call, and a debugger removes itself on `continue`.
        if sys.gettrace() is not installed:
            self._other = sys.gettrace()
            sys.settrace(installed)
        return result
