"""Publishing a run: its curves, its diagnoses, and what the other ranks have found."""

import math
import uuid
from dataclasses import asdict
from typing import Any

from guardtrain import __version__
from guardtrain.events import Diagnosis, MemoryLimitReached, Results
from guardtrain.outputs.tensorboard import RunLog
from guardtrain.watching.cases import Cases
from guardtrain.watching.fallback import Fallback
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.ranks import AGREEING, Ranks, Vote
from guardtrain.watching.run import Run

_PROCESS = uuid.uuid4().hex[:8]


class Bulletin:
    """Keeps the results and the log up to date."""

    def __init__(
        self,
        run: Run,
        results: Results,
        gauges: Gauges,
        fallback: Fallback,
        cases: Cases,
        ranks: Ranks,
        journal: Journal,
    ) -> None:
        self._run, self._results, self._gauges, self._fallback = run, results, gauges, fallback
        self._cases, self._ranks, self._journal = cases, ranks, journal
        self._others: list[Diagnosis] = []
        self._logged: list[tuple[Any, ...]] = []

    def begin(self, **fields: object) -> None:
        run = self._run
        self._journal.write(
            RunLog.add_record,
            run.first_step,
            "start",
            stage=run.stage,
            world_size=run.world_size,
            version=__version__,
            process=_PROCESS,
            **fields,
        )

    def record(self, outcome: Vote) -> None:
        journal, dense = self._journal, self._gauges.dense
        if self._ranks.lag and outcome.used_mib:
            dense["memory/host/used_worst_rank_mib"] = outcome.used_mib
            if sensor := self._gauges.device_sensor:
                dense[f"memory/{sensor.device.type}/allocated_worst_rank_mib"] = outcome.allocated_mib
        journal.write(RunLog.add_step, journal.step, dense, self.curves)
        self._results.rung = self._fallback.label
        if self._results.events and (journal.step % 16 == 0 or self._results.events[-1].step >= journal.step - 2):
            self._publish_diagnoses()

    def share(self) -> None:
        """Swap events and diagnoses with the other ranks, all of which call this at the same step."""
        if not self._ranks.lag:
            return
        journal = self._journal
        news = journal.attempt(AGREEING, self._ranks.gather, (journal.unshared, self._own_diagnoses()))
        if news is not None:
            journal.unshared = []
            del news[self._run.rank]
            for event in sorted((event for events, _ in news for event in events), key=lambda event: event.step):
                journal.adopt(event)
            self._others = [diagnosis for _, diagnoses in news for diagnosis in diagnoses]

    def curves(self) -> dict[str, float]:
        """The curves that seldom change."""
        ladder, curves = self._fallback.ladder, self._gauges.slow_curves()
        if math.isfinite(steps_left := self._cases.steps_left()):
            curves["memory/steps_left"] = steps_left
        return curves | {"compile/rung": ladder.index, "compile/graphs": ladder.graphs}

    def end(self, error: BaseException | None) -> None:
        ended = "finished" if error is None else "stopped" if isinstance(error, MemoryLimitReached) else "crashed"
        journal = self._journal
        if journal.unshared and self._run.rank and (log := journal.attempt("the log", self._run.open_log)):
            journal.log = log  # rank 0 will not hear of these
            for event in journal.unshared:
                journal.write(RunLog.add_event, event)
        elif self._run.rank == 0:
            self._publish_diagnoses()
            journal.write(RunLog.add_changed, journal.step, self.curves(), always=True)
            journal.write(
                RunLog.add_record, journal.step, "end", ended=ended, error=type(error).__name__ if error else None
            )
        if journal.log is not None:
            journal.attempt("closing the log", journal.log.close)

    def _own_diagnoses(self) -> list[Diagnosis]:
        return self._journal.attempt("listing diagnoses", self._cases.diagnoses) or []

    def _publish_diagnoses(self) -> None:
        best: dict[tuple[Any, ...], Diagnosis] = {}  # ranks that leak alike give one diagnosis
        for each in sorted([*self._own_diagnoses(), *self._others], key=lambda each: -each.bytes_per_step):
            best.setdefault((each.cause, each.holder, each.location, each.device.partition(":")[0]), each)
        if best or self._run.stage == "fit" or self._logged:
            self._results.diagnoses = list(best.values())
        if list(best) != self._logged:
            self._logged = list(best)
            self._journal.write(
                RunLog.add_record, self._journal.step, "diagnoses", diagnoses=[asdict(each) for each in best.values()]
            )
