"""Publishing a run: its curves, its diagnoses, and what the other ranks have found."""

import os
from dataclasses import asdict
from typing import Any

from guardtrain import __version__
from guardtrain.checkpoint.state import GuardState
from guardtrain.common.endings import Ending, ending_of
from guardtrain.common.faults import Feature
from guardtrain.common.job_names import new_name
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.compiling.fallback import Fallback
from guardtrain.diagnosis.advice.cards import diagnosis_of
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.out_of_memory import exhausted
from guardtrain.engine.publish.findings_exchange import FindingsExchange, fastest_first
from guardtrain.engine.publish.relay import Relay
from guardtrain.engine.publish.series_log import SeriesLog
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Diagnosis, Results
from guardtrain.log.format.curves import GRAPHS, RUNG, worst_rank_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.log.write.series_buffer import SeriesBuffer
from guardtrain.policy.controller import Controller
from guardtrain.ranks.voting import Ranks
from guardtrain.sensing import pacing
from guardtrain.supervisor.client import SupervisorClient
from guardtrain.supervisor.protocol import supervision

_INTERPRETER = new_name()  # its forks have the same
_ENDINGS_IN_THE_LOG = {Ending.FINISHED: "finished", Ending.STOP: "stopped"}


class Publisher:
    """Keeps the results and the log up to date, and `guardtrain run` informed."""

    def __init__(
        self,
        loop: TrainingLoop,
        results: Results,
        *,
        observer: Observer,
        fallback: Fallback,
        controller: Controller,
        ranks: Ranks,
        events: EventLog,
        series: SeriesLog,
    ) -> None:
        self._loop = loop
        self._results = results
        self._observer = observer
        self._fallback = fallback
        self._controller = controller
        self._ranks = ranks
        self._events = events
        self._faults = events.faults
        self._series = series
        self._exchange = FindingsExchange(loop.rank, ranks, events)
        self._relay = Relay(loop, observer, ranks, events)
        self._diagnoses_pacer = pacing.Pacer(pacing.DIAGNOSES)
        self._between_fits: list[Diagnosis] = []
        self._logged_diagnoses: list[tuple[Any, ...]] = []

    def record_start(self, state: GuardState, *, resumed: GuardState | None, diagnosing: bool) -> None:
        """Write the log's first record, and get in touch with `guardtrain run` if the job is under it."""
        loop = self._loop
        supervised = supervision() if diagnosing else None
        if supervised:
            self._events.supervisor = SupervisorClient(
                supervised.folder,
                self._results,
                self._faults,
                stage=loop.stage,
                fit=loop.fit_name,
                first_step=loop.first_step,
                watched_in=loop.checkpoints.folder if loop.is_only_watched else None,
            )
        name = None
        author = None
        if self._events.log is not None:
            name = self._faults.isolate(Feature.USERS_LOGGER, loop.name)
            author = self._faults.isolate(Feature.LOG, _author_of, self._events.log)
        self._events.write_start(
            stage=loop.stage,
            world_size=loop.world_size,
            version=__version__,
            process=f"{_INTERPRETER}-{os.getpid()}",
            name=name,
            author=author,
            job=state.job,
            attempt=state.attempt,
            follows=resumed.attempt if resumed else None,
            fit=loop.fit_name if loop.resumes_itself else None,
            resumed=resumed is not None and not loop.is_branch,
            diagnosing=diagnosing,
            rank=loop.rank,
            run=supervised.run if supervised and loop.is_only_watched else None,
        )
        self._publish_rungs()

    def start(self, between_fits: list[Diagnosis]) -> None:
        """Publish the rung of the first step, and keep the leaks that were found from one fit to the next."""
        self._between_fits = between_fits
        self._publish_rungs()

    def record_curves(self) -> None:
        """Log a step that had a full reading, and needed no look."""
        self._events.write_series(self._add_step)

    def record(self) -> None:
        """Publish a step that had a look or a poll."""
        self.record_curves()
        self._publish_rungs()
        event_count = len(self._results.events)
        if event_count and self._diagnoses_pacer.is_due(pacing.now(), event_count):
            self._diagnoses_pacer.begin(event_count)
            diagnoses = self._list_diagnoses()
            self._diagnoses_pacer.end()
            self._publish_diagnoses(diagnoses)
        if self._events.supervisor is not None:
            self._events.supervisor.note_step(self._events.step, is_growing=not self._controller.is_idle)

    def share(self, *, is_poll: bool) -> None:
        """Send new events to rank 0, which takes them in at each poll."""
        if self._events.unshared:
            self._faults.isolate(Feature.SHARING, self._exchange.send, self._own_diagnoses())
        if not is_poll:
            return
        if self._faults.isolate(Feature.SHARING, self._exchange.receive):
            self._publish_diagnoses(self._list_diagnoses())
        self._faults.isolate(Feature.RANK_LEVELS, self._relay.at_poll)

    def record_validation_batch(self) -> None:
        """Log the memory after a validation batch."""
        self._series.add_validation_batch()
        if self._ranks.lag:
            self._faults.isolate(Feature.RANK_LEVELS, self._relay.after_validation_batch)

    def record_cycle_end(self, *, is_epoch: bool) -> None:
        """Log the end of an epoch, or of a validation run."""
        self._series.end_cycle(is_epoch=is_epoch)
        if self._ranks.lag:
            self._faults.isolate(Feature.RANK_LEVELS, self._relay.after_cycle)

    def share_with_all(self, *, is_last: bool) -> None:
        """Let every rank have what all have found. Every rank calls it, at a stop and at the end."""
        if not self._ranks.lag:
            return
        if self._loop.rank != 0:
            self._faults.isolate(Feature.RANK_LEVELS, self._relay.exchange)
        self._exchange.finish(self._own_diagnoses(), is_last=is_last)
        if self._loop.rank == 0:  # every other rank has left its parcel by now
            self._faults.isolate(Feature.RANK_LEVELS, self._relay.exchange)

    def curves(self) -> dict[str, float]:
        """Return the latest points of all curves that seldom change."""
        curves = self._series.slow_curves() | self._series.steps_left()
        worst = self._ranks.worst_levels
        if worst and worst[0]:
            used, allocated = map(max, worst, self._observer.levels_mib())
            curves[worst_rank_tag("host")] = used
            if self._observer.device is not None:
                curves[worst_rank_tag(self._observer.device.device.type)] = allocated
        curves[RUNG] = self._fallback.ladder.arrangement.lowest.index
        curves[GRAPHS] = self._fallback.ladder.graphs
        return curves

    def end(self, error: BaseException | None, *, is_failing: bool) -> None:
        """Publish how the run has ended."""
        unheard = self._faults.isolate(Feature.SHARING, self._exchange.close, is_failing=is_failing)
        if is_failing:  # otherwise the ranks have met, and passed everything on
            self._faults.isolate(Feature.RANK_LEVELS, self._relay.exchange)
        self._publish_diagnoses(self._list_diagnoses())
        self._publish_rungs()
        supervisor = self._events.supervisor
        if supervisor is not None:
            last_step = self._loop.first_step + self._observer.steps_run - 1
            supervisor.note_step(last_step, is_growing=not self._controller.is_idle)
            is_out_of_memory = error is not None and exhausted(error, self._observer) is not None
            supervisor.close(error, is_out_of_memory=is_out_of_memory)
        if self._loop.keeps_log:
            self._log_end(error)
        else:
            self._log_unheard(self._events.unshared if unheard is None else unheard)

    def _log_end(self, error: BaseException | None) -> None:
        events = self._events
        self._series.note_growth()
        events.write(RunLog.add_changed, events.step, self.curves(), always=True)
        ended = _ENDINGS_IN_THE_LOG.get(ending_of(error), "crashed")
        events.write(RunLog.add_record, events.step, "end", ended=ended, error=type(error).__name__ if error else None)
        events.write_summary()

    def _log_unheard(self, unheard: list[LoggedEvent]) -> None:
        """Write the events that rank 0 has not heard of to a log of this rank's own."""
        if unheard:
            self._events.open()
        for event in unheard:
            self._events.write_event(event)

    def _add_step(self, series: SeriesBuffer) -> None:
        series.add_step(self._events.step, self._observer.dense, self._update_series_and_curves)

    def _update_series_and_curves(self) -> dict[str, float]:
        """Give the log its sparse curves, which it asks for every few steps."""
        self._series.update()
        if self._loop.keeps_log:
            return self.curves()
        return self._series.slow_curves() | self._series.steps_left()

    def _publish_rungs(self) -> None:
        ladder = self._fallback.ladder
        self._results.rung = ladder.rung.label
        self._results.rungs = ladder.labels
        self._series.note_rung(ladder, self._results.rung)

    def _own_diagnoses(self) -> list[Diagnosis]:
        listed = self._faults.isolate(Feature.PUBLISHING, lambda: list(map(diagnosis_of, self._controller.accounts())))
        return [*(listed or ()), *self._between_fits]

    def _list_diagnoses(self) -> list[Diagnosis]:
        """List the diagnoses of all ranks. Of ranks that leak alike, the fastest stands for all."""
        fastest: dict[tuple[Any, ...], Diagnosis] = {}
        for diagnosis in fastest_first([*self._own_diagnoses(), *self._exchange.others_diagnoses]):
            fastest.setdefault(_identity(diagnosis), diagnosis)
        return list(fastest.values())

    def _publish_diagnoses(self, diagnoses: list[Diagnosis]) -> None:
        # A later stage that finds nothing leaves the fit's diagnoses in the results.
        if diagnoses or self._loop.stage == "fit" or self._logged_diagnoses:
            self._results.diagnoses = diagnoses
        listed = [(_identity(diagnosis), diagnosis.steps_left is None) for diagnosis in diagnoses]
        if listed != self._logged_diagnoses:
            self._logged_diagnoses = listed
            records = list(map(asdict, diagnoses))
            self._events.write(RunLog.add_record, self._events.step, "diagnoses", diagnoses=records)


def _identity(diagnosis: Diagnosis) -> tuple[Any, ...]:
    return diagnosis.cause, diagnosis.holder, diagnosis.location, diagnosis.device.partition(":")[0]


def _author_of(log: RunLog) -> dict[str, Any]:
    return asdict(ProcessIdentity.this_process(pulses=log.has_heartbeat))
