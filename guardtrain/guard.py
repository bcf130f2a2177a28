"""One guarded run. `Watch.end_step` is one step, from the reading to the record."""

import math
from dataclasses import asdict
from typing import Any

from guardtrain import __version__
from guardtrain.events import Diagnosis, MemoryLimitReached, Results
from guardtrain.options import Options
from guardtrain.outputs.cards import card
from guardtrain.outputs.tensorboard import RunLog
from guardtrain.watching import between_fits, out_of_memory
from guardtrain.watching.cases import Cases
from guardtrain.watching.fallback import Fallback
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.limits import Alarm, Lookout
from guardtrain.watching.ranks import ManyRanks, Ranks, Vote
from guardtrain.watching.run import Run
from guardtrain.watching.stopping import Stopper

STATE_FORMAT = 1


class Watch:
    """Built when a run starts, and closed when it ends. Every part runs under `journal.attempt`."""

    def __init__(self, run: Run, options: Options, results: Results) -> None:
        self._run, self._options, self._results = run, options, results
        self.journal = journal = Journal(results, options.on_event, run.rank, run.world_size)
        journal.step = run.first_step
        journal.log = journal.attempt("the log", run.open_log) if run.rank == 0 and options.tracks else None
        votes = run.world_size > 1 and run.stage == "fit"
        self._ranks = (
            journal.attempt("agreeing with the other ranks", ManyRanks, run.device) if votes else None
        ) or Ranks()
        self._is_alone = run.world_size == 1 or self._ranks.lag > 0  # or in agreement: it may stop
        self._state = self._check_state(run.saved_state)
        self.gauges = Gauges(run, options, journal)
        self.fallback = Fallback(run, options, self.gauges, journal)
        self._cases = Cases(run, options, self.gauges, self.fallback, journal)
        self._lookout = Lookout(run, self.gauges, lead=2 + self._ranks.lag)
        self._stopper = Stopper(run, self._ranks, journal, self._state)
        self._alarm: Alarm | None = None
        self._standing: list[Diagnosis] = []  # those that belong to no growth within this run
        self._others: list[Diagnosis] = []
        self._retries_before = self.gauges.device_sensor.retries if self.gauges.device_sensor else 0
        self._logged: list[tuple[Any, ...]] = []
        self._steps = 0
        results.rung = self.fallback.label
        start = {"job": self._stopper.job, "stage": run.stage, "world_size": run.world_size, "version": __version__}
        start["diagnosing"] = options.intervenes
        journal.write(RunLog.add_record, journal.step, "start", resumed=bool(self._state), **start)

    def start(self) -> None:
        """Call just before the first step."""
        self.journal.attempt("compiling", self.fallback.start, self._state.get("verdict"))
        self._results.rung = self.fallback.label
        if self._options.intervenes and self._run.stage == "fit":
            self.journal.attempt("comparing fits", self._compare_fits)

    def end_step(self, step: int) -> bool:
        """Read, judge, explain, decide, act and record. Returns whether every rank has to `stop` now."""
        journal, cases, fallback = self.journal, self._cases, self.fallback
        journal.step = step
        self._steps += 1
        is_calm = self.gauges.end_step()
        if is_calm and cases.is_idle and fallback.is_settled and not self._ranks.lag and self._alarm is None:
            journal.write(RunLog.add_step, step, self.gauges.dense, self.curves)  # nearly every healthy step ends here
            return False
        journal.attempt("compiling", fallback.check_rung)
        if self._options.intervenes:
            journal.attempt("releasing memory", cases.release)
            self._alarm = self._alarm or journal.attempt("the forecast", self._look_ahead)
            self._explain(cases.advance)
        outcome = self._agree()
        self._record(outcome)
        return bool(outcome.stop) and self._run.schedule().steps_to_go != 0

    def enter_phase(self, phase: str, batch_shape: int | None = None) -> None:
        if (probe := self._cases.probe) is not None:
            self._explain(probe.enter_phase, phase)
            if batch_shape is not None and len(probe.shapes) < 64:
                probe.shapes.add(batch_shape)

    @property
    def is_probing(self) -> bool:
        return self._cases.probe is not None

    def end_cycle(self, *, is_epoch: bool) -> None:
        """An epoch or a validation run has ended."""
        self.gauges.end_cycle(after_validation=not is_epoch)
        if is_epoch:
            self._cases.end_epoch()

    def stop(self) -> MemoryLimitReached:
        """Save, on every rank, and return the exception to raise."""
        self._explain(self._cases.finish)
        alarm = self._alarm and (
            self.journal.attempt("diagnosis", self._lookout.explain, self._alarm, self._cases) or self._alarm
        )
        self._share()
        return self._stopper.stop([each for each in self._ranks.gather(alarm) if each is not None])

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps: plain data."""
        stopper = self._stopper
        return {
            "format": STATE_FORMAT,
            "job": stopper.job,
            "saved": stopper.saved[:],
            "verdict": self.fallback.verdict(),
        }

    def curves(self) -> dict[str, float]:
        """The curves that seldom change."""
        ladder, curves = self.fallback.ladder, self.gauges.slow_curves()
        if math.isfinite(steps_left := self._cases.steps_left()):
            curves["memory/steps_left"] = steps_left
        return curves | {"compile/rung": ladder.index, "compile/graphs": ladder.graphs}

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and take off whatever was installed. It waits for other ranks only if there is no `error`."""
        journal, is_stop = self.journal, isinstance(error, MemoryLimitReached)
        try:
            if error is None:
                journal.attempt("compiling", self.fallback.check_rung, is_last_step=True)
                self._explain(self._cases.finish)
                self._share()
            elif not is_stop and self._options.intervenes:
                journal.attempt("the out-of-memory report", self._report_failure, error)
        finally:
            self._cases.close()
            self.fallback.ladder.remove()
            self.gauges.close()
            journal.attempt("leaving the other ranks", self._ranks.close, cleanly=error is None or is_stop)
            self._end_log("finished" if error is None else "stopped" if is_stop else "crashed", error)
        if self._run.stage == "fit":
            between_fits.note_length(self._steps)

    def _explain(self, action: Any, *args: Any) -> None:
        if self.journal.attempt("diagnosis", lambda: action(*args) or True) is None:
            self._cases.close()

    def _look_ahead(self) -> Alarm | None:
        sensor = self.gauges.device_sensor
        if sensor and (account := out_of_memory.fragmentation(sensor, sensor.retries - self._retries_before)):
            self._retries_before = 2**63  # said once
            self._standing.append(account[1])
            self.journal.emit("notice", *account)
        alarm = self._lookout.check(self._cases)
        if alarm is None or (self._options.stops and self._run.stage == "fit" and self._is_alone):
            return alarm
        if not self.journal.has_said(alarm.resource):
            alarm = self._lookout.explain(alarm, self._cases)
            self.journal.notice_once(alarm.resource, card(alarm.reason, alarm.rows), alarm.diagnosis)
        return None

    def _agree(self) -> Vote:
        fallback, probe, sensor = self.fallback, self._cases.probe, self.gauges.device_sensor
        vote = Vote(
            stop=self._alarm is not None,
            rung=fallback.wanted,
            settled_rung=fallback.settled,
            in_eager=probe is not None and probe.wants_eager,
            has_news=bool(self.journal.unshared),
            used_mib=self.gauges.dense.get("memory/host/used_mib", 0),
            allocated_mib=sensor.allocated / 2**20 if sensor else 0,
        )
        outcome = self.journal.attempt("agreeing with the other ranks", self._ranks.vote, vote)
        if outcome is None:
            outcome = vote._replace(stop=0, has_news=0)
        self.journal.attempt(
            "compiling", fallback.follow, int(outcome.rung), int(outcome.settled_rung), in_eager=bool(outcome.in_eager)
        )
        if probe is not None:
            probe.in_eager = bool(outcome.in_eager)
        if outcome.has_news:
            self._share()
        return outcome

    def _share(self) -> None:
        """Swap events and diagnoses with the other ranks, all of which call this at the same step."""
        if not self._ranks.lag:
            return
        journal = self.journal
        news = journal.attempt(
            "agreeing with the other ranks", self._ranks.gather, (journal.unshared, self._own_diagnoses())
        )
        if news is not None:
            journal.unshared = []
            del news[self._run.rank]
            for event in sorted((event for events, _ in news for event in events), key=lambda event: event.step):
                journal.adopt(event)
            self._others = [diagnosis for _, diagnoses in news for diagnosis in diagnoses]

    def _record(self, outcome: Vote) -> None:
        journal, dense = self.journal, self.gauges.dense
        if self._ranks.lag and outcome.used_mib:
            dense["memory/host/used_worst_rank_mib"] = outcome.used_mib
            if sensor := self.gauges.device_sensor:
                dense[f"memory/{sensor.device.type}/allocated_worst_rank_mib"] = outcome.allocated_mib
        journal.write(RunLog.add_step, journal.step, dense, self.curves)
        self._results.rung = self.fallback.label
        if self._results.events and (self._steps % 16 == 0 or self._results.events[-1].step >= journal.step - 2):
            self._publish_diagnoses()

    def _own_diagnoses(self) -> list[Diagnosis]:
        return [*(self.journal.attempt("listing diagnoses", self._cases.diagnoses) or ()), *self._standing]

    def _publish_diagnoses(self) -> None:
        best: dict[tuple[Any, ...], Diagnosis] = {}  # ranks that leak alike give one diagnosis
        for each in sorted([*self._own_diagnoses(), *self._others], key=lambda each: -each.bytes_per_step):
            best.setdefault((each.cause, each.holder, each.location, each.device.partition(":")[0]), each)
        if best or self._run.stage == "fit" or self._logged:
            self._results.diagnoses = list(best.values())
        if list(best) != self._logged:
            self._logged = list(best)
            self.journal.write(
                RunLog.add_record, self.journal.step, "diagnoses", diagnoses=[asdict(each) for each in best.values()]
            )

    def _compare_fits(self) -> None:
        for gauge in filter(None, (self.gauges.host, self.gauges.device)):
            allocated = self.gauges.allocated(gauge)
            if diagnosis := between_fits.compare_with_last_fits(
                self._run, self._options, gauge, allocated, self.journal
            ):
                self._standing.append(diagnosis)

    def _report_failure(self, error: BaseException) -> None:
        if gauge := out_of_memory.exhausted_gauge(error, self.gauges):
            self._cases.close()
            out_of_memory.record_oom(self._run, self.gauges, gauge, self._cases.open.get(gauge), self.journal)

    def _end_log(self, ended: str, error: BaseException | None) -> None:
        journal = self.journal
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

    def _check_state(self, state: dict[str, Any] | None) -> dict[str, Any]:
        if state and state.get("format") != STATE_FORMAT:
            message = f"the checkpoint's guard state has the unknown format {state.get('format')!r}, and is not used."
            self.journal.emit("notice", message, on_all_ranks=True)
            return {}
        return state or {}
