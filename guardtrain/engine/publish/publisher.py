"""Publishing a run: its curves, its diagnoses, and what the other ranks have found."""

import math
import uuid
from dataclasses import asdict
from functools import partial
from typing import Any

from guardtrain import __version__
from guardtrain.common.endings import Ending, ending_of
from guardtrain.common.faults import Feature
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.compiling.fallback import Fallback
from guardtrain.diagnosis.advice.cards import diagnosis_of
from guardtrain.engine import text_tab
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.levels import slow_curves
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.out_of_memory import exhausted
from guardtrain.engine.publish.findings_exchange import FindingsExchange
from guardtrain.engine.publish.rank_levels import RankLevels
from guardtrain.engine.publish.series_log import SeriesLog
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Diagnosis, Results
from guardtrain.log.format.curves import GRAPHS, RUNG, STEPS_LEFT, worst_rank_tag
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.controller import Controller
from guardtrain.ranks.voting import Ranks
from guardtrain.supervisor.client import SupervisorClient
from guardtrain.supervisor.protocol import supervision

_PROCESS = uuid.uuid4().hex[:8]
_ENDINGS_IN_THE_LOG = {Ending.FINISHED: "finished", Ending.STOP: "stopped"}
_REFRESH_STEPS = 16  # the diagnoses are listed anew this often, and in the steps just after an event
_STEPS_AFTER_EVENT = 2


