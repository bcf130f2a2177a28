"""The one value that the ranks share, and the ways in which it may change. A step here is a count of steps run."""

import json
from collections.abc import Callable
from typing import NamedTuple

from guardtrain.ranks.store import RanksApart, Store, read

LONGEST_GAP = 4096
_DELETED = "the guard's keys were deleted from the job's store"
_MOST_MISSES = 2  # a slow hook on one rank may make it miss one call


class Post(NamedTuple):
    """What a rank brings to a meeting.

    Attributes:
        caller: Its rank, if it wants all ranks to wait for each other at the next one.
        gap: The most steps that it can afford between meetings.
        levels: Its memory, in MiB: on the host, and on its device.
    """

    caller: int | None = None
    gap: int = LONGEST_GAP
    levels: tuple[int, ...] = (0, 0)


class Agenda(NamedTuple):
    """No rank passes `step` without reading this, so a call for that step reaches all of them in time.

    Attributes:
        step: The next meeting. The first rank to come moves it on, unless it `is_called`.
        caller: The first rank that has asked all to wait there.
        gap, levels: The least and the highest that have been posted since it last moved.
        worst_levels: `levels`, as it was then.
        misses: The calls in a row that some rank did not come to.
        concluded: The latest round that all ranks came to.
        end: Why nothing more can be agreed.
    """

    step: int = 1
    caller: int | None = None
    gap: int = 1
    levels: tuple[int, ...] = (0, 0)
    worst_levels: tuple[int, ...] = (0, 0)
    misses: int = 0
    concluded: str = ""
    end: str | None = None

    @property
    def is_called(self) -> bool:
        return self.caller is not None

    def met(self, step: int, post: Post, usual_gap: int) -> "Agenda":
        """With what a rank has to post after `step`."""
        agenda = self
        if self.step <= step and not self.is_called:
            next_step = step + min(self.gap, post.gap, usual_gap)
            agenda = self._replace(step=next_step, gap=LONGEST_GAP, levels=(0, 0), worst_levels=self.levels)
        return agenda._replace(
            caller=agenda.caller if agenda.is_called else post.caller,
            gap=min(agenda.gap, post.gap),
            levels=tuple(map(max, agenda.levels, post.levels)),
        )

    def awaits(self, call: int | None) -> bool:
        """Whether a round can still be concluded: that of the `call` for a step, or one that follows a call."""
        return self.end is None and call in (None, self.step)

    def after_round(self, name: str, call: int | None) -> "Agenda":
        if not self.awaits(call):
            return self
        concluded = self._replace(concluded=name, misses=0)
        return concluded if call is None else concluded._replace(step=call + 1, caller=None)

    def after_miss(self, name: str, call: int | None, why: str) -> "Agenda":
        if not self.awaits(call) or self.concluded == name:
            return self
        if call is not None and self.misses + 1 < _MOST_MISSES:
            return self._replace(step=call + 1, misses=self.misses + 1)
        return self.ended(why)

    def ended(self, why: str) -> "Agenda":
        return self._replace(end=self.end or why)


class SharedAgenda:
    """Keeps an `Agenda` under one key. Each change is one `compare_set`, so all ranks see the same history."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._stored = b""
        self.latest = Agenda()

    def read(self) -> Agenda:
        return self._take(read(self._store, self._key))

    def change(self, change: Callable[[Agenda], Agenda]) -> Agenda:
        """Takes one request, unless another rank has changed it and this change is still needed."""
        while True:
            before, wanted = self._stored, json.dumps(change(self.latest)).encode()
            agenda = self._take(bytes(self._store.ask("compare_set", self._key, before, wanted)))
            if self._stored == wanted or change(agenda) == agenda:
                return agenda
            if self._stored == before:  # which is the answer for a key that is gone
                raise RanksApart(_DELETED)

    def _take(self, stored: bytes) -> Agenda:
        if self._stored and not stored:
            raise RanksApart(_DELETED)
        if stored != self._stored:
            fields = (tuple(each) if isinstance(each, list) else each for each in json.loads(stored))
            self._stored, self.latest = stored, Agenda(*fields)  # type: ignore[arg-type]
        return self.latest
