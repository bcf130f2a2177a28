"""Where events go: the results, the log, the console and `on_event`."""

from collections.abc import Callable
from typing import Any

from guardtrain.common import console
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import Message, describe_fault, notice
from guardtrain.engine import text_tab
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Event, Results
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.supervisor.client import SupervisorClient


class EventLog:
    """Every event passes through here.

    Attributes:
        faults: The run's, each of which it gives a notice of.
        supervisor: None unless the job is under `guardtrain run`.
        unshared: This rank's events that have not been sent to rank 0 yet.
    """

    def __init__(self, loop: TrainingLoop, results: Results, on_event: Callable[[Event], object] | None) -> None:
        self.step = loop.first_step
        self.faults = Faults(self._tell_of_fault)
        self.log: RunLog | None = None
        self.supervisor: SupervisorClient | None = None
        self.unshared: list[LoggedEvent] = []
        # Not the run itself: this and its faults refer to each other, and would keep the model until a collection.
        self._rank, self._world_size, self._open_log = loop.rank, loop.world_size, loop.open_log
        self._results, self._on_event = results, on_event

    def open(self) -> None:
        self.log = self.faults.isolate(Feature.LOG, self._open_log)

    def close(self) -> None:
        if self.log is not None:
            self.faults.isolate(Feature.CLOSING_LOG, self.log.close)

    def emit(self, message: Message) -> None:
        rank, diagnosis = self._rank, message.diagnosis
        logged = LoggedEvent(
            *(message.kind, self.step, rank, message.text, diagnosis, message.checkpoint),
            card=message.card,
            verdict=message.verdict,
            device=diagnosis.device if diagnosis else message.device,
        )
        self.adopt(logged)
        if self.supervisor is not None:
            self.supervisor.note_event(logged.event)
        is_its_own = self._world_size > 1 and not message.on_all_ranks
        if is_its_own:
            self.unshared.append(logged)
        if rank == 0 or is_its_own:
            self.faults.isolate(
                Feature.CONSOLE, console.show, message.text, message.level, rank if is_its_own else None
            )
        if self._on_event is not None:
            self.faults.isolate(Feature.ON_EVENT, self._on_event, logged.event)

    def adopt(self, logged: LoggedEvent) -> None:
        """Keep and log an event, such as another rank's."""
        events = self._results.events
        at = len(events)
        while logged.rank != self._rank and at and events[at - 1].step > logged.step:  # it took a while to come
            at -= 1
        events.insert(at, logged.event)
        self.write(text_tab.add_event, logged)

    def write(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call a method of the log, if there is one."""
        if self.log is not None:
            self.faults.isolate(Feature.LOG, method, self.log, *args, **kwargs)

    def _tell_of_fault(self, feature: Feature, error: Exception) -> None:
        console.logger.debug("guardtrain: %s failed", feature.value, exc_info=error)
        self.emit(notice(describe_fault(feature, error)))