class Publisher:
    """Keeps the results and the log up to date."""

    def __init__(
        self,
        loop: TrainingLoop,
        results: Results,
        observer: Observer,
        fallback: Fallback,
        controller: Controller,
        ranks: Ranks,
        events: EventLog,
        series: SeriesLog,
    ) -> None:
        self._loop, self._results, self._observer, self._fallback = loop, results, observer, fallback
        self._controller, self._ranks, self._events, self._faults = controller, ranks, events, events.faults
        self._between_fits: list[Diagnosis] = []
        self._exchange = FindingsExchange(loop.rank, ranks, events)
        self._series = series
        self._rank_levels = RankLevels(loop, observer, ranks, events)
        self._logged: list[tuple[Any, ...]] = []

    def start(self, between_fits: list[Diagnosis]) -> None:
        self._between_fits = between_fits
        self._publish_rungs()

    def record_start(self, *, diagnosing: bool, **fields: object) -> None:
        loop, log = self._loop, self._events.log
        if diagnosing and (supervised := supervision()):
            self._events.supervisor = SupervisorClient(
                supervised.folder,
                self._results,
                self._faults,
                stage=loop.stage,
                fit=loop.fit_name,
                first_step=loop.first_step,
            )
        self._events.write(
            RunLog.add_record,
            loop.first_step,
            "start",
            stage=loop.stage,
            world_size=loop.world_size,
            version=__version__,
            process=_PROCESS,
            name=self._faults.isolate(Feature.USERS_LOGGER, loop.name) if log else None,
            author=log
            and self._faults.isolate(Feature.LOG, lambda: asdict(ProcessIdentity.this_process(pulses=log.pulses))),
            **fields,
            diagnosing=diagnosing,
        )
        self._publish_rungs()

    def record_curves(self) -> None:
        self._events.write(RunLog.add_step, self._events.step, self._observer.dense, self._look_further)

    def record(self) -> None:
        events = self._events
        self.record_curves()
        self._publish_rungs()
        told = self._results.events
        if told and (events.step % _REFRESH_STEPS == 0 or events.step - told[-1].step <= _STEPS_AFTER_EVENT):
            self._publish_diagnoses()
        if events.supervisor is not None:
            events.supervisor.note_step(events.step, is_growing=not self._controller.is_idle)

    def share(self, *, is_poll: bool) -> None:
        """Send new events to rank 0, which takes them in at each meeting."""
        if self._events.unshared:
            self._faults.isolate(Feature.SHARING, self._exchange.send, self._own_diagnoses())
        if is_poll and self._faults.isolate(Feature.SHARING, self._exchange.receive):
            self._publish_diagnoses()
        if is_poll:
            self._faults.isolate(Feature.RANK_LEVELS, self._rank_levels.meet)

    def share_with_all(self, *, is_last: bool) -> None:
        """Every rank calls it at a stop, and at the end."""
        if self._ranks.lag:
            last_levels = partial(self._faults.isolate, Feature.RANK_LEVELS, self._rank_levels.meet, is_last=True)
            if self._loop.rank:
                last_levels()
            self._exchange.finish(self._own_diagnoses(), is_last=is_last)
            if not self._loop.rank:  # every other has left its point by now
                last_levels()

    def curves(self) -> dict[str, float]:
        """The curves that seldom change."""
        ladder, curves = self._fallback.ladder, slow_curves(self._observer)
        if not self._controller.is_idle and math.isfinite(steps_left := self._controller.steps_left()):
            curves[STEPS_LEFT] = steps_left
        if (worst := self._ranks.worst_levels) and worst[0]:
            used, allocated = map(max, worst, self._observer.levels_mib())
            curves[worst_rank_tag("host")] = used
            if sensor := self._observer.device:
                curves[worst_rank_tag(sensor.device.type)] = allocated
        curves[RUNG], curves[GRAPHS] = ladder.arrangement.lowest.index, ladder.graphs
        return curves

    def end(self, error: BaseException | None, *, is_failing: bool) -> None:
        events = self._events
        unheard = self._faults.isolate(Feature.SHARING, self._exchange.close, is_failing=is_failing)
        self._publish_diagnoses()
        self._publish_rungs()
        if events.supervisor is not None:
            is_out_of_memory = error is not None and exhausted(error, self._observer) is not None
            events.supervisor.note_step(
                self._loop.first_step + self._observer.steps_run - 1, is_growing=not self._controller.is_idle
            )
            events.supervisor.close(error, is_out_of_memory=is_out_of_memory)
        if self._loop.rank and (unheard := events.unshared if unheard is None else unheard):
            events.open()
            for event in unheard:
                events.write(text_tab.add_event, event)
        elif self._loop.rank == 0:
            self._series.note_growth()
            events.write(RunLog.add_changed, events.step, self.curves(), always=True)
            events.write(
                RunLog.add_record,
                events.step,
                "end",
                ended=_ENDINGS_IN_THE_LOG.get(ending_of(error), "crashed"),
                error=type(error).__name__ if error else None,
            )
            events.write(text_tab.add_summary, events.step)

    def _look_further(self) -> dict[str, float]:
        """The log asks every few steps."""
        self._series.look()
        return self.curves()

    def _publish_rungs(self) -> None:
        ladder = self._fallback.ladder
        self._results.rung, self._results.rungs = ladder.rung.label, ladder.labels
        self._series.note_rung(ladder, self._results.rung)

    def _own_diagnoses(self) -> list[Diagnosis]:
        listed = self._faults.isolate(Feature.PUBLISHING, lambda: list(map(diagnosis_of, self._controller.accounts())))
        return [*(listed or ()), *self._between_fits]

    def _publish_diagnoses(self) -> None:
        best: dict[tuple[Any, ...], Diagnosis] = {}  # ranks that leak alike give one diagnosis
        for each in sorted([*self._own_diagnoses(), *self._exchange.others_diagnoses], key=lambda d: -d.bytes_per_step):
            best.setdefault((each.cause, each.holder, each.location, each.device.partition(":")[0]), each)
        if best or self._loop.stage == "fit" or self._logged:
            self._results.diagnoses = list(best.values())
        if (listed := [(*key, each.steps_left is None) for key, each in best.items()]) != self._logged:
            self._logged = listed
            self._events.write(
                RunLog.add_record, self._events.step, "diagnoses", diagnoses=[asdict(each) for each in best.values()]
            )
