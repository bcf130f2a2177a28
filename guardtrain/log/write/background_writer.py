"""Doing the log's writing on a thread, so that a slow, full or dead disk never holds up training."""

import threading
import time
from collections.abc import Callable

ROUND_SECONDS = 1.0
PATIENCE_SECONDS = 5.0
DEAD_SECONDS = 300.0


class BackgroundWriter:
    """Calls `deliver` once a second and on request, and `finish` after the last time."""

    def __init__(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._is_closed = self._has_told = self._is_woken = False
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
            was_closed, self._is_closed = self._is_closed, True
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
                self._changed.wait_for(
                    lambda: self._served < self._asked or self._is_closed or self._is_woken, ROUND_SECONDS
                )
                asked, is_last, self._is_woken = self._asked, self._is_closed, False
            self._isolate(deliver)
            with self._changed:
                self._served = asked
                self._changed.notify_all()
        self._isolate(finish)

    def _isolate(self, action: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            action()
        except Exception as error:
            self._error = self._error or error  # `check` raises it on the training thread
        self._busy_since = None
