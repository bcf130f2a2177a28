"""One growth of one resource, from its discovery to its end."""

import math
from collections.abc import Iterable
from dataclasses import replace

from guardtrain.policy import thresholds
from guardtrain.policy.findings import Finding, HolderPath
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.states import TRANSITIONS, State, Trigger
from guardtrain.policy.observations import Diagnosed
from guardtrain.policy.reports import Account
from guardtrain.policy.trend.detector import Rise
from guardtrain.policy.trend.forecast import Forecast

REVIEWS_A_BLOCK = 2  # more often would see the same windows again
OUTRUN_RATIO = 1.6  # a rise this much steeper than the known one has a second cause
RECOUNT_SPACING = 1 / 4  # of the steps since the diagnosis, as a census is dear

Key = tuple[str, HolderPath | None, str]


class Growth:
    """Only its own methods change it. Times are counts of samples on its resource's curve, except for `first_step`.

    Attributes:
        rate: The latest measure of the gain a step.
        allocated_rate: The same by malloc's count, when it was diagnosed.
        flat_since: When the curve was seen to be flat, and what was allocated then.
        survivors: The holders that went on growing past an epoch's end, once they have been recounted.
        retry_after: The step of that recount, if it did not reach them all.
        was_tried: Whether it has had its one trial of lower rungs.
        is_early: Whether it is not large enough to count yet. Nothing is said of it, and nothing done but a diagnosis.
    """

    def __init__(self, history: ResourceHistory, rise: Rise, first_step: int, findings: Iterable[Finding] = ()) -> None:
        self.history, self.rise, self.first_step, self.findings = history, rise, first_step, tuple(findings)
        self.state = State.RISING
        self.rate, self.allocated_rate = rise.rate, 0.0
        self.opened_at, self.diagnosed_at, self.grown_when_diagnosed = history.count, 0, 0.0
        self.review_at = self.recount_at = 0
        self.flat_since: tuple[int, float] | None = None
        self.survivors: frozenset[HolderPath] | None = None
        self.retry_after: int | None = None
        self.was_tried = self._went_on_in_eager = self.is_early = self._has_full_rise = False
        self._limit_then = history.reading.limit

    # What it is

    @property
    def resource(self) -> str:
        return self.history.name

    @property
    def age(self) -> int:
        return self.history.count - self.opened_at

    @property
    def since_diagnosis(self) -> int:
        return self.history.count - self.diagnosed_at

    @property
    def grown(self) -> float:
        return max(0.0, self.history.reading.level - self.rise.base)

    @property
    def explained_rate(self) -> float:
        return sum(finding.rate for finding in self.findings)

    @property
    def proven_rate(self) -> float:
        """The rate to expect from now on. The first rise may be steeper, as the heap spreads around what grows."""
        return min(self.rise.rate, self.explained_rate or math.inf)

    @property
    def remaining_bound(self) -> float:
        """What it can still gain if every holder is bounded. A heap needs more than the bytes that it holds."""
        if not self.explained_rate:
            return math.inf
        overhead = max(1.0, self.rise.rate / self.explained_rate)
        bound = sum(finding.remaining_bound for finding in self.findings) * overhead
        return bound - (self.grown - self.grown_when_diagnosed)

    @property
    def trusted_bound(self) -> float:
        """`remaining_bound`, unless the growth has passed it."""
        return self.remaining_bound if self.remaining_bound > 0 else math.inf

    @property
    def suspects(self) -> list[Finding]:
        """What compilation may be the cause of; a storm of recompiles first, since it says most."""
        return sorted((each for each in self.findings if each.may_be_compile), key=lambda each: not each.recompiles)

    @property
    def counts_now(self) -> bool:
        """Whether an early growth has come to its threshold, and not by a jump."""
        steadily = max(self.rate, self.allocated_rate) * (self.history.count - self.rise.start)
        return self._has_full_rise or min(self.grown, steadily) >= self.history.threshold

    def blocks(self, count: int) -> int:
        """That many blocks, in steps."""
        return count * self.rise.block

    def rate_over(self, blocks: int) -> float:
        return self.history.detector.rate(self.blocks(blocks))

    def is_outrun_by(self, rise: Rise) -> bool:
        """Whether something new grows. A diagnosis or a change of rung takes memory once, and that is not it."""
        rate = min(rise.rate, self.history.detector.rate(thresholds.SHORTEST_RATE_BLOCKS * rise.block))
        return rate > OUTRUN_RATIO * self.rise.rate and rise.start > max(self.rise.start, self.diagnosed_at)

    def key(self, finding: Finding) -> Key:
        """What makes two findings the same, across resources and diagnoses."""
        return finding.cause, finding.path, self.history.reading.device

    def forecast(self) -> Forecast:
        reading = self.history.reading
        # Ranks that share the limit and leak alike bring it down to meet this one.
        falls = (self._limit_then - reading.limit) / max(1, self.age)
        rate = self.rate + min(max(0.0, falls), self.rate * (reading.sharers - 1))
        return self.history.forecast(rate, since=self.rise.start, remaining_bound=self.trusted_bound)

    def account(self, finding: Finding, *, is_over: bool = False) -> Account:
        steps_left = math.inf if is_over else self.forecast().steps_left
        is_bounded = math.isfinite(self.remaining_bound)
        return Account(
            self.resource, self.history.reading, finding, self.grown, self.first_step, steps_left, is_bounded
        )

    # What happens to it

    def move(self, trigger: Trigger) -> None:
        if trigger not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{self.state} has no transition for {trigger}")
        self.state = TRANSITIONS[self.state][trigger]

    def begin_early(self) -> None:
        self.is_early = True

    def note_full_rise(self) -> None:
        self._has_full_rise = True

    def begin_to_count(self) -> None:
        """From now on it is measured over the spans that a rise of full size would have given it."""
        block = math.ceil(self.history.threshold / self.rise.rate / (thresholds.RATE_BLOCKS - 1))
        self.is_early, self.rise = False, replace(self.rise, block=max(self.rise.block, block))

    def begin_review(self) -> None:
        count = self.history.count
        self.review_at = count + max(1, self.rise.block // REVIEWS_A_BLOCK)
        if count - self.rise.start >= self.blocks(thresholds.RATE_BLOCKS):
            self.rate = max(0.0, self.rate_over(thresholds.RATE_BLOCKS))

    def end_diagnosis(self, trigger: Trigger, diagnosed: Diagnosed) -> None:
        self.move(trigger)
        self.diagnosed_at, self.grown_when_diagnosed = self.history.count, self.grown
        self.allocated_rate, self.review_at, self.survivors = diagnosed.allocated_rate, 0, None
        if diagnosed.findings:
            self.findings = tuple(sorted(diagnosed.findings, key=lambda finding: -finding.rate))
        if self.was_tried:
            self._clear_suspects()

    def end_trial(self, trigger: Trigger, *, went_on_in_eager: bool = False) -> None:
        self.move(trigger)
        self.was_tried, self._went_on_in_eager = True, went_on_in_eager
        self._clear_suspects()

    def drop(self, findings: Iterable[Finding]) -> None:
        dropped = list(findings)
        self.findings = tuple(each for each in self.findings if each not in dropped)

    def note_flat(self, allocated: float | None) -> None:
        """Begin a flat spell, or end it with None."""
        self.flat_since = None if allocated is None else (self.history.count, allocated)

    def note_recount(self) -> None:
        self.recount_at = self.history.count + int(RECOUNT_SPACING * self.since_diagnosis)

    def note_survivors(self, paths: Iterable[HolderPath], retry_after: int | None) -> None:
        self.survivors, self.retry_after = frozenset(paths), retry_after

    def restart_from(self, level: float) -> None:
        self.rise = replace(self.rise, base=level)

    def remainder(self, step: int) -> "Growth | None":
        """What still grows once the cured findings are dropped and the curve is new: a growth of its own."""
        if not (rate := self.explained_rate):
            return None
        rise = Rise(0, self.history.reading.level, rate, math.ceil(self.rise.block * self.rise.rate / rate))
        rest = Growth(self.history, rise, step, self.findings)
        rest.state, rest.was_tried = State.DIAGNOSED, self.was_tried
        rest.allocated_rate, rest.grown_when_diagnosed = self.allocated_rate, self.history.threshold
        return rest

    def _clear_suspects(self) -> None:
        def cleared(finding: Finding) -> Finding:
            if self._went_on_in_eager and finding.cause_once_cleared:
                finding = replace(finding, cause=finding.cause_once_cleared, cause_once_cleared=None)
            elif self._went_on_in_eager and finding.may_be_compile and finding.cause == "unknown":
                return Finding("unknown", finding.rate, {"ruled_out": "compilation"})
            return replace(finding, may_be_compile=False)

        self.findings = tuple(map(cleared, self.findings))
