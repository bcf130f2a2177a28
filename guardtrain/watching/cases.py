"""Following each growth: opening a case, diagnosing it, and applying what cures it."""

import logging
import math
import time
from functools import partial

from guardtrain.diagnosis.findings import Finding, clear_of_compilation
from guardtrain.diagnosis.inquiry import Growth
from guardtrain.diagnosis.probe import Probe
from guardtrain.diagnosis.releases import Release
from guardtrain.events import Cause, Diagnosis
from guardtrain.growth.detector import Rise
from guardtrain.options import Options
from guardtrain.watching.case import Case, Key
from guardtrain.watching.fallback import Cure, Fallback
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.releasing import Releaser
from guardtrain.watching.run import Run
from guardtrain.watching.verdicts import Verdicts

_TIME_SHARE = 0.01
_SECONDS_FOR_NEW_GROWTH = 5.0


class Cases:
    def __init__(self, run: Run, options: Options, gauges: Gauges, fallback: Fallback, journal: Journal) -> None:
        self.open: dict[Gauge, Case] = {}
        self.probe: Probe | None = None
        self.verdicts = Verdicts(run, options, gauges, fallback, journal)
        self._run, self._gauges, self._fallback, self._journal = run, gauges, fallback, journal
        self.standing: list[Diagnosis] = []  # those that belong to no growth within this run
        self._probed: Case | None = None
        self._releasers: list[Releaser] = []
        self._cured: list[Diagnosis] = []
        self._logged: set[Key] = set()
        self._began, self._seconds_spent = time.monotonic(), 0.0

    @property
    def is_idle(self) -> bool:
        return not self.open and not self._releasers

    def release(self) -> None:
        for releaser in list(self._releasers):
            if not releaser.keep_in_check():
                self._releasers.remove(releaser)
                self._forget_cure(releaser.release.cause, releaser.gauge.device)
                self._journal.emit("notice", f"{releaser.release.name} no longer gives memory back, so it is left off.")

    def advance(self) -> None:
        """Open a case for each new rise, take the running diagnosis a step on, and review the cases that are due."""
        for gauge in self._gauges.all:
            if gauge.rise is not None:
                self._take_up(gauge)
        if self.probe is not None and self.probe.advance():
            self._conclude()
        for case in list(self.open.values()):
            if self._fallback.case is case:
                if cured := self._fallback.advance_trial():
                    self._cure_by_fallback(case, cured)
            elif case is not self._probed and case.gauge.detector.count >= case.review_at:
                self._review(case)

    def finish(self) -> None:
        """Conclude what is under way, since the run ends or stops here."""
        if self.probe is not None:
            self.probe.finish()
            self._conclude()
        if (case := self._fallback.case) and (cured := self._fallback.advance_trial(is_last_step=True)):
            self._cure_by_fallback(case, cured)
        for case in list(self.open.values()):
            self.verdicts.judge(case, is_last_step=True)

    def diagnoses(self) -> list[Diagnosis]:
        growing = {case.key(each): case.diagnosis(each) for case in self._by_last_gauge() for each in case.findings}
        return sorted(
            [*growing.values(), *self._cured, *self.standing], key=lambda diagnosis: -diagnosis.bytes_per_step
        )

    def steps_left(self) -> float:
        return min((case.forecast().steps_left for case in self.open.values() if case.findings), default=math.inf)

    def close(self) -> None:
        if self.probe is not None:
            self.probe.close()
        self.probe = self._probed = None

    def _by_last_gauge(self) -> list[Case]:
        # One holder may fill several gauges. The one with the nearest limit speaks for it.
        return sorted(self.open.values(), key=lambda case: -case.forecast().steps_left)

    def _take_up(self, gauge: Gauge) -> None:
        rise, gauge.rise = gauge.rise, None
        case = self.open.get(gauge)
        if rise is None or (case is not None and (case is self._probed or case is self._fallback.case)):
            return
        if case is None or case.is_outrun_by(rise):
            first_step = self._journal.step + 1 - (gauge.detector.count - rise.start)
            self.open[gauge] = Case(gauge, rise, max(0, first_step), findings=case.findings if case else [])

    def _review(self, case: Case) -> None:
        detector, block = case.gauge.detector, case.rise.block
        case.review_at = detector.count + max(1, block // 2)
        if detector.count - case.rise.start >= 9 * block:
            case.rate = max(0.0, detector.rate(9 * block))
        # A rise that slowed before it could be explained is found afresh, at the scale that suits it now.
        has_slowed = case.probe is not None and not case.findings and case.rate < 0.4 * case.rise.rate
        if has_slowed or self.verdicts.drop_emptied(case) or self.verdicts.has_levelled_off(case):
            del self.open[case.gauge]
            self.verdicts.withdraw(
                case, still_growing={other.key(each) for other in self.open.values() for each in other.findings}
            )
            return
        if case.probe is not None:
            self._fallback.consider_trial(case, is_free=self.probe is None)
            self.verdicts.judge(case)
        if self.probe is None and self._fallback.case is None and self._wants_probe(case):
            self._start_probe(case)

    def _wants_probe(self, case: Case) -> bool:
        allowance = _TIME_SHARE * (time.monotonic() - self._began) - self._seconds_spent
        is_past_bound = case.most < -case.gauge.threshold / 4
        if case.probe is None or is_past_bound:
            return allowance + _SECONDS_FOR_NEW_GROWTH > 0 or case.forecast().steps_left < 32 * case.rise.block
        if not case.findings:  # the last look may have fallen in a lull
            allowance += _SECONDS_FOR_NEW_GROWTH / 2
        return allowance > case.probe.seconds and case.grown >= 1.5 * case.grown_when_probed

    def _start_probe(self, case: Case) -> None:
        gauge, rise = case.gauge, case.rise
        interval = max(3, 2 * rise.block)
        if case.probe is not None and not case.findings:  # a buffer that over-allocates grows an eighth at a time
            interval = min(16 * interval, max(interval, (gauge.detector.count - rise.start) // 5))
        cycle = gauge.detector.cycle_length
        if cycle and cycle <= 2 * interval:  # over whole epochs, what each one gives back cancels out
            interval = cycle * max(1, round(interval / cycle))
        level = partial(self._gauges.exact_level, gauge)
        fallback = self._fallback
        graphs = fallback.ladder.graphs_at(case.first_step + rise.block)
        growth = Growth(gauge.resource, rise.rate, case.grown, interval, level, self._gauges.allocated(gauge), graphs)
        self.probe = Probe(
            self._run.subject, growth, is_compiled=fallback.is_compiled, may_run_eager=fallback.may_probe()
        )
        self._probed = case
        self.probe.advance()

    def _conclude(self) -> None:
        probe, case = self.probe, self._probed
        assert probe is not None and case is not None
        self.probe = self._probed = None
        self._seconds_spent += probe.seconds
        case.probe, case.probed_at, case.grown_when_probed = probe, case.gauge.detector.count, case.grown
        case.review_at, case.survivors = 0, None
        if probe.findings:
            case.findings = sorted(probe.findings, key=lambda finding: -finding.rate)
        for finding in list(case.findings):
            if case.is_cleared and finding.may_be_compile:
                clear_of_compilation(finding)
            finding.may_be_compile &= not case.was_tried
            if case.key(finding) not in self._logged:
                self._logged.add(case.key(finding))
                self._journal.emit(
                    "growth", case.card(finding, "is growing", self.verdicts.outlook(case)), case.diagnosis(finding)
                )
            if finding.release is not None:
                outlook = f"{finding.release.name} gives it back, and is repeated for as long as it does"
                message = case.card(finding, "was growing", outlook)
                self._keep_releasing(finding.release, case.gauge, finding.rate)
                # Sound programs fragment the heap too, and a trim leaves their owner nothing to do.
                level = logging.DEBUG if finding.cause == "allocator" else logging.INFO
                self._journal.emit("release", message, self._cure(case, [finding], finding), level=level)

    def _cure(self, case: Case, cured: list[Finding], account: Finding) -> Diagnosis:
        """Keep the account of a growth that has been ended. What else grows is found afresh."""
        diagnosis = case.diagnosis(account, is_cured=True)
        self._forget_cure(diagnosis.cause, diagnosis.device)
        self._cured.append(diagnosis)
        case.findings = [each for each in case.findings if each not in cured]
        rest = sum(each.rate for each in case.findings)
        gauge = case.gauge
        gauge.forget_history()
        del self.open[gauge]
        if rest:
            rise = Rise(0, gauge.level, rest, math.ceil(case.rise.block * case.rise.rate / rest))
            self.open[gauge] = Case(
                gauge, rise, self._journal.step, case.findings, case.probe, was_tried=case.was_tried
            )
            self.open[gauge].grown_when_probed = gauge.threshold
        return diagnosis

    def _forget_cure(self, cause: Cause, device: str) -> None:
        self._cured = [each for each in self._cured if (each.cause, each.device) != (cause, device)]

    def _cure_by_fallback(self, case: Case, cure: Cure) -> None:
        message = case.card(cure.account, "was leaking", cure.outlook)
        suspects = [each for each in case.findings if each.may_be_compile]
        self.verdicts.forget(case, suspects)
        if cure.release is not None:
            self._keep_releasing(cure.release, case.gauge, cure.account.rate)
        self._journal.emit("leak", message, self._cure(case, suspects, cure.account))
        if cure.release is not None:
            message = f"{cure.release.name} gives back what still builds up, and is repeated for as long as it does."
            self._journal.emit("release", message, level=logging.INFO)

    def _keep_releasing(self, release: Release, gauge: Gauge, rate: float) -> None:
        self._releasers = [each for each in self._releasers if each.release != release]
        self._releasers.append(Releaser(release, gauge, self._gauges, rate))
