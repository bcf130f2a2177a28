"""Searching a holder for tensors and arrays, without running any of the user's code.

The search goes through a long container from its newest entry back, and leaves it on reaching what an earlier spill
has moved. So a spill costs no more for all that came before it.
"""

import functools
import gc
import math
import types
from collections.abc import Iterable
from itertools import islice
from threading import Thread
from typing import Any

from guardtrain.diagnosis.census.classes import ClassLayout
from guardtrain.spill.buffers import MEMBER_TYPES
from guardtrain.spill.gathering import Found, Gathering
from guardtrain.spill.mover import Mover
from guardtrain.spill.native import count_in, word_at
from guardtrain.spill.references import LONG, Place, is_long, newest_first

_WAITING_SHARE = 1 / 8  # of what has moved: less is the last batch or two, which the loop still has
_DULL_ENTRIES = 2 * LONG  # in a row, after which the older ones are taken to have nothing new either
_LEAST_VISITS = 200_000  # a fifth of a second of looking for other references
_VISITS_A_BUFFER = 16
_MOST_NESTED = 16  # long containers within each other

# These C types only refer to objects, and never into their bytes. A partial is not one: it lends its arguments.
_PLAIN_TYPES = (
    types.SimpleNamespace,
    types.FunctionType,
    types.MethodType,
    types.CellType,
    type(functools.cache(id)),
)


class Search:
    """The search of one spill.

    Args:
        roots: The objects from which the whole program can be reached. A holder's search does not enter them.
        barred: Objects that are never entered.
        exempt: The ids of storages that have to stay.
    """

    def __init__(self, mover: Mover, roots: list[Any], barred: Iterable[Any], exempt: set[int]) -> None:
        self.gathering = Gathering(mover, exempt)
        self._mover = mover
        self._roots = roots
        self._barred = set(map(id, barred))
        self._is_plain: dict[int, bool] = {}
        self._waiting_share = _WAITING_SHARE
        self._holder: str | None = None  # None while it only looks for more references to the buffers that wait
        self._is_thorough = False
        self._seen: set[int] = set()
        self._visits_left = math.inf

    def spill(self, name: str, holder: Any, *, is_thorough: bool) -> None:
        """Move what a holder has. Unless it `is_thorough`, it expects the entries to have been added at the end."""
        self._holder = name
        self._is_thorough = is_thorough
        self._seen = {*self._barred, *map(id, self._roots), id(holder)}
        if issubclass(type(holder), MEMBER_TYPES):  # one that grows is made anew in each step, but its graph is not
            self.gathering.add_graph(holder, name)
        elif self._may_enter(type(holder)):
            pending: list[tuple[Place, Any]] = []
            self._open(holder, pending, depth=0)
            self._walk(pending, depth=0)
        self._move_batch()

    def finish(self) -> None:
        """Look for the references that the waiting buffers lack, and move those buffers or else let go of them."""
        gathering = self.gathering
        gathering.retry_waiting()
        waiting = gathering.waiting_bytes
        if waiting > self._waiting_share * max(1, self._mover.moved.total()):
            self._look_elsewhere()
            gathering.retry_waiting()
            self._waiting_share = 0.0 if gathering.waiting_bytes < waiting else math.inf  # always from now on, or never
        gathering.give_up_waiting()

    def _move_batch(self) -> None:
        self.gathering.move_batch()
        if self.gathering.do_too_many_wait:
            self.finish()

    def _look_elsewhere(self) -> None:
        """Search the whole program for other containers that have the waiting buffers."""
        holder = self._holder
        seen = self._seen
        self._holder = None
        self._seen = self._barred - set(map(id, self._roots))
        self._visits_left = _LEAST_VISITS + _VISITS_A_BUFFER * self.gathering.count
        self._walk([(Place(self._roots), root) for root in reversed(self._roots)], depth=0)
        self._holder = holder
        self._seen = seen
        self._visits_left = math.inf

    def _walk(self, pending: list[tuple[Place, Any]], depth: int) -> Found:
        """Visit these objects, each of which comes with its place, and all that they lead to."""
        found = Found.NOTHING
        while pending and self._visits_left > 0:
            self._visits_left -= 1
            if self._holder is not None and self.gathering.is_batch_full:
                self._move_batch()
            place, value = pending.pop()
            if issubclass(type(value), MEMBER_TYPES):
                found = max(found, self.gathering.add(value, place, self._holder))
            elif self._may_enter(type(value)) and self._is_new(id(value), type(value)):
                found = max(found, self._open(value, pending, depth))
        return found

    def _open(self, container: Any, pending: list[tuple[Place, Any]], depth: int) -> Found:
        """Go through a long container at once. What a short one has is added to `pending`."""
        if is_long(container):
            return self._walk_long(container, depth + 1) if depth < _MOST_NESTED else Found.NOTHING
        inside = Place(container)
        pending += [(inside, target) for target in gc.get_referents(container)]
        return Found.NOTHING

    def _walk_long(self, container: Any, depth: int) -> Found:
        found = Found.NOTHING
        dull_in_a_row = 0
        from_end = 0
        while entries := _older_entries(container, from_end):
            while entries:
                in_entry = self._walk([(Place(container, from_end), entries.pop())], depth)
                from_end += 1
                found = max(found, in_entry)
                if in_entry is Found.WANTED:
                    dull_in_a_row = 0
                elif self._is_dull(in_entry, found):
                    dull_in_a_row += 1
                if dull_in_a_row >= _DULL_ENTRIES or self._visits_left <= 0:
                    return found
        return found

    def _is_dull(self, in_entry: Found, in_container: Found) -> bool:
        """Tell whether an entry with nothing wanted in it is a sign that the older entries have nothing either."""
        if self._holder is not None:
            return in_entry is Found.SPILLED and not self._is_thorough
        # This spill's earlier batches come before the waiting buffers.
        return in_entry is Found.NOTHING or in_container is Found.WANTED

    def _may_enter(self, kind: type) -> bool:
        """Tell whether instances are plain containers. One with a finalizer may own something native."""
        if id(kind) not in self._is_plain:
            layout = ClassLayout.of(kind)
            is_plain = not (layout.is_foreign or layout.is_opaque or layout.is_ours or issubclass(kind, Thread))
            self._is_plain[id(kind)] = is_plain or issubclass(kind, _PLAIN_TYPES)
        return self._is_plain[id(kind)]

    def _is_new(self, identity: int, kind: type) -> bool:
        if identity in self._seen:
            return False
        if count_in(word_at(identity)) <= 2:  # with only its container and the caller, it cannot be met again
            return True
        self._seen.add(identity)
        return kind is not tuple  # which may be the arguments of a running call, and lends them with no reference


def _older_entries(container: Any, from_end: int) -> list[Any]:
    """List the next values of a long container, the newest last. Each list is as long as all before it."""
    try:
        return list(islice(newest_first(container), from_end, 2 * from_end + LONG))[::-1]
    except RuntimeError:  # another thread has changed it
        return []
