"""The measuring in a trial: how much of a growth is left on each lower rung.

A *storm* is a growth that comes of endless recompiling.
"""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Actions, ClearGarbage, CountGarbage, Measure
from guardtrain.policy.arrangement import Arrangement
from guardtrain.policy.findings import Cure, Finding
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import GarbageCounted, LadderReading, Observation, StepTime
from guardtrain.policy.trend.still_growing import still_growing

_SETTLING_STEPS = 2  # a new rung compiles, and that takes memory once
_SETTLING_RECOMPILES = 4  # a rung compiles again for validation, or for a size that turns dynamic: measuring restarts
_LENGTH_BLOCKS = 4  # a rung is measured for this long, which is enough for a rate
_LEAST_LENGTH_STEPS = 9  # a rate compares thirds, and each third needs three steps
_SAMPLES = 12  # of malloc's count on each rung, since that count is slow on a fragmented heap
_LEAST_SAMPLES = 6  # two for each third, so that one allocation is not taken for a rate
_WARM_UP_SHARE = 1 / 8  # of a rung's steps is left out of the curve's rate, as the heap settles
_GARBAGE_SHARE = 1 / 8  # of the old rate; less garbage is not worth collecting
_SAME_RATE_RATIO = 1.25  # a rate unlike the old one may be noise, and is measured for twice as long
_WORSE_RATIO = 2  # an arrangement that gains this much more than the old one is left without measuring it in full
_HURRIED_LENGTHS = 8  # with the limit only so many measurements away, none is repeated or made longer
_HELPFUL_SHARE = 0.5  # of the growth may be left, for a slower rung to be worth keeping
_HELPFUL_SHARE_IN_STORM = 0.75  # of a storm may be left on a slower rung, since recompiling costs time too
_ERROR_SHARE = 0.15  # of the growth: rungs this close are taken as equal, and the faster is kept


class Outcome(Enum):
    """What has become of a growth in the arrangement that is being measured."""

    ENDED = "ended"
    CONTINUES = "continues"
    UNSURE = "unsure"


class _Figures(NamedTuple):
    """The gain a step in one arrangement, and the time of a step there."""

    rate: float
    step_time: StepTime | None


class _Sample(NamedTuple):
    """What was allocated after so many measured steps."""

    steps: int
    allocated: float


def best_rung(shares_left: Mapping[Arrangement, float], *, keeps_recompiling: bool) -> Arrangement | None:
    """Return the highest arrangement that slows a growth about as much as any, or None if none clearly does.

    This is for when no rung ends the growth. Two things grow then, as when the shapes that force recompiles also fill
    a cache of kernels.
    """
    least = min(shares_left.values(), default=1.0)
    helpful = _HELPFUL_SHARE_IN_STORM if keeps_recompiling else _HELPFUL_SHARE
    if least > helpful:
        return None
    return min(arrangement for arrangement, share in shares_left.items() if share <= least + _ERROR_SHARE)


