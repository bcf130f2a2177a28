"""One guarded run. `Watch.end_step` is one step, from the reading to the record."""

from typing import Any

from guardtrain.events import MemoryLimitReached, Results
from guardtrain.options import Options
from guardtrain.outputs.tensorboard import RunLog
from guardtrain.sizes import MIB
from guardtrain.watching import between_fits, out_of_memory
from guardtrain.watching.bulletin import Bulletin
from guardtrain.watching.cases import Cases
from guardtrain.watching.fallback import Fallback
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.limits import Alarm, Lookout
from guardtrain.watching.ranks import AGREEING, ManyRanks, Ranks, Vote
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
        self._ranks = (journal.attempt(AGREEING, ManyRanks, run.device) if votes else None) or Ranks()
        self._state = self._check_state(run.saved_state)
        self.gauges = Gauges(run, options, journal)
        self.fallback = Fallback(run, options, self.gauges, journal)
        self._cases = Cases(run, options, self.gauges, self.fallback, journal)
        may_stop = options.stops and run.stage == "fit" and (run.world_size == 1 or self._ranks.lag > 0)
        self._lookout = Lookout(run, self.gauges, self._cases, journal, lead=2 + self._ranks.lag, may_stop=may_stop)
        self._stopper = Stopper(run, self._ranks, journal, self._state)
        self._alarm: Alarm | None = None
        self._steps = 0
        results.rung = self.fallback.label
        self.bulletin = Bulletin(run, results, self.gauges, self.fallback, self._cases, self._ranks, journal)
        self.bulletin.begin(job=self._stopper.job, resumed=bool(self._state), diagnosing=options.intervenes)

    def start(self) -> None:
        """Call just before the first step."""
        self.journal.attempt("compiling", self.fallback.start, self._state.get("verdict"))
        self._results.rung = self.fallback.label
        if self._options.intervenes and self._run.stage == "fit":
            found = self.journal.attempt(
                "comparing fits", between_fits.compare, self._run, self._options, self.gauges, self.journal
            )
            self._cases.standing += found or []

    def end_step(self, step: int) -> bool:
        """Read, judge, explain, decide, act and record. Returns whether every rank has to `stop` now."""
        journal, cases, fallback = self.journal, self._cases, self.fallback
        journal.step = step
        self._steps += 1
        is_calm = self.gauges.end_step()
        if is_calm and cases.is_idle and fallback.is_settled and not self._ranks.lag and self._alarm is None:
            # Nearly every healthy step ends here.
            journal.write(RunLog.add_step, step, self.gauges.dense, self.bulletin.curves)
            return False
        journal.attempt("compiling", fallback.check_rung)
        if self._options.intervenes:
            journal.attempt("releasing memory", cases.release)
            self._alarm = self._alarm or journal.attempt("the forecast", self._lookout.check)
            self._explain(cases.advance)
        outcome = self._agree()
        self.bulletin.record(outcome)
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
            self._cases.verdicts.end_epoch()

    def stop(self) -> MemoryLimitReached:
        """Save, on every rank, and return the exception to raise."""
        self._explain(self._cases.finish)
        alarm = self._alarm and (self.journal.attempt("diagnosis", self._lookout.explain, self._alarm) or self._alarm)
        self.bulletin.share()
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

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and take off whatever was installed. It waits for other ranks only if there is no `error`."""
        journal, is_stop = self.journal, isinstance(error, MemoryLimitReached)
        try:
            if error is None:
                journal.attempt("compiling", self.fallback.check_rung, is_last_step=True)
                self._explain(self._cases.finish)
                self.bulletin.share()
            elif not is_stop and self._options.intervenes:
                journal.attempt("the out-of-memory report", self._report_failure, error)
        finally:
            self._cases.close()
            self.fallback.ladder.remove()
            self.gauges.close()
            journal.attempt("leaving the other ranks", self._ranks.close, cleanly=error is None or is_stop)
            self.bulletin.end(error)
        if self._run.stage == "fit":
            between_fits.note_length(self._steps)

    def _explain(self, action: Any, *args: Any) -> None:
        if self.journal.attempt("diagnosis", lambda: action(*args) or True) is None:
            self._cases.close()

    def _agree(self) -> Vote:
        fallback, probe, sensor = self.fallback, self._cases.probe, self.gauges.device_sensor
        vote = Vote(
            stop=self._alarm is not None,
            rung=fallback.wanted,
            settled_rung=fallback.settled,
            in_eager=probe is not None and probe.wants_eager,
            has_news=bool(self.journal.unshared),
            used_mib=self.gauges.dense.get("memory/host/used_mib", 0),
            allocated_mib=sensor.allocated / MIB if sensor else 0,
        )
        outcome = self.journal.attempt(AGREEING, self._ranks.vote, vote)
        if outcome is None:
            outcome = vote._replace(stop=0, has_news=0)
        self.journal.attempt(
            "compiling", fallback.follow, int(outcome.rung), int(outcome.settled_rung), in_eager=bool(outcome.in_eager)
        )
        if probe is not None:
            probe.in_eager = bool(outcome.in_eager)
        if outcome.has_news:
            self.bulletin.share()
        return outcome

    def _report_failure(self, error: BaseException) -> None:
        if gauge := out_of_memory.exhausted_gauge(error, self.gauges):
            self._cases.close()
            out_of_memory.record_oom(self._run, self.gauges, gauge, self._cases.open.get(gauge), self.journal)

    def _check_state(self, state: dict[str, Any] | None) -> dict[str, Any]:
        if state and state.get("format") != STATE_FORMAT:
            message = f"the checkpoint's guard state has the unknown format {state.get('format')!r}, and is not used."
            self.journal.emit("notice", message, on_all_ranks=True)
            return {}
        return state or {}
