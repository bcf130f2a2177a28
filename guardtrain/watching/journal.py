"""The record of a run: its events, where they are shown, and the guard's own faults."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from guardtrain.events import Diagnosis, Event, Kind, Results
from guardtrain.outputs import console
from guardtrain.outputs.tensorboard import RunLog

T = TypeVar("T")

_LEVELS: dict[Kind, int] = {"growth": logging.DEBUG, "restore": logging.INFO}


class Journal:
    """Every event passes through here.

    Attributes:
        unshared: This rank's events that the other ranks have not had yet.
    """

    def __init__(
        self, results: Results, on_event: Callable[[Event], object] | None, rank: int, world_size: int
    ) -> None:
        self.step = 0
        self.log: RunLog | None = None
        self.unshared: list[Event] = []
        self._results, self._on_event, self._rank, self._world_size = results, on_event, rank, world_size
        self._broken: set[str] = set()
        self._said: set[str] = set()

    def emit(
        self,
        kind: Kind,
        message: str,
        diagnosis: Diagnosis | None = None,
        *,
        checkpoint: str | None = None,
        level: int | None = None,
        on_all_ranks: bool = False,
    ) -> None:
        """Record an event. If every rank has it too, it is not passed on, and only rank 0 shows it."""
        event = Event(kind, self.step, self._rank, message, diagnosis, checkpoint)
        self.adopt(event)
        if self._world_size > 1 and not on_all_ranks:
            self.unshared.append(event)
        if self._rank == 0 or not on_all_ranks:
            rank = self._rank if self._world_size > 1 and not on_all_ranks else None
            self.attempt("the console", console.show, message, level or _LEVELS.get(kind, logging.WARNING), rank)
        if self._on_event is not None:
            self.attempt("on_event", self._on_event, event)

    def has_said(self, topic: str) -> bool:
        return topic in self._said

    def notice_once(
        self, topic: str, message: str, diagnosis: Diagnosis | None = None, *, on_all_ranks: bool = False
    ) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.emit("notice", message, diagnosis, on_all_ranks=on_all_ranks)

    def adopt(self, event: Event) -> None:
        """Keep and log an event, such as another rank's."""
        self._results.events.append(event)
        self.write(RunLog.add_event, event)

    def write(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call a method of the log, if there is one."""
        if self.log is not None:
            self.attempt("the log", method, self.log, *args, **kwargs)

    def attempt(self, part: str, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
        """Run a part of the guard. If it fails, say so once, and carry on without it."""
        if part in self._broken:
            return None
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if os.environ.get("GUARDTRAIN_STRICT") == "1":
                raise
            self._broken.add(part)
            console.logger.debug("guardtrain: %s failed", part, exc_info=True)
            self.emit(
                "notice", f"{part} failed, and is off for this run; training goes on. {type(error).__name__}: {error}"
            )
            return None
