"""Gathering the buffers of a holder, and handing them to the mover in batches.

Memory is short when this runs, so it keeps track of few objects at a time. It goes through a long container from its
newest entry back, and leaves it on reaching what an earlier spill has moved. So a spill costs no more for all that
came before it.
"""

import contextlib
import enum
import functools
import gc
import math
import types
from collections.abc import Iterable
from itertools import islice
from threading import Thread
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.census.classes import ClassLayout
from guardtrain.diagnosis.census.tensors import MOST_GRAPH_NODES, saved_by
from guardtrain.spill.buffers import MEMBER_TYPES, Buffer, allocation_of, host_bytes_of, is_spilled, way_to_owner
from guardtrain.spill.mover import Mover
from guardtrain.spill.native import count_in, word_at
from guardtrain.spill.references import LONG, Place, is_long, newest_first

_LEAST_BYTES = 256  # a smaller buffer takes less than the objects around it, which cannot move
_BATCH_RECORDS = 2048  # references that are noted, which take up to 5 MiB
_BYTES_A_RECORD = 512  # a buffer with more views than it has such parts takes less than they do
_FREE_RECORDS = 16  # that any buffer may have
_BATCH_BYTES = 32 * MIB  # enough to keep a disk busy, and compared in some 10 ms while no thread runs
_MOST_WAITING = 4 * _BATCH_RECORDS  # the records of buffers that wait for more of their references to be found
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


class _Found(enum.IntEnum):
    """The most notable thing that an object leads to."""

    NOTHING = 0
    SPILLED = 1
    WANTED = 2