class Trial:
    """The measurements of one growth's trial.

    Attributes:
        origin: The arrangement in which it grew.
        shares_left: For each arrangement that was measured, the share of the suspects' rate that is left there.
        figures: The figures of the origin, and of each arrangement that was measured.
        release: What the arrangement being measured needs, if garbage builds up in it.
    """

    def __init__(self, growth: Growth, now: Observation) -> None:
        self.growth = growth
        self.origin = now.ladder.arrangement
        self.suspect = growth.suspects[0]
        self.shares_left: dict[Arrangement, float] = {}
        self.figures = {self.origin: _Figures(growth.rise.rate, now.ladder.step_time)}
        self._length = max(_LEAST_LENGTH_STEPS, growth.blocks(_LENGTH_BLOCKS))
        self._spacing = math.ceil(self._length / _SAMPLES)
        self._graphs = now.ladder.graphs
        self._graphs_when_settled = now.ladder.graphs
        self._graphs_before_trial = now.ladder.graphs
        self._graphs_on_arrival = now.ladder.graphs
        self._recompiles_allowed = 0
        self._at = self.origin
        self.measure_anew()

    def measure_anew(self) -> None:
        """Start the measuring of the present arrangement from its beginning."""
        self.release: str | None = None
        self._steps: int = -_SETTLING_STEPS
        self._steps_due: int = self._length
        self._awaits_garbage = False
        self._samples: list[_Sample] = []

    @property
    def keeps_recompiling(self) -> bool:
        """True if the growth is a storm."""
        return self.suspect.recompiles is not None

    @property
    def has_ended_storm(self) -> bool:
        """True if the recompiles are over here, and were seen to take memory. The rest is then a growth of its own."""
        is_over = self.keeps_recompiling and self._graphs == self._graphs_when_settled
        was_measured = self.suspect.cause == "compile"
        return is_over and (was_measured or self.shares_left[self._at] <= _HELPFUL_SHARE_IN_STORM)

    @property
    def is_worse(self) -> bool:
        """True if the present arrangement has begun a storm, or gains memory far faster than the old one did."""
        if self.keeps_recompiling:
            return False
        # A rung has to build the graphs that the job needs, and the run so far has shown how many those are.
        if self._graphs - self._graphs_on_arrival > self._graphs_before_trial + _SETTLING_RECOMPILES:
            return True
        if self._steps < _LEAST_LENGTH_STEPS or len(self._samples) < _LEAST_SAMPLES:
            return False
        before, after = self._rates()
        return after > _WORSE_RATIO * before

    @property
    def is_hurried(self) -> bool:
        """True if the limit is too near for careful measuring."""
        return self.growth.forecast().steps_left < _HURRIED_LENGTHS * self._length

    def advance(self, ladder: LadderReading) -> Actions:
        """Count a step. If this yields a `Measure`, that has to be answered before `weigh`."""
        self._restart_after_compiling(ladder)
        self._steps += 1
        self._graphs = ladder.graphs
        if self._steps == 0:
            self._graphs_when_settled = ladder.graphs
            # A storm's diagnosis looks for no garbage, and what dynamo no longer pins may be just that.
            if self.keeps_recompiling:
                self._awaits_garbage = True
                yield ClearGarbage()
        is_collection_due = self._awaits_garbage and self._steps == self._steps_due
        is_sample_due = self._steps >= 0 and self._steps % self._spacing == 0
        if is_collection_due or is_sample_due:
            yield Measure(self.growth.resource)

    def add_measure(self, allocated: float) -> None:
        self._samples.append(_Sample(self._steps, allocated))

    def has_run_long_enough(self, now: Observation) -> bool:
        """Tell whether the arrangement can be weighed. At the run's end, half the usual steps have to do."""
        needed = self._length / 2 if now.is_last else self._steps_due
        return self._steps >= needed

    def garbage_question(self) -> CountGarbage | None:
        """Return the count of garbage that has to be answered before `weigh`, once."""
        if not self._awaits_garbage:
            return None
        self._awaits_garbage = False
        rate_before, _ = self._rates()
        return CountGarbage(self.growth.resource, enough=_GARBAGE_SHARE * rate_before * self._steps)

    def weigh(self, garbage: GarbageCounted, now: Observation) -> Outcome:
        """Record the figures of the present arrangement, and return what has become of the growth there."""
        before, after = self._rates(garbage.freed)
        share_left = 1 - (1 - after / before) / self._suspect_share
        self.release = garbage.release or self.release
        self.shares_left[self._at] = share_left
        self.figures[self.origin] = self.figures[self.origin]._replace(rate=before)
        self.figures[self._at] = _Figures(after, now.ladder.step_time)
        if not still_growing(share_left, 1):
            return Outcome.ENDED
        is_same = 1 / _SAME_RATE_RATIO < after / before < _SAME_RATE_RATIO
        if is_same or self.is_hurried or self._steps >= 2 * self._length:
            return Outcome.CONTINUES
        if self.keeps_recompiling:  # garbage builds up again, and is too dear to collect on every step
            self._steps_due = 2 * self._length
            self._awaits_garbage = True
        return Outcome.UNSURE

    def reject(self) -> None:
        """Note that the present arrangement is worse than the old one, so that the trial never settles there."""
        self.shares_left[self._at] = math.inf

    def conclusion(self, at: Arrangement, cure: Cure) -> tuple[Finding, float | None]:
        """Return the finding against compilation, and the share that is left in `at`, if that is still growth."""
        share_left = self.shares_left.get(at, 0.0)
        continues = still_growing(share_left, 1)
        rate = self._rate_before(self.growth.explained_rate) * self._suspect_share
        if continues and share_left <= _HELPFUL_SHARE_IN_STORM:  # any more is a new growth, beside a measured storm
            rate *= 1 - share_left
        recompiles = self.suspect.recompiles
        value = recompiles.value if recompiles else None
        finding = Finding("compile", rate, kind=value, recompiles=recompiles, parts=self.suspect.parts, cure=cure)
        return finding, min(1.0, share_left) if continues else None

    @property
    def _suspect_share(self) -> float:
        return sum(suspect.rate for suspect in self.growth.suspects) / self.growth.explained_rate

    def _restart_after_compiling(self, ladder: LadderReading) -> None:
        """Measure anew in a new arrangement, and after each of its first few recompiles that are not the storm's."""
        if ladder.arrangement != self._at:
            self._at = ladder.arrangement
            self._graphs_on_arrival = self._graphs
            self.measure_anew()
            is_dynamic = any(placement.is_dynamic for placement in self._at.placements)
            is_storm_on = self.keeps_recompiling and not is_dynamic
            self._recompiles_allowed = 0 if is_storm_on else _SETTLING_RECOMPILES
        elif ladder.graphs != self._graphs and self._recompiles_allowed and not self.is_hurried:
            self._recompiles_allowed -= 1
            self.measure_anew()

    def _rate_before(self, as_diagnosed: float) -> float:
        """Return the gain a step before the trial.

        A storm's diagnosis counts garbage too, and may catch a recompile more or less. The curve does neither.
        """
        return self.growth.rise.rate if self.keeps_recompiling else as_diagnosed

    def _rates(self, freed: float = 0.0) -> tuple[float, float]:
        """Return the gain a step before the trial and during it, by the quietest signal that showed the growth.

        Args:
            freed: What a collection has freed since the last sample.
        """
        growth = self.growth
        third = len(self._samples) // 3
        if not third or growth.allocated_rate < thresholds.ALLOCATED_SHARE * growth.rise.rate:
            settled_steps = self._steps - int(_WARM_UP_SHARE * self._steps)
            return growth.rise.rate, growth.history.detector.rate(settled_steps) - freed / self._steps
        first_third = self._samples[:third]
        last_third = self._samples[-third:]
        early_floor = min(sample.allocated for sample in first_third)
        late_floor = min(sample.allocated for sample in last_third)
        # Python may have collected some of the garbage by itself, so only the last level is sure to be free of it.
        late_floor = min(late_floor, last_third[-1].allocated - freed)
        steps = last_third[0].steps - first_third[0].steps
        return self._rate_before(growth.allocated_rate), (late_floor - early_floor) / steps
