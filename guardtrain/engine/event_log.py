"""Where events go: the results, the log, the console and `on_event`."""

from collections.abc import Callable, Iterable
from typing import Any

from guardtrain.common import console
from guardtrain.common.faults import Faults, Feature, is_strict
from guardtrain.common.message import Message, describe_fault, notice
from guardtrain.engine import text_tab
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Event, Results
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.log.write.series_buffer import SeriesBuffer
from guardtrain.patching import lookup
from guardtrain.supervisor.client import SupervisorClient


class EventLog:
    """Records each event of a run, and passes it on to everything that has to hear of it.

    Attributes:
        step: The step at which an event is recorded.
        faults: The faults of this run, each of which gets a notice.
        log: None on a rank that keeps no log.
        series: What takes this rank's curves: its log, or the parcels for rank 0's. None if nothing does.
        supervisor: None unless the job is under `guardtrain run`.
        unshared: This rank's events that have not been sent to rank 0 yet.
    """

    def __init__(self, loop: TrainingLoop, results: Results, on_event: Callable[[Event], object] | None) -> None:
        self.step = loop.first_step
        self.faults = Faults(self._tell_of_fault)
        self.log: RunLog | None = None
        self.series: SeriesBuffer | None = None
        self.supervisor: SupervisorClient | None = None
        self.unshared: list[LoggedEvent] = []
        # The loop is not kept: this object and its faults form a cycle, which would keep the model until a collection.
        self._rank = loop.rank
        self._world_size = loop.world_size
        self._open_log = loop.open_log
        self._results = results
        self._on_event = on_event
        self._before_start: list[LoggedEvent] | None = []
        self._is_fault_on_all_ranks = False
        self._has_text_failed = False

    def open(self) -> None:
        """Open this rank's log, if it is to have one."""
        self.log = self.faults.isolate(Feature.LOG, self._open_log)
        self.series = self.log

    def close(self) -> None:
        """Close the log."""
        if self.log is not None:
            self.faults.isolate(Feature.CLOSING_LOG, self.log.close)

    def require(self, features: Iterable[Feature]) -> None:
        """Switch off each of the features for which torch lacks a private name, with one notice for the whole job."""
        self._is_fault_on_all_ranks = True
        for feature in features:
            lookup.require(feature, self.faults)
        self._is_fault_on_all_ranks = False

    def emit(self, message: Message) -> None:
        """Record the message as an event of this rank."""
        logged = LoggedEvent(
            kind=message.kind,
            step=self.step,
            rank=self._rank,
            message=message.text,
            diagnosis=message.diagnosis,
            checkpoint=message.checkpoint,
            card=message.card,
            verdict=message.verdict,
            device=message.diagnosis.device if message.diagnosis else message.device,
            batch=self.series.validation_batch if self.series else None,
        )
        self.adopt(logged)
        if self.supervisor is not None:
            self.supervisor.note_event(logged.event, withdraws_leak=message.verdict == "withdrawn")
        if self._world_size > 1 and not message.on_all_ranks:
            self.unshared.append(logged)
            self.faults.isolate(Feature.CONSOLE, console.show, message.text, message.level, self._rank)
        elif self._rank == 0:
            self.faults.isolate(Feature.CONSOLE, console.show, message.text, message.level, None)
        if self._on_event is not None:
            self.faults.isolate(Feature.ON_EVENT, self._on_event, logged.event)

    def adopt(self, logged: LoggedEvent) -> None:
        """Keep and log an event, which may be another rank's."""
        events = self._results.events
        index = len(events)
        if logged.rank != self._rank:  # it took a while to come
            while index and events[index - 1].step > logged.step:
                index -= 1
        events.insert(index, logged.event)
        self.write_event(logged)

    def write(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call a method of the log, if there is a log."""
        if self.log is not None:
            self.faults.isolate(Feature.LOG, method, self.log, *args, **kwargs)

    def write_series(self, action: Callable[[SeriesBuffer], None]) -> None:
        """Give the action what takes this rank's curves, if anything does."""
        if self.series is not None:
            self.faults.isolate(Feature.LOG, action, self.series)

    def write_start(self, **fields: object) -> None:
        """Log the run's start, and then the events so far. A reader would take earlier ones for another run's."""
        self.write(RunLog.add_record, self.step, "start", **fields)
        held = self._before_start or []
        self._before_start = None
        for logged in held:
            self.write_event(logged)

    def write_event(self, logged: LoggedEvent) -> None:
        """Log an event's record and its card."""
        if self._before_start is not None:
            self._before_start.append(logged)
        else:
            self.write(text_tab.add_event, logged, on_fault=self._tell_of_text_fault)

    def write_summary(self) -> None:
        """Log the summary of the stage, which has ended."""
        self.write(text_tab.add_summary, self.step, on_fault=self._tell_of_text_fault)

    def _tell_of_fault(self, feature: Feature, error: Exception) -> None:
        console.logger.debug("guardtrain: %s failed", feature.value, exc_info=error)
        self.emit(notice(describe_fault(feature, error), on_all_ranks=self._is_fault_on_all_ranks))

    def _tell_of_text_fault(self, error: Exception) -> None:
        if is_strict():
            raise error
        if self._has_text_failed:
            return
        self._has_text_failed = True
        console.logger.debug("guardtrain: a card or the summary failed", exc_info=error)
        text = "a card or the summary could not be made for TensorBoard. The log still has all its records."
        self.emit(notice(f"{text} {type(error).__name__}: {error}"))
