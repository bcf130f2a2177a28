"""The measuring in a trial: how much of a growth goes on on each lower rung."""

import math
from collections.abc import Iterator, Mapping

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Action, ClearGarbage, CountGarbage, Measure
from guardtrain.policy.arrangement import Arrangement
from guardtrain.policy.findings import Cure, Finding
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import GarbageCounted, LadderReading, Observation
from guardtrain.policy.trend.still_growing import still_growing

SETTLING_STEPS = 2  # a new rung compiles, and that takes memory once
SETTLING_RECOMPILES = 4  # so do later ones, for validation or for each size that turns dynamic: the measuring restarts
TRIAL_BLOCKS = 4  # enough for a rate
TRIAL_STEPS = 9  # and the least in steps: three for each third
TRIAL_SAMPLES = 12  # of malloc's count, which is slow on a fragmented heap
TRIAL_WARM_UP_SHARE = 1 / 8  # of a trial is left out of the curve's rate, as the heap settles
TRIAL_GARBAGE_SHARE = 1 / 8  # of the old rate; less garbage is not worth collecting
SAME_RATE_RATIO = 1.25  # a rate unlike the old one may be noise, and is measured for twice as long
HURRIED_TRIAL_LENGTHS = 8  # unless the limit is this near
HELPFUL_RUNG_SHARE = 0.5  # of the growth may go on, for a slower rung to be worth keeping
HELPFUL_RUNG_SHARE_IN_STORM = 0.75  # more, since recompiling costs time too
RUNG_ERROR_SHARE = 0.15  # rungs this close are taken as equal, and the faster is kept

_THIRDS = 3  # a rate compares the first third of its samples with the last


def is_trial_due(growth: Growth, now: Observation, *, ahead: int = 0) -> bool:
    """Whether the growth passes `max_growth` within `ahead` steps, or reaches the limit before the run ends."""
    steps_to_go = now.schedule.steps_to_go
    is_doomed = steps_to_go is not None and growth.forecast().steps_left < steps_to_go
    return is_doomed or growth.grown + ahead * growth.rate >= growth.history.reading.max_growth


def best_rung(shares_left: Mapping[Arrangement, float], *, keeps_recompiling: bool) -> Arrangement | None:
    """When no rung ends a growth: the highest that slows it about as much as any, or None if none clearly does.

    Two things grow then, as when the shapes that force recompiles also fill a cache of kernels.
    """
    least = min(shares_left.values(), default=1.0)
    if least > (HELPFUL_RUNG_SHARE_IN_STORM if keeps_recompiling else HELPFUL_RUNG_SHARE):
        return None
    return min(at for at, share in shares_left.items() if share <= least + RUNG_ERROR_SHARE)


