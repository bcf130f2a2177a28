"""Calling a growth a leak, once, and withdrawing that if it levels off."""

import logging
from collections import deque

from guardtrain import policy
from guardtrain.diagnosis.findings import Finding
from guardtrain.options import Options
from guardtrain.watching.case import Case, Key
from guardtrain.watching.fallback import Fallback
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.run import Run


def _has_own_holder(finding: Finding) -> bool:
    """Whether a census can tell if it was given back, and that would make it harmless."""
    is_counted = finding.path is not None and finding.cause not in ("dataloader_workers", "native")
    return is_counted and not finding.is_never_harmless


class Verdicts:
    """Gathers the facts that `policy.judge` asks for, and shows the card."""

    def __init__(self, run: Run, options: Options, gauges: Gauges, fallback: Fallback, journal: Journal) -> None:
        self._run, self._options, self._gauges, self._fallback, self._journal = run, options, gauges, fallback, journal
        self._epoch_ends: deque[int] = deque(maxlen=256)
        self._declared: set[Key] = set()
        self._withdrawals = 0

    def end_epoch(self) -> None:
        self._epoch_ends.append(self._journal.step)

    def outlook(self, case: Case) -> str | None:
        return case.outlook(self._gauges.seconds_a_step, self._run.schedule().steps_to_go)

    def forget(self, case: Case, cured: list[Finding]) -> None:
        self._declared -= {case.key(each) for each in cured}

    def has_levelled_off(self, case: Case) -> bool:
        """Whether the curve is flat, and not just because the leak is filling holes in the heap."""
        detector, count = case.gauge.detector, case.gauge.detector.count
        span = 6 * case.rise.block << 2 * self._withdrawals  # growth that comes in spells is not withdrawn each time
        if count - case.opened_at < span / 2 or detector.rate(span) >= 0.15 * case.proven_rate:
            case.level_since = None
            return False
        if case.level_since is None:
            case.level_since = (count, self._gauges.allocated(case.gauge)())
        steps = count - case.level_since[0]
        if steps < max(3, 2 * case.rise.block):  # nor at once: a holder that is freed as the run ends was a leak
            return False
        gain = self._gauges.allocated(case.gauge)() - case.level_since[1]
        case.level_since = None
        expected = steps * (case.probe.allocated_rate if case.probe and case.findings else 0.0)
        return expected < steps * case.proven_rate / 4 or gain < expected / 2 or self._drop_flushed(case)

    def _drop_flushed(self, case: Case) -> bool:
        """Drop the holders that fill holes of their own making. Returns whether that was all of them."""
        count = case.gauge.detector.count
        doubtful = [each for each in case.findings if _has_own_holder(each)]
        if not doubtful or case.probe is None or count < case.recount_at:
            return False
        case.recount_at = count + (count - case.probed_at) // 4  # a census is dear
        self._drop(case, doubtful, case.probe.still_growing(count - case.probed_at), "the growth has been given back")
        return not case.findings

    def withdraw(self, case: Case, *, still_growing: set[Key]) -> None:
        withdrawn = [each for each in case.findings if case.key(each) in self._declared - still_growing]
        self._withdrawals += bool(withdrawn)
        for finding in withdrawn:
            self._withdraw(case, finding, f"{case.gauge.name} has levelled off")

    def drop_emptied(self, case: Case) -> bool:
        """Once an epoch has ended, drop the holders that did not outlive it. Returns whether that was all of them."""
        doubtful = [each for each in case.findings if self._may_be_emptied(case, each)]
        end = self._end_since_probe(case)
        if not doubtful or case.probe is None or case.survivors is not None or end is None:
            return False
        if self._journal.step - end < 2 * case.rise.block:
            return False
        case.survivors = case.probe.still_growing(case.gauge.detector.count - case.probed_at)
        self._drop(case, doubtful, case.survivors, "the growth did not outlive its epoch")
        return not case.findings

    def _drop(self, case: Case, doubtful: list[Finding], survivors: set[str], reason: str) -> None:
        for finding in (each for each in doubtful if each.path not in survivors):
            case.findings.remove(finding)
            if case.key(finding) in self._declared:
                self._withdraw(case, finding, reason)

    def _withdraw(self, case: Case, finding: Finding, reason: str) -> None:
        self._declared.remove(case.key(finding))
        what = f" in {finding.holder}" if finding.holder else ""
        message = f"{reason}, so the leak{what} is withdrawn."
        self._journal.emit("notice", message, case.diagnosis(finding, is_cured=True), level=logging.INFO)

    def judge(self, case: Case, *, is_last_step: bool = False) -> None:
        undecided = [each for each in case.findings if case.key(each) not in self._declared]
        detector, block = case.gauge.detector, case.rise.block
        if not undecided or (detector.count >= 3 * block and detector.rate(4 * block) < 0.3 * case.proven_rate):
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
            verdict = policy.judge(
                is_excused=is_excused,
                is_never_harmless=finding.is_never_harmless,
                outlived_epoch=self._outlived_epoch(case, finding),
                steps_left=steps_left,
                steps_to_next_epoch=None if self._awaits_proof(case, finding, is_last_step) else next_epoch,
                steps_to_go=schedule.steps_to_go,
            )
            if verdict is not None:
                self._declared.add(case.key(finding))
                verb = "is leaking" if verdict == "leak" else "may be leaking (unconfirmed)"
                level = logging.WARNING if verdict == "leak" else logging.INFO
                message = case.card(finding, verb, self.outlook(case))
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
        if since < 3 * block or detector.rate(min(since, 9 * block)) < 0.5 * case.proven_rate:
            return False
        # Something grew past the boundary. Was it this holder, or was this one cleared there?
        return not self._may_be_emptied(case, finding) or finding.path in (case.survivors or ())

    def _may_be_emptied(self, case: Case, finding: Finding) -> bool:
        """Whether it is a holder that, when diagnosed, had no entries from an earlier epoch."""
        if not _has_own_holder(finding):
            return False
        end = self._end_before_probe(case)
        return end is None or finding.age <= 1.15 * (self._probe_step(case) - end) + 2

    def _awaits_proof(self, case: Case, finding: Finding, is_last_step: bool) -> bool:
        """Whether an epoch's end may have emptied the holder, so that being in the last epoch proves nothing."""
        if case.survivors is not None or not self._may_be_emptied(case, finding):
            return False
        if self._end_since_probe(case) is not None and not is_last_step:
            return True
        # Memory was growing before this holder's oldest entry, or grows in another holder too.
        end = self._end_before_probe(case)
        return end is not None and (len(case.findings) > 1 or case.first_step + 4 * case.rise.block < end)

    def _probe_step(self, case: Case) -> int:
        return self._journal.step - (case.gauge.detector.count - case.probed_at)

    def _end_before_probe(self, case: Case) -> int | None:
        return max((end for end in self._epoch_ends if end < self._probe_step(case)), default=None)

    def _end_since_probe(self, case: Case) -> int | None:
        return next((end for end in self._epoch_ends if end >= self._probe_step(case)), None)
