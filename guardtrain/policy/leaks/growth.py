"""One growth of one resource, from its discovery to its end."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.findings import Finding, HolderPath
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.states import TRANSITIONS, State, Trigger
from guardtrain.policy.observations import Diagnosed
from guardtrain.policy.reports import Account
from guardtrain.policy.trend.detector import Rise
from guardtrain.policy.trend.forecast import Forecast

_REVIEWS_A_BLOCK = 2  # more reviews would see the same windows again
_OUTRUN_RATIO = 1.6  # a rise this much steeper than the known one has a second cause
_PASSED_BOUND_RATIO = 2  # a holder's rate and its bound are both estimates
_OWN_SHARE = 3 / 4  # a finding whose rate explains less of the gain so far is not its only cause
_RECOUNT_SPACING = 1 / 4  # of the steps since the diagnosis pass between two recounts, as a census is dear

Key = tuple[str, HolderPath | None, str]


class FlatSpell(NamedTuple):
    """The sample at which a curve was seen to be flat, and what was allocated then."""

    start: int
    allocated: float


class Growth:
    """A rise of one resource, with what is known of it. Only its own methods change it.

    Times are counts of samples on the resource's curve, except for `first_step` and `retry_after`.

    Attributes:
        rate: The latest measure of the gain a step.
        allocated_rate: The gain a step by malloc's count, when it was diagnosed.
        flat_spell: The flat spell that the curve is in, if any.
        survivors: The holders that kept growing past an epoch's end, once they have been recounted.
        retry_after: The step of that recount, if it did not reach them all.
        was_tried: Whether it has had its one trial of lower rungs.
        is_early: Whether it is not large enough to count yet. Nothing is said of it, and nothing done but a diagnosis.
    """

    def __init__(
        self,
        history: ResourceHistory,
        rise: Rise,
        first_step: int,
        findings: Iterable[Finding] = (),
        *,
        is_early: bool = False,
    ) -> None:
        self.history = history
        self.rise = rise
        self.first_step = first_step
        self.findings = tuple(findings)
        self.is_early = is_early
        self.state = State.RISING
        self.rate = rise.rate
        self.allocated_rate = 0.0
        self.opened_at = history.count
        self.diagnosed_at = 0
        self.grown_when_diagnosed = 0.0
        self.review_at = 0
        self.recount_at = 0
        self.flat_spell: FlatSpell | None = None
        self.survivors: frozenset[HolderPath] | None = None
        self.retry_after: int | None = None
        self.was_tried = False
        self._grew_in_eager = False
        self._has_full_rise = False
        self._unbounded: set[HolderPath] = set()
        self._reading_when_opened = history.reading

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
        """The most that it can still gain. That is infinite unless every holder is bounded."""
        if not self.explained_rate:
            return math.inf
        overhead = max(1.0, self.rise.rate / self.explained_rate)  # a heap needs more than the bytes that it holds
        bound = sum(finding.remaining_bound for finding in self.findings) * overhead
        return bound - (self.grown - self.grown_when_diagnosed)

    @property
    def trusted_bound(self) -> float:
        """The remaining bound, or infinity once the growth has passed that bound."""
        return self.remaining_bound if self.remaining_bound > 0 else math.inf

    @property
    def suspects(self) -> list[Finding]:
        """The findings that compilation may be the cause of. A storm of recompiles is first, since it says most."""
        suspects = (finding for finding in self.findings if finding.may_be_compile)
        return sorted(suspects, key=lambda finding: finding.recompiles is None)

    @property
    def has_reached_threshold(self) -> bool:
        """True if an early growth has come to its threshold, and not by a jump."""
        steadily = max(self.rate, self.allocated_rate) * (self.history.count - self.rise.start)
        return self._has_full_rise or min(self.grown, steadily) >= self.history.threshold

    def blocks(self, count: int) -> int:
        """Return the number of steps in that many blocks."""
        return count * self.rise.block

    def rate_over(self, blocks: int) -> float:
        """Return the gain a step over the latest blocks."""
        return self.history.detector.rate(self.blocks(blocks))

    def is_outrun_by(self, rise: Rise) -> bool:
        """Tell whether a rise has a new cause. What a diagnosis or a change of rung takes once does not count."""
        rate = min(rise.rate, self.history.detector.rate(thresholds.SHORTEST_RATE_BLOCKS * rise.block))
        return rate > _OUTRUN_RATIO * self.rise.rate and rise.start > max(self.rise.start, self.diagnosed_at)

    def key(self, finding: Finding) -> Key:
        """Return what makes two findings the same, across resources and diagnoses."""
        return finding.cause, finding.path, self.history.reading.device

    def forecast(self) -> Forecast:
        """Return where the resource is heading at this growth's rate."""
        rate = self.rate + self._rate_of_sharers()
        return self.history.forecast(rate, since=self.rise.start, remaining_bound=self.trusted_bound)

    @property
    def growing_ranks(self) -> float:
        """How many of the ranks that share the limit grow as this one does. Those that cannot be seen all count."""
        reading = self.history.reading
        if reading.sharers_level is None or self.rate <= 0:
            return reading.sharers
        return 1 + self._rate_of_sharers() / self.rate

    def _rate_of_sharers(self) -> float:
        """Return how fast the ranks that share the limit bring it down to meet this one."""
        now = self.history.reading
        then = self._reading_when_opened
        taken = then.limit - now.limit
        is_in_children = any(finding.is_in_children for finding in self.findings)
        if now.sharers_level is not None and then.sharers_level is not None and not is_in_children:
            taken = now.sharers_level - then.sharers_level  # the limit also moves with all else on the machine
        return min(max(0.0, taken / max(1, self.age)), self.rate * (now.sharers - 1))

    def steps_left(self) -> float:
        """Return the steps until the job can go no further. Once a spill has worked, the disk counts as room."""
        forecast = self.forecast()
        forecast = replace(forecast, limit=max(forecast.limit, self.history.ceiling))
        return self._over_epochs(forecast).steps_left

    def _over_epochs(self, by_slope: Forecast) -> Forecast:
        """Forecast by the gain from epoch to epoch, if the slope is measured within one and is no guide past its end.

        That is so where each epoch's end empties a holder, or where the next epoch first refills the heap.
        """
        history = self.history
        lasting = sum(finding.rate for finding in self.findings if not (finding.is_gathered or finding.release))
        if len(history.epoch_tops) < 2 or not lasting:
            return by_slope
        first_end, first_top = history.epoch_tops[0]
        last_end, last_top = history.epoch_tops[-1]
        epoch = last_end - history.epoch_tops[-2][0]
        if epoch <= self.blocks(thresholds.RATE_BLOCKS) or by_slope.steps_left < epoch:
            return by_slope
        rate = max(lasting, (last_top - first_top) / (last_end - first_end))
        top = last_top + rate * (history.steps_run - last_end)
        if by_slope.level > top + rate * epoch:  # it has sped up
            return by_slope
        return replace(by_slope, level=max(by_slope.level, top), rate=rate + self._rate_of_sharers())

    def account(self, finding: Finding, *, is_over: bool = False) -> Account:
        """Return the account of a finding. One that `is_over` has no forecast."""
        own_gain = finding.rate * (self.history.count - self.rise.start)
        return Account(
            self.resource,
            self.history.reading,
            finding,
            grown=self.grown,
            first_step=self.first_step,
            steps_left=math.inf if is_over else self.steps_left(),
            is_bounded=math.isfinite(self.remaining_bound),
            is_one_of_several=len(self.findings) > 1 or own_gain < _OWN_SHARE * self.grown,
        )

    def main_account(self) -> Account | None:
        """Return the account of the largest finding, if there is one."""
        return self.account(self.findings[0]) if self.findings else None

    # What happens to it

    def move(self, trigger: Trigger) -> None:
        """Change state as `TRANSITIONS` says. Raise `RuntimeError` if the table has no such row."""
        if trigger not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{self.state} has no transition for {trigger}")
        self.state = TRANSITIONS[self.state][trigger]

    def note_full_rise(self) -> None:
        """Note that the curve of an early growth has shown a rise of full size."""
        self._has_full_rise = True

    def begin_to_count(self) -> None:
        """Make an early growth a full one, measured over the spans that a rise of full size would have given it."""
        block = math.ceil(self.history.threshold / self.rise.rate / (thresholds.RATE_BLOCKS - 1))
        self.is_early = False
        self.rise = replace(self.rise, block=max(self.rise.block, block))

    def begin_review(self) -> None:
        """Measure the rate anew, and set the time of the next review."""
        count = self.history.count
        self.review_at = count + max(1, self.rise.block // _REVIEWS_A_BLOCK)
        if count - self.rise.start >= self.blocks(thresholds.RATE_BLOCKS):
            self.rate = max(0.0, self.rate_over(thresholds.RATE_BLOCKS))

    def end_diagnosis(self, trigger: Trigger, diagnosed: Diagnosed) -> None:
        """Take in a diagnosis. One that found nothing leaves the earlier findings standing."""
        self.move(trigger)
        findings = list(map(self._without_passed_bound, diagnosed.findings))
        self.diagnosed_at = self.history.count
        self.grown_when_diagnosed = self.grown
        self.allocated_rate = diagnosed.allocated_rate
        self.review_at = 0
        self.survivors = None
        if findings:
            self.findings = tuple(sorted(findings, key=lambda finding: -finding.rate))
        if self.was_tried:
            self._clear_suspects()

    def end_trial(self, trigger: Trigger, *, grew_in_eager: bool = False) -> None:
        """End the growth's one trial. From now on, no finding is a suspect."""
        self.move(trigger)
        self.was_tried = True
        self._grew_in_eager = grew_in_eager
        self._clear_suspects()

    def drop(self, findings: Iterable[Finding]) -> None:
        dropped = list(findings)
        self.findings = tuple(finding for finding in self.findings if finding not in dropped)

    def set_gathered(self, finding: Finding, *, is_gathered: bool) -> None:
        revised = replace(finding, is_gathered=is_gathered)
        self.findings = tuple(revised if known is finding else known for known in self.findings)

    def begin_flat_spell(self, allocated: float) -> None:
        self.flat_spell = FlatSpell(self.history.count, allocated)

    def end_flat_spell(self) -> None:
        self.flat_spell = None

    def note_recount(self) -> None:
        """Put off the next recount for a flat curve."""
        self.recount_at = self.history.count + int(_RECOUNT_SPACING * self.since_diagnosis)

    def note_survivors(self, paths: Iterable[HolderPath], retry_after: int | None) -> None:
        self.survivors = frozenset(paths)
        self.retry_after = retry_after

    def restart_from(self, level: float) -> None:
        """Count what has grown from this level on."""
        self.rise = replace(self.rise, base=level)

    def remainder(self, step: int) -> "Growth | None":
        """Return a new growth, on the new curve, for the findings that are left after a cure."""
        rate = self.explained_rate
        if not rate:
            return None
        block = math.ceil(self.rise.block * self.rise.rate / rate)
        rise = Rise(start=0, base=self.history.reading.level, rate=rate, block=block)
        rest = Growth(self.history, rise, step, self.findings)
        rest.state = State.DIAGNOSED
        rest.was_tried = self.was_tried
        rest.allocated_rate = self.allocated_rate
        rest.grown_when_diagnosed = self.history.threshold
        return rest

    def _without_passed_bound(self, finding: Finding) -> Finding:
        """Take the bound off a holder that has gone on growing well past an earlier one, which was thus misread."""
        gained = finding.rate * self.since_diagnosis
        bounds = [earlier.remaining_bound for earlier in self.findings if earlier.path == finding.path]
        if finding.path is not None and any(gained > _PASSED_BOUND_RATIO * bound for bound in bounds):
            self._unbounded.add(finding.path)
        if finding.path not in self._unbounded:
            return finding
        return replace(finding, remaining_bound=math.inf, is_sample_cache=False)

    def _clear_suspects(self) -> None:
        def cleared(finding: Finding) -> Finding:
            if self._grew_in_eager and finding.may_be_compile:
                return finding.cleared(ruled_out="compilation")
            return replace(finding, may_be_compile=False)

        self.findings = tuple(map(cleared, self.findings))