class Search:
    """The search for buffers during one spill.

    Args:
        roots: The objects from which the whole program can be reached. A holder's search does not enter them.
        barred: Objects that are never entered.
        exempt: The ids of storages that have to stay.

    Attributes:
        stayed: The bytes of buffers that were found, and could not be moved.
    """

    def __init__(self, mover: Mover, roots: list[Any], barred: Iterable[Any], exempt: set[int]) -> None:
        self.stayed = 0
        self._mover = mover
        self._roots = roots
        self._barred = set(map(id, barred))
        self._exempt = exempt
        self._is_plain: dict[int, bool] = {}
        self._nodes: set[int] = set()
        self._buffers: dict[int, Buffer] = {}  # those that have been found and not moved, by the id of their owner
        self._batch: list[Buffer] = []
        self._batch_bytes = 0
        self._batch_records = 0
        self._crowded: set[int] = set()  # the owners of buffers that have too many views to keep track of
        self._found = 0
        self._waiting_share = _WAITING_SHARE
        self._holder: str | None = None  # None while it only looks for more references to the buffers that it has
        self._is_thorough = False
        self._seen: set[int] = set()
        self._visits_left = math.inf

    def spill(self, name: str, holder: Any, *, is_thorough: bool) -> None:
        """Move what a holder has. Unless it `is_thorough`, it expects the entries to have been added at the end."""
        self._holder = name
        self._nodes = self._nodes if self._buffers else set()  # no graph may count twice for a buffer that waits
        self._is_thorough = is_thorough
        self._seen = {*self._barred, *map(id, self._roots), id(holder)}
        if not issubclass(type(holder), MEMBER_TYPES):
            self._walk([(None, holder)], depth=0)
        elif issubclass(type(holder), torch.Tensor):  # one that grows is made anew in each step, but its graph is not
            self._add_saved(holder)
        self._move_batch()

    def finish(self) -> None:
        """Try once more to move the buffers that had references which were not explained, and let go of them."""
        self._retry_waiting()
        waiting = sum(buffer.size for buffer in self._buffers.values())
        if waiting > self._waiting_share * max(1, self._mover.moved.total()):
            count = len(self._buffers)
            self._look_elsewhere()
            self._retry_waiting()
            self._waiting_share = 0.0 if len(self._buffers) < count else math.inf  # always from now on, or never
        self.stayed += sum(buffer.size for buffer in self._buffers.values())
        self._buffers.clear()

    # Moving

    def _move_batch(self) -> None:
        batch = self._batch
        self._batch = []
        self._batch_bytes = 0
        self._batch_records = 0
        self._move(batch)
        if sum(buffer.records for buffer in self._buffers.values()) > _MOST_WAITING:
            self.finish()

    def _move(self, batch: list[Buffer]) -> None:
        batch = [buffer for buffer in batch if buffer.owner not in self._crowded]
        for buffer in set(batch).difference(self._mover.move(batch)):
            del self._buffers[buffer.owner]

    def _retry_waiting(self) -> None:
        batch: list[Buffer] = []
        size = 0
        records = 0
        for buffer in list(self._buffers.values()):
            batch.append(buffer)
            size += buffer.size
            records += buffer.records
            if self._is_full(records, size):
                self._move(batch)
                batch = []
                size = 0
                records = 0
        self._move(batch)

    def _is_full(self, records: int, size: int) -> bool:
        return records >= _BATCH_RECORDS or (size >= _BATCH_BYTES and size >= self._mover.extent_bytes)

    def _look_elsewhere(self) -> None:
        """Search the whole program for other containers that have the waiting buffers."""
        holder = self._holder
        seen = self._seen
        self._holder = None
        self._seen = self._barred - set(map(id, self._roots))
        self._visits_left = _LEAST_VISITS + _VISITS_A_BUFFER * self._found
        self._walk([(Place(self._roots), root) for root in reversed(self._roots)], depth=0)
        self._holder = holder
        self._seen = seen
        self._visits_left = math.inf

    # Walking

    def _walk(self, pending: list[tuple[Place | None, Any]], depth: int) -> _Found:
        """Visit these objects and all that they lead to. Each comes with its place, but for the holder itself."""
        found = _Found.NOTHING
        while pending and self._visits_left > 0:
            self._visits_left -= 1
            if self._holder is not None and self._is_full(self._batch_records, self._batch_bytes):
                self._move_batch()
            place, value = pending.pop()
            if issubclass(type(value), MEMBER_TYPES):
                found = max(found, self._add(value, place), self._add_saved(value))
            elif not self._may_enter(type(value)) or (place is not None and not self._is_new(id(value), type(value))):
                continue
            elif not is_long(value):
                inside = Place(value)
                pending += [(inside, target) for target in gc.get_referents(value)]
            elif depth < _MOST_NESTED:
                found = max(found, self._walk_long(value, depth + 1))
        return found

    def _walk_long(self, container: Any, depth: int) -> _Found:
        found = _Found.NOTHING
        dull_in_a_row = 0
        from_end = 0
        while entries := _older_entries(container, from_end):
            while entries:
                in_entry = self._walk([(Place(container, from_end), entries.pop())], depth)
                from_end += 1
                found = max(found, in_entry)
                if in_entry is _Found.WANTED:
                    dull_in_a_row = 0
                elif self._is_dull(in_entry, found):
                    dull_in_a_row += 1
                if dull_in_a_row >= _DULL_ENTRIES or self._visits_left <= 0:
                    return found
        return found

    def _is_dull(self, in_entry: _Found, in_container: _Found) -> bool:
        """Tell whether an entry with nothing wanted in it is a sign that the older entries have nothing either."""
        if self._holder is not None:
            return in_entry is _Found.SPILLED and not self._is_thorough
        # This spill's earlier batches come before the waiting buffers.
        return in_entry is _Found.NOTHING or in_container is _Found.WANTED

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

    # Buffers

    def _add(self, member: Any, place: Place | None, *, is_saved: bool = False) -> _Found:
        """Add a tensor, an array or a storage to its buffer, with all that lies between."""
        way = way_to_owner(member)
        owner = way[-1]
        allocation = allocation_of(owner)
        if allocation is None:
            if is_spilled(owner):
                return _Found.SPILLED
            if self._holder is not None and not self._has_to_stay(member):
                self.stayed += host_bytes_of(member)
            return _Found.NOTHING
        size = allocation.size
        if size < _LEAST_BYTES or id(owner) in self._crowded or any(map(self._has_to_stay, way)):
            return _Found.NOTHING
        buffer = self._buffers.get(id(owner))
        if buffer is None:
            if self._holder is None:
                return _Found.NOTHING
            buffer = Buffer(self._holder, id(owner), *allocation)
            self._buffers[buffer.owner] = buffer
            self._batch.append(buffer)
            self._batch_bytes += size
            self._found += 1
        for link in way:
            buffer.members[id(link)] = link
            base = internals.view_base(link) if issubclass(type(link), torch.Tensor) else None
            if base is not None and way_to_owner(base)[-1] is owner and not self._has_to_stay(base):
                buffer.members.update((id(of_base), of_base) for of_base in way_to_owner(base))
        if place is not None:
            buffer.places.append(place)
        if is_saved:
            buffer.saved.append(id(member))
        self._batch_records += 1
        if buffer.records > min(_BATCH_RECORDS, max(_FREE_RECORDS, size // _BYTES_A_RECORD)):
            self._crowded.add(buffer.owner)
            del self._buffers[buffer.owner]
            self.stayed += size
        return _Found.WANTED

    def _has_to_stay(self, member: Any) -> bool:
        """Tell whether a member is part of the training state, or is trained by other means."""
        if issubclass(type(member), torch.Tensor):
            return bool(member.requires_grad and member.is_leaf) or issubclass(type(member), torch.nn.Parameter)
        return issubclass(type(member), torch.UntypedStorage) and internals.storage_id(member) in self._exempt

    def _add_saved(self, member: Any) -> _Found:
        """Add the tensors that a tensor's autograd graph has saved."""
        found = _Found.NOTHING
        pending = []
        if issubclass(type(member), torch.Tensor) and member.requires_grad:
            with contextlib.suppress(RuntimeError):  # a view whose base has been changed in place may refuse
                pending.append(member.grad_fn)
        while pending and len(self._nodes) < MOST_GRAPH_NODES:
            node = pending.pop()
            if node is None or internals.node_number(node) in self._nodes:
                continue
            self._nodes.add(internals.node_number(node))
            pending += [following for following, _ in node.next_functions]
            for tensor in saved_by(node):
                found = max(found, self._add(tensor, None, is_saved=True))
        return found


def _older_entries(container: Any, from_end: int) -> list[Any]:
    """List the next values of a long container, the newest last. Each list is as long as all before it."""
    try:
        return list(islice(newest_first(container), from_end, 2 * from_end + LONG))[::-1]
    except RuntimeError:  # another thread has changed it
        return []
