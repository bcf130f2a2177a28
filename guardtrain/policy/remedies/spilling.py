"""When to move what the program keeps to disk: only near the limit, and only if the job would not fit otherwise.

What a spill gives back stays part of the host's `Reading.level`, and is added to its limit. So the curve runs on
unbroken, and a leak that is spilled is still seen, diagnosed and judged as one.

Small tensors are spilled *early*, while most of the room is left. They lie between their own objects, so their first
spill leaves holes in the heap and gives back next to nothing. The objects of later tensors go into those holes, and
their bytes then lie side by side and are given back. At the limit there would be no room left for that.
"""

import math
from collections.abc import Iterator
from operator import eq
from typing import NamedTuple

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.actions import Spill
from guardtrain.policy.checkpoint.risk import possible_leap
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import Observation, Reading, Spilled
from guardtrain.policy.reports import Account, CannotSpill, MovedToDisk

_WORK_BYTES = 24 * MIB  # a spill takes a census and keeps records, and a stop may have to follow it
_LEAD_STEPS = 3  # of room are left: a safety checkpoint may come first, and gains are uneven
_EARLY_SHARE = 1 / 3  # of the room that is left may grow before small buffers are spilled
_STAYED_SHARE = 1 / 2  # of what has grown: if so much could not be moved, the user is told why
_RETURNED_SHARE = 1 / 2  # of what a spill gave back: if so much is in memory again at once, spilling is of no use
_MOVABLE_CAUSES = ("retained_tensors", "python_objects", "metric_state", "autograd_graph")


class Pace(NamedTuple):
    """How fast the host's memory grows.

    Attributes:
        rate: The gain a step, or a batch in a validation run.
        to_go: The steps or batches for which that may go on.
    """

    rate: float
    to_go: float

    @staticmethod
    def of_steps(host: ResourceHistory, rate: float, now: Observation, *, is_leak: bool) -> "Pace":
        """Return the pace of the steps. A leak goes on, whatever else an epoch's end gives back."""
        if not is_leak:
            return Pace(rate, host.steps_to_last(now.schedule))
        return Pace(rate, math.inf if now.schedule.steps_to_go is None else now.schedule.steps_to_go)

    @staticmethod
    def of_validation(host: ResourceHistory, rate: float, now: Observation) -> "Pace":
        """Return the pace of a validation run. A spill harms nothing, so uneven gains count too."""
        assert now.validation is not None
        gathered = host.reading.gathered
        mean = gathered / max(1, now.validation.batches_run - 1) if gathered >= host.rules.least_growth else 0.0
        return Pace(rate or mean, now.validation.batches_to_go)


class _Attempt(NamedTuple):
    """A spill that has been asked for."""

    action: Spill
    pace: Pace
    resident: float


class _Relief(NamedTuple):
    """What a spill gave back, the host's reading after it, and the count of steps at that time."""

    given_back: float
    reading: Reading
    steps_run: int


