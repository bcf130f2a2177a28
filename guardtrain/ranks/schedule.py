"""The schedule of polls, which is the one value that the ranks share, and the ways in which it may change.

`polls.py` has the rules. A step here is a count of steps run.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from guardtrain.ranks.store import AgreementEnded, Store, read

LONGEST_GAP = 4096  # the most steps between two polls
_MOST_MISSES = 2  # this many missed requests in a row end the agreement. A slow hook may make a rank miss one
_DELETED = "the guard's keys were deleted from the job's store"


class RankStatus(NamedTuple):
    """The status that a rank reports at a poll.

    Attributes:
        requester: The rank's own number if it requests an all-reduce, and otherwise None.
        gap: The most steps that the rank can afford between polls.
        levels: The rank's memory, in MiB: on the host, and on its device.
    """

    requester: int | None = None
    gap: int = LONGEST_GAP
    levels: tuple[int, ...] = (0, 0)


class PollSchedule(NamedTuple):
    """The schedule of polls. No rank passes `step` without reading it, so a request reaches all of them in time.

    Attributes:
        step: The step of the next poll. The first rank to reach it moves it on, unless a request is pending.
        requester: The first rank that has requested an all-reduce at `step`.
        gap: The least gap that has been reported since `step` last moved.
        levels: The highest levels that have been reported since `step` last moved.
        worst_levels: What `levels` had come to when `step` last moved.
        misses: How many requested all-reduces in a row some rank did not come to.
        concluded: The name of the latest all-reduce that all ranks came to.
        end: Why the agreement has ended, if it has.
    """

    step: int = 1
    requester: int | None = None
    gap: int = 1
    levels: tuple[int, ...] = (0, 0)
    worst_levels: tuple[int, ...] = (0, 0)
    misses: int = 0
    concluded: str = ""
    end: str | None = None

    @property
    def is_requested(self) -> bool:
        """Tell whether a request is pending, so that all ranks have to all-reduce at `step`."""
        return self.requester is not None

    def after_poll(self, step: int, status: RankStatus, usual_gap: int) -> "PollSchedule":
        """Return the schedule after a rank has polled at `step`, and reported its status."""
        if self.end:
            return self
        schedule = self
        if self.step <= step and not self.is_requested:
            next_step = step + min(self.gap, status.gap, usual_gap)
            schedule = self._replace(step=next_step, gap=LONGEST_GAP, levels=(0, 0), worst_levels=self.levels)
        return schedule._replace(
            requester=schedule.requester if schedule.is_requested else status.requester,
            gap=min(schedule.gap, status.gap),
            levels=tuple(map(max, schedule.levels, status.levels)),
        )

    def can_conclude(self, requested_step: int | None) -> bool:
        """Tell whether an all-reduce is still open. `requested_step` is None unless a request has scheduled it."""
        return self.end is None and requested_step in (None, self.step)

    def after_all_reduce(self, name: str, requested_step: int | None) -> "PollSchedule":
        """Return the schedule after the last rank has come to an all-reduce. It is too late if a rank has given up."""
        if not self.can_conclude(requested_step):
            return self
        concluded = self._replace(concluded=name, misses=0)
        if requested_step is None:
            return concluded
        return concluded._replace(step=requested_step + 1, requester=None)

    def after_miss(self, name: str, requested_step: int | None, why: str) -> "PollSchedule":
        """Return the schedule after a rank has given up on an all-reduce. It is too late if the last rank has come."""
        if not self.can_conclude(requested_step) or self.concluded == name:
            return self
        if requested_step is not None and self.misses + 1 < _MOST_MISSES:
            return self._replace(step=requested_step + 1, misses=self.misses + 1)
        return self.ended(why)

    def ended(self, why: str) -> "PollSchedule":
        """Return the schedule with the agreement ended. The first reason stays."""
        return self._replace(end=self.end or why)


class SharedSchedule:
    """Keeps the schedule under one key. Each change is one `compare_set`, so all ranks see the same history.

    Attributes:
        latest: The schedule as this rank has last seen it.
    """

    def __init__(self, store: Store, key: str) -> None:
        self.key = key
        self.latest = PollSchedule()
        self._store = store
        self._stored = b""

    def read(self) -> PollSchedule:
        """Fetch the schedule from the store."""
        return self._take(read(self._store, self.key))

    def change(self, change: Callable[[PollSchedule], PollSchedule]) -> PollSchedule:
        """Apply a change to the stored schedule, and return the result.

        This is one round trip, unless another rank has changed the schedule and this change is still needed.
        """
        while True:
            before = self._stored
            wanted = json.dumps(change(self.latest)).encode()
            schedule = self._take(bytes(self._store.ask("compare_set", self.key, before, wanted)))
            if self._stored == wanted or change(schedule) == schedule:
                return schedule
            if self._stored == before:  # which is the store's answer for a key that is gone
                raise AgreementEnded(_DELETED)

    def _take(self, stored: bytes) -> PollSchedule:
        if self._stored and not stored:
            raise AgreementEnded(_DELETED)
        if stored != self._stored:
            self.latest = msgspec.convert(json.loads(stored), PollSchedule)
            self._stored = stored
        return self.latest
