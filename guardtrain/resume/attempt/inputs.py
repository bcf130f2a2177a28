"""Noticing that a process reads a pipe or a terminal which `guardtrain run` was given, and cannot give again."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from guardtrain.resume.attempt import callers, obstacles
from guardtrain.resume.attempt.entries import Note, Topic
from guardtrain.resume.attempt.journal import Journal

DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")


def file_id(file: int | str) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


class Inputs:
    """Watches the inputs with these `file_id`s."""

    def __init__(self, journal: Journal, ids: tuple[str, ...]) -> None:
        self._journal = journal
        self._unread = set(ids)

    def watch_stdin(self) -> None:
        """Step into the raw file under `sys.stdin`, since reading raises no audit event."""
        with contextlib.suppress(OSError, AttributeError):
            if file_id(0) in self._unread:
                raw: Any = sys.stdin.buffer.raw  # type: ignore[union-attr]
                for name in ("read", "readall", "readinto"):
                    setattr(raw, name, self._noting(getattr(raw, name)))

    def note_read(self, file: int | str) -> None:
        with contextlib.suppress(OSError):
            if self._unread and file_id(file) in self._unread:
                self._unread.clear()
                self._journal.append(Note(Topic.INPUT, obstacles.used_up_input(callers.script_line())))

    def note_prompt(self, prompt: object) -> None:
        """Note a call of `input`, which reads a terminal past `sys.stdin`."""
        if os.isatty(0):
            self.note_read(0)

    def _noting(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def noting_read(*arguments: Any) -> Any:
            got = read(*arguments)
            if got:
                self.note_read(0)
            return got

        return noting_read
