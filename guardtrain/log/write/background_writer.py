"""Doing the log's writing on a thread, so that a slow, full or dead disk never holds up training."""

import threading
import time
from collections.abc import Callable

ROUND_SECONDS = 1.0  # between two writes, and so the most of the curves that a kill can cost
PATIENCE_SECONDS = 5.0  # the longest that training waits for a write
DEAD_SECONDS = 300.0  # a disk that has not answered for this long is given up


class BackgroundWriter:
    """Calls `deliver` once a second and on request, and `finish` after the last time."""

    def __init__(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        self._changed = threading.Condition()
        self._asked = 0
        self._served = 0
        self._is_closed = False
        self._is_woken = False
        self._has_told = False
        self._error: Exception | None = None
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._work, args=(deliver, finish), name="guardtrain-log", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise what the thread failed with, or TimeoutError if the disk is taken for dead."""
        since = self._busy_since
        if self._error is None and since is not None and time.monotonic() - since > DEAD_SECONDS:
            self._error = TimeoutError(f"the log's disk has not answered for {DEAD_SECONDS:.0f} s")
        if self._error is not None:
            self._has_told = True
            raise self._error

    def wake(self) -> None:
        """Deliver now, without waiting for it."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def send(self) -> None:
        """Deliver now, and wait for it; but not for long, and not at all while an earlier request is overdue."""
        if self._is_closed:
            return
        with self._changed:
            is_overdue = self._served < self._asked
            self._asked += 1
            self._changed.notify_all()
            if not is_overdue:
                self._changed.wait_for(lambda: self._served == self._asked or self._error, PATIENCE_SECONDS)
        self.check()

    def close(self) -> None:
        """Deliver what is left. A failure that was raised before is not raised again."""
        with self._changed:
            was_closed = self._is_closed
            self._is_closed = True
            self._changed.notify_all()
        if was_closed or self._has_told:
            return
        self._thread.join(PATIENCE_SECONDS)
        self.check()
        if self._thread.is_alive():
            raise TimeoutError("the log's disk does not answer, so the end of the log may be missing")

    def _work(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        is_last = False
        while not is_last and self._error is None:
            with self._changed:
                self._changed.wait_for(self._is_called_for, ROUND_SECONDS)
                asked = self._asked
                is_last = self._is_closed
                self._is_woken = False
            self._isolate(deliver)
            with self._changed:
                self._served = asked
                self._changed.notify_all()
        self._isolate(finish)

    def _is_called_for(self) -> bool:
        return self._served < self._asked or self._is_closed or self._is_woken

    def _isolate(self, action: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            action()
        except Exception as error:
            self._error = self._error or error  # `check` raises it on the training thread
        self._busy_since = None


class InlineWriter:
    """Stands in for `BackgroundWriter` under ``ulimit -v``, since glibc reserves 72 MiB of address space for a thread.

    It writes on the training thread, at every call. The log calls `check` once a second.
    """

    def __init__(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        self._deliver = deliver
        self._finish = finish
        self._is_over = False

    def send(self) -> None:
        """Deliver now."""
        if not self._is_over:
            self._is_over = True  # it stays so if the write fails, so that the failure is raised only once
            self._deliver()
            self._is_over = False

    check = send
    wake = send

    def close(self) -> None:
        """Deliver what is left."""
        self.send()
        if not self._is_over:
            self._is_over = True
            self._finish()
