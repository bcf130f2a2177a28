"""The log with no thread, for a job under ``ulimit -v``: glibc reserves 72 MiB of address space for each."""

from collections.abc import Callable


class InlineWriter:
    """Stands in for `BackgroundWriter`, whose `check` is called once a second."""

    def __init__(self, deliver: Callable[[], None], finish: Callable[[], None]) -> None:
        self._deliver, self._finish = deliver, finish
        self._is_over = False

    def send(self) -> None:
        if not self._is_over:
            self._is_over = True  # and it stays so if this fails, which is then raised only once
            self._deliver()
            self._is_over = False

    check = wake = send

    def close(self) -> None:
        self.send()
        if not self._is_over:
            self._is_over = True
            self._finish()