class Trial:
    """One growth's trial.

    Attributes:
        origin: The arrangement in which it grew.
        shares_left: For each one measured so far, how much of the rate that was laid to compilation went on there.
        figures: For those and the origin, the gain a step and the time of a step.
        release: What the rung being measured needs, if garbage builds up on it.
    """

    _steps: int
    _due: int

    def __init__(self, growth: Growth, now: Observation) -> None:
        self.growth, self.origin = growth, now.ladder.arrangement
        self.suspect = growth.suspects[0]
        self.shares_left: dict[Arrangement, float] = {}
        self.figures = {self.origin: (growth.rise.rate, now.ladder.step_time)}
        self.release: str | None = None
        self._length = max(TRIAL_STEPS, growth.blocks(TRIAL_BLOCKS))
        self._spacing = math.ceil(self._length / TRIAL_SAMPLES)
        self._graphs = self._graphs_when_settled = now.ladder.graphs
        self._recompiles_allowed = 0
        self._begin(self.origin)

    @property
    def keeps_recompiling(self) -> bool:
        return self.suspect.recompiles is not None

    @property
    def has_ended_storm(self) -> bool:
        """Whether the recompiles are over here, and took enough with them. The rest is then a growth of its own."""
        is_over = self.keeps_recompiling and self._graphs == self._graphs_when_settled
        return is_over and self.shares_left[self._at] <= HELPFUL_RUNG_SHARE_IN_STORM

    @property
    def is_hurried(self) -> bool:
        return self.growth.forecast().steps_left < HURRIED_TRIAL_LENGTHS * self._length

    def advance(self, ladder: LadderReading) -> Iterator[Action]:
        """Count a step. If it yields a `Measure`, that has to be answered before `weigh`."""
        if ladder.arrangement != self._at:
            self._begin(ladder.arrangement)
            is_storm_on = self.keeps_recompiling and not any(each.is_dynamic for each in self._at.placements)
            self._recompiles_allowed = 0 if is_storm_on else SETTLING_RECOMPILES
        elif ladder.graphs != self._graphs and self._recompiles_allowed and not self.is_hurried:
            self._recompiles_allowed -= 1
            self.measure_anew()
        self._steps, self._graphs = self._steps + 1, ladder.graphs
        if self._steps == 0:
            self._graphs_when_settled = ladder.graphs
        # A storm's diagnosis looks for no garbage, and what dynamo no longer pins may be just that.
        if self._steps == 0 and self.keeps_recompiling:
            self._awaits_garbage = True
            yield ClearGarbage()
        is_collection_due = self._awaits_garbage and self._steps == self._due
        if is_collection_due or (self._steps >= 0 and self._steps % self._spacing == 0):
            yield Measure(self.growth.resource)

    def measure_anew(self) -> None:
        self._begin(self._at)

    def add_measure(self, allocated: float) -> None:
        self._allocated.append((self._steps, allocated))

    def has_run_long_enough(self, now: Observation) -> bool:
        return self._steps >= (self._length / 2 if now.is_last else self._due)

    def garbage_question(self) -> CountGarbage | None:
        if not self._awaits_garbage:
            return None
        self._awaits_garbage = False
        return CountGarbage(self.growth.resource, TRIAL_GARBAGE_SHARE * self._rates()[0] * self._steps)

    def weigh(self, garbage: GarbageCounted, now: Observation) -> bool | None:
        """Whether the growth goes on on this rung, or None if that is not sure yet."""
        before, after = self._rates(garbage.freed)
        self.release = garbage.release or self.release
        self.shares_left[self._at] = share_left = 1 - (1 - after / before) / self._suspect_share
        self.figures[self.origin] = (before, self.figures[self.origin][1])
        self.figures[self._at] = (after, now.ladder.step_time)
        if not still_growing(share_left, 1):
            return False
        is_same = 1 / SAME_RATE_RATIO < after / before < SAME_RATE_RATIO
        if is_same or self.is_hurried or self._steps >= 2 * self._length:
            return True
        if self.keeps_recompiling:  # garbage builds up again, and is too dear to collect on every step
            self._due, self._awaits_garbage = 2 * self._length, True
        return None

    def conclusion(self, at: Arrangement, cure: Cure) -> tuple[Finding, float | None]:
        """The finding against compilation, and the share that goes on there, if that is still growth."""
        share_left = self.shares_left.get(at, 0.0)
        goes_on = still_growing(share_left, 1)
        rate = self._rate_before(self.growth.explained_rate) * self._suspect_share * (1 - share_left if goes_on else 1)
        recompiles = self.suspect.recompiles
        value = recompiles.value if recompiles else None
        finding = Finding("compile", rate, kind=value, recompiles=recompiles, parts=self.suspect.parts, cure=cure)
        return finding, share_left if goes_on else None

    @property
    def _suspect_share(self) -> float:
        return sum(each.rate for each in self.growth.suspects) / self.growth.explained_rate

    def _begin(self, at: Arrangement) -> None:
        self._at, self._steps, self._awaits_garbage = at, -SETTLING_STEPS, False
        self._allocated: list[tuple[int, float]] = []
        self._due = self._length
        self.release = None

    def _rate_before(self, as_diagnosed: float) -> float:
        """A storm's diagnosis counts garbage too, and may catch a recompile more or less. The curve does neither."""
        return self.growth.rise.rate if self.keeps_recompiling else as_diagnosed

    def _rates(self, freed: float = 0.0) -> tuple[float, float]:
        """The gain a step before the trial and during it, by the quietest signal that showed the growth.

        Args:
            freed: What a collection has freed since the last sample.
        """
        growth, samples = self.growth, self._allocated
        third = len(samples) // _THIRDS
        if not third or growth.allocated_rate < thresholds.ALLOCATED_SHARE * growth.rise.rate:
            settled_steps = self._steps - int(TRIAL_WARM_UP_SHARE * self._steps)
            return growth.rise.rate, growth.history.detector.rate(settled_steps) - freed / self._steps
        # Python may have collected part of the garbage by itself, so only the last level is sure to be free of it.
        late = min(samples[-1][1] - freed, *(level for _, level in samples[-third:]))
        gain = late - min(level for _, level in samples[:third])
        return self._rate_before(growth.allocated_rate), gain / (samples[-third][0] - samples[0][0])
