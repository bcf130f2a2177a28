"""Choosing the rung: stepping down when compilation fails, and trying lower rungs when memory grows."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

from guardtrain import policy
from guardtrain.compiling.ladder import Ladder, fingerprint
from guardtrain.compiling.parts import uses_flex_attention
from guardtrain.compiling.rungs import EAGER, USER
from guardtrain.diagnosis import findings
from guardtrain.diagnosis.findings import Finding
from guardtrain.diagnosis.releases import GarbageTrial, Release
from guardtrain.options import Options
from guardtrain.sensors.workers import child_processes
from guardtrain.watching.case import Case
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.run import Run

_SETTLING_STEPS = 2  # a new rung compiles, and that takes memory once


@dataclass
class _Trial:
    """The measuring of one rung.

    Attributes:
        shares_left: For each rung measured so far, how much of the rate that was laid to compilation went on there.
        allocated: Samples of what is not freed, which heap holes cannot hide.
        garbage: Awaits a collection. A storm's diagnosis looks for none, and what dynamo no longer pins may be garbage.
    """

    case: Case
    origin: int
    shares_left: dict[int, float] = field(default_factory=dict)
    steps: int = -_SETTLING_STEPS
    allocated: list[tuple[int, float]] = field(default_factory=list)
    garbage: GarbageTrial | None = None
    release: Release | None = None


@dataclass(frozen=True)
class Cure:
    """The outcome of a trial that helped, and the release that the new rung needs, if any."""

    account: Finding
    outlook: str
    release: Release | None


def _suspects(case: Case) -> list[Finding]:
    """What compilation may be the cause of; a storm of recompiles first, since it says most."""
    return sorted((each for each in case.findings if each.may_be_compile), key=lambda each: not each.recompiles)


class Fallback:
    """Owns the ladder for one run.

    Attributes:
        wanted: The rung that this rank asks for. All ranks go to the lowest that any asks for.
        settled: The rung that concluded verdicts put the job on.
    """

    def __init__(self, run: Run, options: Options, gauges: Gauges, journal: Journal) -> None:
        self._run, self._gauges, self._journal = run, gauges, journal
        self._model = run.subject.model
        self.ladder = Ladder(self._model, options.rungs)
        self._looks_after = options.compiles
        if options.compiles:
            journal.attempt("compiling", self.ladder.prepare)
        self.wanted = self.settled = 0
        self._trial: _Trial | None = None
        self._entered_at = run.first_step
        # Outside a fit, ranks run different numbers of batches, so they cannot agree on anything.
        self._may_change = len(options.rungs) > 1 and (run.stage == "fit" or run.world_size == 1)

    @property
    def label(self) -> str:
        return self.ladder.rung.label

    @property
    def is_compiled(self) -> bool:
        return self.ladder.rung != EAGER

    @property
    def is_settled(self) -> bool:
        """Whether no change of rung is under way, and dynamo has not been at work since the last check."""
        return self.wanted == self.ladder.index and self.ladder.is_unchanged

    @property
    def case(self) -> Case | None:
        return self._trial.case if self._trial else None

    def start(self, verdict: dict[str, Any] | None) -> None:
        """Compile, on the rung that an earlier run of this job concluded on."""
        if not self._looks_after:
            return
        if verdict and verdict["rung"]:
            now = fingerprint(self.ladder.rungs)
            if changed := [name for name in now if verdict.get(name) != now[name]]:
                message = f"the checkpoint's verdict on compilation is dropped, since {' and '.join(changed)} changed."
                self._journal.emit("notice", message, level=logging.INFO, on_all_ranks=True)
            else:
                self.wanted = self.settled = verdict["rung"]
                message = f"starting on {self.ladder.rungs[self.wanted].label!r}, where this job fell back to before."
                self._journal.emit("notice", message, level=logging.INFO, on_all_ranks=True)
        self.ladder.install(self.wanted)

    def begin_batch(self) -> None:
        if not self.ladder.begin_batch():
            self._journal.notice_once(
                "gradients",
                "there is no room on the device to copy gradients out of the CUDA graphs. If backward fails on an "
                "overwritten output, use a rung without them, such as 'default' or 'max-autotune-no-cudagraphs'.",
            )

    def verdict(self) -> dict[str, Any] | None:
        return {**fingerprint(self.ladder.rungs), "rung": self.settled} if self.settled else None

    def check_rung(self, *, is_last_step: bool = False) -> None:
        """Step down if the rung failed to compile, and say so if it compiled nothing."""
        ladder = self.ladder
        steps_on_rung = self._journal.step + 1 - self._entered_at
        ladder.note_graphs(self._journal.step)
        if self.wanted <= ladder.index and (reason := ladder.failure()):
            self.wanted = ladder.index + 1
            self.settled = self.settled if self._trial else self.wanted
            first_lines = " ".join(reason.strip().splitlines()[:2])[:300]
            below = ladder.rungs[self.wanted].label
            self._journal.emit(
                "fallback", f"{self.label!r} failed to compile, so the job goes on in {below!r}. {first_lines}"
            )
        elif steps_on_rung >= (1 if is_last_step and not ladder.index else 8) and ladder.is_idle:
            message = (
                f"nothing was compiled, though compile={self.label!r} was given: the step calls neither the model's "
                "forward nor a submodule with parameters that dynamo can trace. Move the computation into one."
            )
            self._journal.notice_once("idle", message, on_all_ranks=True)

    def follow(self, index: int, settled: int, *, in_eager: bool) -> None:
        """Do as the ranks have agreed."""
        self.settled = max(self.settled, settled)
        self.wanted = max(self.wanted, self.settled)
        self.ladder.pause(in_eager)
        if index != self.ladder.index and not in_eager:
            self.ladder.install(index)
            self._entered_at = self._journal.step + 1
            if self._trial is not None:
                self._trial = _Trial(self._trial.case, self._trial.origin, self._trial.shares_left)

    def may_probe(self) -> bool:
        """Whether a diagnosis may run compiled code in eager."""
        if not self.is_compiled:
            return True
        if self._may_change and not self._eager_fits():
            message = "the device has no room for eager, so compiled code is neither probed in it nor falls back to it."
            self._journal.notice_once("no room", message)
            return False
        return self._may_change

    def will_try_soon(self, case: Case) -> bool:
        return self._next_rung(case) is not None and self._wants_trial(case, ahead=18 * case.rise.block)

    def consider_trial(self, case: Case, *, is_free: bool) -> None:
        suspect = next(iter(_suspects(case)), None)
        if not is_free or self._trial or suspect is None or case.was_tried or not self._wants_trial(case):
            return
        if case.gauge.detector.rate(4 * case.rise.block) >= 0.3 * case.rise.rate:
            self._trial = _Trial(case, self.ladder.index)
            self._step_down(f"{case.gauge.name} has grown {case.gauge.format(case.grown)} on {self.label!r}", suspect)

    def advance_trial(self, *, is_last_step: bool = False) -> Cure | None:
        """Measure the rung on trial, until a rung is seen to help."""
        trial = self._trial
        if trial is None or self.ladder.index < self.wanted:
            return None
        case, block = trial.case, trial.case.rise.block
        trial.steps += 1
        length, suspects = max(9, 4 * block), _suspects(case)
        if trial.steps == 0 and suspects[0].recompiles:
            trial.garbage = GarbageTrial(has_workers=bool(child_processes()))
        if trial.steps >= 0 and trial.steps % math.ceil(length / 12) == 0:
            trial.allocated.append((trial.steps, self._gauges.allocated(case.gauge)()))
        if trial.steps < (length / 2 if is_last_step else length):
            return None
        before, after = self._rates(trial)
        if trial.garbage is not None:
            after -= self._collect(trial, trial.garbage, enough=before / 8)
        suspect_share = sum(each.rate for each in suspects) / sum(each.rate for each in case.findings)
        trial.shares_left[self.ladder.index] = share_left = 1 - (1 - after / before) / suspect_share
        if policy.growth_stopped(share_left):
            return self._settle(trial, self.ladder.index)
        # Noise can pass for growth over a short trial, so a rate unlike the old one is measured for twice as long.
        is_sure = trial.steps >= 2 * length or case.forecast().steps_left < 8 * length or (0.8 < after / before < 1.25)
        if not is_sure or is_last_step:
            return None
        best = policy.best_rung(trial.shares_left, is_storm=bool(suspects[0].recompiles))
        if best is not None and self._next_rung(case) is None:
            return self._settle(trial, max(best, self.settled))
        self._step_down(f"{case.gauge.name} grows on {self.label!r} too", suspects[0])
        return None

    def _collect(self, trial: _Trial, garbage: GarbageTrial, enough: float) -> float:
        """The gain a step that was only garbage."""
        trial.garbage, gauge = None, trial.case.gauge
        found = garbage.collect(self._gauges.allocated(gauge), enough * trial.steps)
        if found is None:
            return 0.0
        # What is rebuilt every few steps often lives through a young collection.
        trial.release = Release(2 if garbage.is_full else 1, gauge.resource == "device")
        return found[1] / trial.steps

    def _settle(self, trial: _Trial, index: int) -> Cure:
        self._trial, trial.case.was_tried = None, True
        self.wanted = self.settled = index
        suspects, share_left = _suspects(trial.case), trial.shares_left.get(index, 0.0)
        leaky, sound = (self.ladder.rungs[at].label for at in (trial.origin, index))
        rate, outlook = sum(each.rate for each in suspects), f"this growth ended on {sound!r}, where the job stays"
        if not policy.growth_stopped(share_left):
            rate *= 1 - share_left
            outlook = f"the job stays on {sound!r}; {share_left:.0%} of the growth goes on there, from another cause"
        return Cure(findings.in_compilation(rate, leaky, sound, suspects[0].recompiles), outlook, trial.release)

    def _rates(self, trial: _Trial) -> tuple[float, float]:
        """The gain a step before the trial and during it, by the quietest signal that showed the growth."""
        case, samples = trial.case, trial.allocated
        before = case.probe.allocated_rate if case.probe else 0.0
        if before < case.rise.rate / 4 or len(samples) < 3:
            return case.rise.rate, case.gauge.detector.rate(trial.steps - trial.steps // 8)
        third = len(samples) // 3
        gain = min(level for _, level in samples[-third:]) - min(level for _, level in samples[:third])
        return before, gain / (samples[-third][0] - samples[0][0])

    def _step_down(self, reason: str, suspect: Finding) -> None:
        trial = self._trial
        assert trial is not None
        case, index = trial.case, self._next_rung(trial.case)
        if index is not None:
            self.wanted = index
            why = f" It keeps recompiling: {suspect.recompiles[1]}." if suspect.recompiles else ""
            message = f"{reason}, so the job tries {self.ladder.rungs[index].label!r}, and measures again.{why}"
            self._journal.emit("fallback", message, case.diagnosis(suspect))
            return
        self._trial, case.was_tried = None, True
        case.is_cleared = is_cleared = not self.is_compiled
        for finding in case.findings:
            if is_cleared and finding.may_be_compile:
                findings.clear_of_compilation(finding)
            finding.may_be_compile = False
        if self.ladder.index != trial.origin:
            self.wanted = max(trial.origin, self.settled)
            outcome = "compilation is not the cause" if is_cleared else "no lower rung is to be had"
            message = f"{reason}: {outcome}, so the job goes back to {self.ladder.rungs[self.wanted].label!r}."
            self._journal.emit("restore", message, case.diagnosis(suspect))

    def _wants_trial(self, case: Case, ahead: int = 0) -> bool:
        return policy.wants_trial(
            grown=case.grown + ahead * case.rate,
            max_growth=case.gauge.max_growth,
            steps_left=case.forecast().steps_left,
            steps_to_go=self._run.schedule().steps_to_go,
        )

    def _next_rung(self, case: Case) -> int | None:
        if not self._may_change or case.was_tried:
            return None
        host = self._gauges.host
        is_storm = any(each.recompiles for each in case.findings)
        rungs, index = self.ladder.rungs, self.ladder.index
        fits = self._eager_fits() or (rungs[index] != USER and rungs[index].is_unfused)
        return policy.next_rung(rungs, index, host_room=host.limit - host.level, eager_fits=fits, is_storm=is_storm)

    def _eager_fits(self) -> bool:
        gauges = self._gauges
        if gauges.device is None or (sensor := gauges.device_sensor) is None or not sensor.reserved:
            return True
        return policy.eager_fits(
            allocated=sensor.allocated,
            peak=sensor.peak,
            other=sensor.other,
            limit=gauges.device.limit,
            has_flex_attention=uses_flex_attention(self._model),
        )