class Spilling:
    """What has been spilled in this run, and what has grown since."""

    _attempt: _Attempt

    def __init__(self) -> None:
        self._holders: dict[HolderPath, None] = {}  # in the order in which they were first spilled
        self._least_gain = 0.0  # that is worth another attempt
        self._moved_share = 1.0  # of what had grown, at the last spill that moved anything
        self._relief: _Relief | None = None
        self._growing_ranks = 1.0  # among which the disk is shared
        self._is_futile = False
        self._are_small: dict[bool, bool] = {}  # what an early spill has found, by whether it was in a validation run
        self._has_told_of_trouble = False

    def look(self, host: ResourceHistory) -> None:
        """Take in an observation."""
        relief = self._relief
        if relief is not None and host.steps_run > relief.steps_run:
            self._relief = None
            # Such a holder is copied in each step, as by `torch.cat`. It would outgrow the limit with no stop.
            freed = relief.reading.spilled - host.reading.spilled
            returned = min(freed, host.reading.resident - relief.reading.resident)
            self._is_futile = returned > max(_RETURNED_SHARE * relief.given_back, host.rules.least_growth)

    def is_due(
        self, host: ResourceHistory, growth: Growth | None, pace: Pace, now: Observation, *, must_stop: bool
    ) -> bool:
        """Tell whether to spill now.

        Args:
            must_stop: Whether the limit would otherwise stop the job in this step, or be warned of.
        """
        is_last_chance = must_stop and host.reading.room > 0
        if not self._may_help(host, growth, now, least_gain=0.0 if is_last_chance else self._least_gain):
            return False
        return must_stop or _is_running_out(host, growth, pace, now)

    def early(
        self, host: ResourceHistory, growth: Growth | None, pace: Pace, now: Observation, *, is_leak: bool
    ) -> Spill | None:
        """Return the action for an early spill, if one is due. The first finds out whether the buffers are small."""
        reading = host.reading
        room = reading.room / reading.sharers
        is_validating = now.validation is not None
        are_small = self._are_small.get(is_validating)
        if are_small is False or host.grown_in_memory < max(_EARLY_SHARE * room, _WORK_BYTES):
            return None
        if not is_validating:  # so far from the limit, the limit's check has no rate
            pace = pace._replace(rate=max(pace.rate, host.rate_beside_spills, growth.rate if growth else 0.0))
        is_sure = are_small or (math.isfinite(pace.to_go) if is_validating else is_leak)
        will_not_fit = pace.rate > 0 and pace.rate * pace.to_go > room
        if not (is_sure and will_not_fit and self._may_help(host, growth, now, least_gain=self._least_gain)):
            return None
        return self.start(host, growth, pace, now, only_if_small=not are_small)

    def start(
        self, host: ResourceHistory, growth: Growth | None, pace: Pace, now: Observation, *, only_if_small: bool = False
    ) -> Spill:
        """Return the action for a spill that is due."""
        grown = host.grown_in_memory
        room = host.reading.room / host.reading.sharers
        action = Spill(
            self._paths(growth),
            grown,
            expected=self._moved_share * grown,
            may_search=_may_search(growth, now),
            room=room if room > 0 else math.inf,  # a limit that is passed already is none that kills
            only_if_small=only_if_small,
        )
        self._attempt = _Attempt(action, pace, host.reading.resident)
        return action

    def note(
        self, result: Spilled, host: ResourceHistory, growth: Growth | None, now: Observation
    ) -> Iterator[MovedToDisk | CannotSpill]:
        """Take in a spill's result. Tell of a holder's first spill, and of the first trouble."""
        outcome = result.outcome
        reading = result.reading
        grown = self._attempt.action.grown
        moved = sum(size for _, size in outcome.moved)
        if self._attempt.action.only_if_small:
            self._are_small[now.validation is not None] = moved > 0
            if not moved:
                return
        given_back = self._attempt.resident - reading.resident
        has_helped = moved > 0 and reading.room > 0
        self._least_gain = 0.0 if has_helped else 2 * grown  # so that it tries more and more seldom
        if moved:
            self._moved_share = min(1.0, moved / grown)
        is_in_steps = now.validation is None
        self._relief = _Relief(given_back, reading, host.steps_run) if moved and is_in_steps else None
        host.note_spill(has_moved=moved > 0)
        if is_in_steps:
            # The most that were seen, since the other ranks' own spills hide their growth from now on.
            self._growing_ranks = max(self._growing_ranks, growth.growing_ranks if growth else reading.sharers)
            own_disk = outcome.disk_spare / self._growing_ranks
            room = _room_with_disk(reading.room, own_disk, grown, max(moved, given_back), host)
            host.note_spill_after_step(ceiling=reading.level + room)

        is_new = not all(map(self._is_known, dict(outcome.moved)))
        self._holders |= dict.fromkeys(path for path, _ in outcome.moved)
        if is_new:
            findings = [finding for finding in growth.findings if finding.path in self._holders] if growth else []
            account = growth.account(findings[0]) if growth and findings else None
            yield self._report(result, host, account, now)
        if (outcome.failure or outcome.stayed > _STAYED_SHARE * grown) and not self._has_told_of_trouble:
            self._has_told_of_trouble = True
            yield CannotSpill(outcome)

    @property
    def holders(self) -> list[HolderPath]:
        """The holders that have been spilled."""
        return list(self._holders)

    def _may_help(self, host: ResourceHistory, growth: Growth | None, now: Observation, *, least_gain: float) -> bool:
        reading = host.reading
        is_on_address_space = reading.is_own_limit and not reading.is_explicit  # a mapped file counts there too
        if not now.can_spill or self._is_futile or is_on_address_space:
            return False
        if host.grown_in_memory < max(host.rules.least_growth, least_gain):
            return False
        return bool(self._paths(growth)) or _may_search(growth, now)

    def _report(self, result: Spilled, host: ResourceHistory, account: Account | None, now: Observation) -> MovedToDisk:
        """Return the report of a spill. Its rate leaves out the heap's holes, which the curve had until just now."""
        rate, to_go = self._attempt.pace
        if now.validation is None:
            rate = account.finding.rate if account else rate * self._moved_share
            return MovedToDisk(result.reading, result.outcome, rate, to_go, gathered=None, account=account)
        gathered = result.reading.level - host.resting
        rate = gathered / now.validation.batches_run
        return MovedToDisk(result.reading, result.outcome, rate, to_go, gathered=gathered, account=None)

    def _is_known(self, path: HolderPath) -> bool:
        """Tell whether a holder has been spilled, or one within it or around it."""
        return any(all(map(eq, path.parts, known.parts)) for known in self._holders)

    def _paths(self, growth: Growth | None) -> tuple[HolderPath, ...]:
        return tuple(self._holders | dict.fromkeys(_movable_holders(growth)))


