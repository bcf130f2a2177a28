"""Following each growth: diagnosing it, calling it a leak, and withdrawing that if it levels off."""

import logging
import math
import time
from collections import deque
from functools import partial

from guardtrain import policy
from guardtrain.diagnosis.findings import Finding
from guardtrain.diagnosis.probe import Growth, Probe
from guardtrain.events import Diagnosis
from guardtrain.growth.detector import Rise
from guardtrain.options import Options
from guardtrain.watching.case import Case
from guardtrain.watching.fallback import Fallback
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.releasing import Releaser
from guardtrain.watching.run import Run

_TIME_SHARE = 0.01
_SECONDS_FOR_NEW_GROWTH = 5.0

Key = tuple[str, str | None, str]


def _key(case: Case, finding: Finding) -> Key:
    return finding.cause, finding.path, case.gauge.device


class Cases:
    def __init__(self, run: Run, options: Options, gauges: Gauges, fallback: Fallback, journal: Journal) -> None:
        self.open: dict[Gauge, Case] = {}
        self.probe: Probe | None = None
        self._run, self._options, self._gauges, self._fallback, self._journal = run, options, gauges, fallback, journal
        self._probed: Case | None = None
        self._releasers: list[Releaser] = []
        self._cured: list[Diagnosis] = []
        self._epoch_ends: deque[int] = deque(maxlen=256)
        self._logged: set[Key] = set()
        self._declared: set[Key] = set()
        self._withdrawals = 0
        self._began, self._seconds_spent = time.monotonic(), 0.0

    @property
    def is_idle(self) -> bool:
        return not self.open and not self._releasers

    def end_epoch(self) -> None:
        self._epoch_ends.append(self._journal.step)

    def release(self) -> None:
        for releaser in list(self._releasers):
            if not releaser.keep_in_check():
                self._releasers.remove(releaser)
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
            self._judge(case, is_last_step=True)

    def diagnoses(self) -> list[Diagnosis]:
        growing = {_key(case, each): case.diagnosis(each) for case in self._by_last_gauge() for each in case.findings}
        return sorted([*growing.values(), *self._cured], key=lambda diagnosis: -diagnosis.bytes_per_step)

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
        is_clearly_faster = case is not None and rise.rate > 1.6 * case.rise.rate and rise.start > case.rise.start
        if case is None or is_clearly_faster:
            first_step = self._journal.step + 1 - (gauge.detector.count - rise.start)
            self.open[gauge] = Case(gauge, rise, max(0, first_step), findings=case.findings if case else [])

    def _review(self, case: Case) -> None:
        detector, block = case.gauge.detector, case.rise.block
        case.review_at = detector.count + max(1, block // 2)
        span = 6 * block << 2 * self._withdrawals  # growth that comes in spells is not withdrawn again and again
        case.rate = max(0.0, detector.rate(9 * block)) if detector.count - case.rise.start >= 9 * block else case.rate
        is_level = detector.count - case.opened_at >= span / 2 and detector.rate(span) < 0.15 * case.rise.rate
        if not is_level:
            case.level_since = None
        elif self._stays_level(case):
            self._level_off(case)
            return
        if case.probe is not None:
            self._fallback.consider_trial(case, is_free=self.probe is None)
            self._judge(case)
        if self.probe is None and self._fallback.case is None and self._wants_probe(case):
            self._start_probe(case)

    def _stays_level(self, case: Case) -> bool:
        """Whether a flat curve is the end of the growth. A leak that fills holes in the heap is flat for a while too."""
        count = case.gauge.detector.count
        if case.level_since is None:
            case.level_since = (count, self._gauges.allocated(case.gauge)())
        steps = count - case.level_since[0]
        if steps < max(3, 2 * case.rise.block):  # nor at once: a holder that is freed as the run ends was a leak
            return False
        gain = self._gauges.allocated(case.gauge)() - case.level_since[1]
        case.level_since = None
        expected = steps * (case.probe.allocated_rate if case.probe and case.findings else 0.0)
        return expected < steps * case.rise.rate / 4 or gain < expected / 2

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
            finding.may_be_compile &= not case.was_tried
            if _key(case, finding) not in self._logged:
                self._logged.add(_key(case, finding))
                self._journal.emit(
                    "growth", case.card(finding, "is growing", self._outlook(case)), case.diagnosis(finding)
                )
            if finding.release is not None:
                self._releasers = [each for each in self._releasers if each.release != finding.release]
                outlook = f"{finding.release.name} gives it back, and is repeated for as long as it does"
                message = case.card(finding, "was growing", outlook)
                self._releasers.append(Releaser(finding.release, case.gauge, self._gauges, finding.rate))
                # Sound programs fragment the heap too, and a trim leaves their owner nothing to do.
                level = logging.DEBUG if finding.cause == "allocator" else logging.INFO
                self._journal.emit("release", message, self._cure(case, [finding], finding), level=level)

    def _cure(self, case: Case, cured: list[Finding], account: Finding) -> Diagnosis:
        """Keep the account of a growth that has been ended. What else grows is found afresh."""
        diagnosis = case.diagnosis(account, is_cured=True)
        same = (diagnosis.cause, diagnosis.device)
        self._cured = [*(each for each in self._cured if (each.cause, each.device) != same), diagnosis]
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

    def _cure_by_fallback(self, case: Case, account: Finding) -> None:
        message = case.card(account, "was leaking", f"flat on {self._fallback.label!r}, where the job stays")
        suspects = [each for each in case.findings if each.may_be_compile]
        self._declared -= {_key(case, each) for each in suspects}
        self._journal.emit("leak", message, self._cure(case, suspects, account))

    def _level_off(self, case: Case) -> None:
        del self.open[case.gauge]
        elsewhere = {_key(other, each) for other in self.open.values() for each in other.findings}
        withdrawn = [each for each in case.findings if _key(case, each) in self._declared - elsewhere]
        self._withdrawals += bool(withdrawn)
        for finding in withdrawn:
            self._declared.remove(_key(case, finding))
            what = f" in {finding.holder}" if finding.holder else ""
            message = f"{case.gauge.name} has levelled off, so the leak{what} is withdrawn."
            self._journal.emit("notice", message, case.diagnosis(finding, is_cured=True), level=logging.INFO)

    def _judge(self, case: Case, *, is_last_step: bool = False) -> None:
        undecided = [each for each in case.findings if _key(case, each) not in self._declared]
        detector, block = case.gauge.detector, case.rise.block
        if not undecided or (detector.count >= 3 * block and detector.rate(4 * block) < 0.3 * case.rise.rate):
            return
        schedule, steps_left = self._run.schedule(), case.forecast().steps_left
        next_epoch = schedule.steps_to_next_epoch
        if next_epoch is None and case.grown >= case.gauge.limit - case.gauge.level:
            next_epoch = steps_left  # half the room is gone, and the epoch has not ended yet
        has_held_its_rate = detector.count - case.opened_at >= 18 * block and case.rate >= 0.7 * case.rise.rate
        for finding in undecided:
            if finding.cause == "dataloader_workers" and not self._workers_keep_growing(case, finding, is_last_step):
                continue
            if finding.is_patient and not has_held_its_rate:
                continue
            if finding.may_be_compile and not is_last_step and self._fallback.will_try_soon(case):
                continue
            fits = finding.most < case.gauge.limit - case.gauge.level
            is_excused = fits or self._options.ignores(finding.holder)
            # Beside a true leak, a list that each epoch empties grows too.
            was_emptied = len(case.findings) > 1 and self._was_filled_across_epochs(case, finding) is False
            outlived = not is_excused and self._outlived_epoch(case, finding)
            was_emptied |= case.survivors is not None and finding.path not in case.survivors
            verdict = policy.judge(
                is_excused=is_excused,
                is_never_harmless=finding.is_never_harmless,
                outlived_epoch=outlived,
                steps_left=steps_left,
                steps_to_next_epoch=None if was_emptied else next_epoch,
                steps_to_go=schedule.steps_to_go,
            )
            if verdict is not None:
                self._declared.add(_key(case, finding))
                verb = "is leaking" if verdict == "leak" else "may be leaking (unconfirmed)"
                level = logging.WARNING if verdict == "leak" else logging.INFO
                message = case.card(finding, verb, self._outlook(case))
                self._journal.emit("leak", message, case.diagnosis(finding), level=level)

    def _workers_keep_growing(self, case: Case, finding: Finding, is_last_step: bool) -> bool:
        """New workers copy pages for a while, whatever else grows, so their share is measured a second time."""
        span = 4 * case.rise.block
        if case.gauge.detector.count - case.probed_at < span and not is_last_step:
            return False
        if self._gauges.workers.detector.rate(span) < 0.6 * finding.rate and len(case.findings) > 1:
            case.findings.remove(finding)
        return finding in case.findings

    def _outlived_epoch(self, case: Case, finding: Finding) -> bool:
        detector, block = case.gauge.detector, case.rise.block
        first_end = next((end for end in self._epoch_ends if end > case.first_step + block), None)
        since = -1 if first_end is None else self._journal.step - first_end
        if since < 3 * block or detector.rate(min(since, 9 * block)) < 0.5 * case.rise.rate:
            return False
        if finding.path is None or finding.cause in ("dataloader_workers", "native") or case.probe is None:
            return True
        # Something grew past the boundary. Was it this holder, or was this one cleared there?
        if self._was_filled_across_epochs(case, finding):
            return True
        since_probe = detector.count - case.probed_at
        later_end = next((end for end in self._epoch_ends if end >= self._journal.step - since_probe), None)
        if case.survivors is None and later_end is not None and self._journal.step - later_end >= 2 * block:
            case.survivors = case.probe.still_growing(since_probe)
        return finding.path in (case.survivors or ())

    def _was_filled_across_epochs(self, case: Case, finding: Finding) -> bool | None:
        """Whether the holder, when diagnosed, had entries from before that epoch; None in the first one."""
        diagnosed_at = self._journal.step - (case.gauge.detector.count - case.probed_at)
        last_end = max((end for end in self._epoch_ends if end < diagnosed_at), default=None)
        return None if last_end is None else finding.age > 1.15 * (diagnosed_at - last_end) + 2

    def _outlook(self, case: Case) -> str | None:
        return case.outlook(self._gauges.seconds_a_step, self._run.schedule().steps_to_go)