def _movable_holders(growth: Growth | None) -> list[HolderPath]:
    findings = growth.findings if growth else ()
    own = (finding for finding in findings if finding.cause in _MOVABLE_CAUSES and not finding.is_in_children)
    return [finding.path for finding in own if finding.path]


def _may_search(growth: Growth | None, now: Observation) -> bool:
    """Tell whether a holder that no diagnosis has named may be what grows. None runs within a validation run."""
    if now.validation is not None or growth is None or growth.state in (State.RISING, State.DIAGNOSING):
        return True
    return not growth.findings or bool(_movable_holders(growth))


def _is_running_out(host: ResourceHistory, growth: Growth | None, pace: Pace, now: Observation) -> bool:
    """Tell whether the limit is a few steps away, and the rest would not fit."""
    reading = host.reading
    if not pace.rate or pace.to_go <= 0:
        return False
    if now.validation is None:
        leap = possible_leap(host, with_validation=True)
        is_bound_sure = not reading.spilled  # a full ring goes on taking memory, as its entries on disk are replaced
        gain = min(pace.rate * pace.to_go, growth.trusted_bound if growth and is_bound_sure else math.inf)
        swing = reading.swing
    else:
        leap = 0.0
        gain = pace.rate * pace.to_go
        swing = max(0.0, reading.peak - reading.level)
    save = host.rules.save_needs(reading, 0.0)
    room = (reading.room - save) / reading.sharers
    is_near = room <= max(leap, swing) + _LEAD_STEPS * pace.rate + _WORK_BYTES
    return is_near and thresholds.GAIN_MARGIN * gain + swing >= room


def _room_with_disk(room: float, disk_spare: float, grown: float, moved: float, host: ResourceHistory) -> float:
    """Return how much more may grow before the disk is full, or the memory is full of what cannot be moved."""
    unmoved = grown - moved - host.rules.unit
    until_memory_is_full = room * grown / unmoved if unmoved > 0 else math.inf
    return min(room + disk_spare, until_memory_is_full)
