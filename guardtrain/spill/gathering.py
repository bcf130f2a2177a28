"""Gathering tensors and arrays into buffers, and handing those to the mover in batches.

Memory is short when this runs, so it keeps track of few objects at a time. A buffer that cannot be moved with its batch
*waits*, since the search may yet find the other references to it.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.census.tensors import MOST_GRAPH_NODES, saved_by
from guardtrain.spill.buffers import Buffer, allocation_of, host_bytes_of, is_spilled, way_to_owner
from guardtrain.spill.mover import Mover
from guardtrain.spill.references import Place

_LEAST_BYTES = 256  # a smaller buffer takes less than the objects around it, which cannot move
_BATCH_RECORDS = 2048  # references that are noted, which take up to 5 MiB
_BATCH_BYTES = 32 * MIB  # enough to keep a disk busy, and compared in some 10 ms while no thread runs
_MOST_WAITING_RECORDS = 4 * _BATCH_RECORDS
_BYTES_A_RECORD = 512  # a buffer with more views than it has such parts takes less than they do
_FREE_RECORDS = 16  # that any buffer may have


class Found(enum.IntEnum):
    """The most notable thing that an object leads to."""

    NOTHING = 0
    SPILLED = 1
    WANTED = 2


class Gathering:
    """The buffers that one spill has found and not yet moved.

    Args:
        exempt: The ids of storages that have to stay.

    Attributes:
        count: The number of buffers that have been found.
        stayed: The bytes that were found, and could not be moved.
    """

    def __init__(self, mover: Mover, exempt: set[int]) -> None:
        self.count = 0
        self.stayed = 0
        self._mover = mover
        self._exempt = exempt
        self._buffers: dict[int, Buffer] = {}  # by the id of their owner
        self._batch: list[Buffer] = []
        self._batch_bytes = 0
        self._batch_records = 0
        self._crowded: set[int] = set()  # the owners of buffers that have too many views to keep track of
        self._nodes: set[int] = set()  # of the graphs whose saved tensors have been added

    @property
    def is_batch_full(self) -> bool:
        has_its_bytes = self._batch_bytes >= _BATCH_BYTES and self._batch_bytes >= self._mover.extent_bytes
        return has_its_bytes or self._batch_records >= _BATCH_RECORDS

    @property
    def waiting_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    @property
    def do_too_many_wait(self) -> bool:
        return sum(buffer.records for buffer in self._buffers.values()) > _MOST_WAITING_RECORDS

    def add(self, member: Any, place: Place, holder: str | None) -> Found:
        """Add a tensor, an array or a storage, and what its graph has saved.

        Args:
            holder: The name of the holder that has it. Without one, it is only added to a buffer that waits.
        """
        return max(self._add(member, place, holder), self.add_graph(member, holder))

    def add_graph(self, member: Any, holder: str | None) -> Found:
        """Add the tensors that a tensor's autograd graph has saved."""
        found = Found.NOTHING
        if issubclass(type(member), torch.Tensor) and member.requires_grad:
            for saved in self._saved_for(member):
                if holder is not None and self.is_batch_full:
                    self.move_batch()
                found = max(found, self._add(saved, None, holder))
        return found

    def move_batch(self) -> None:
        """Move the buffers that have been found since the last batch."""
        batch = [buffer for buffer in self._batch if buffer.owner not in self._crowded]
        self._batch = []
        self._batch_bytes = 0
        self._batch_records = 0
        for buffer in set(batch).difference(self._mover.move(batch)):
            del self._buffers[buffer.owner]

    def retry_waiting(self) -> None:
        """Try again to move the buffers that wait. Call it only between two batches."""
        self._batch_records = 0
        for buffer in list(self._buffers.values()):
            self._batch.append(buffer)
            self._batch_bytes += buffer.size
            self._batch_records += buffer.records
            if self.is_batch_full:
                self.move_batch()
        self.move_batch()

    def give_up_waiting(self) -> None:
        """Let go of the buffers that wait."""
        self.stayed += self.waiting_bytes
        self._buffers.clear()
        self._nodes.clear()  # since no buffer is left for which a graph could count twice

    def _add(self, member: Any, place: Place | None, holder: str | None) -> Found:
        """Add a member to its buffer. One with no place has been saved by a graph."""
        way = way_to_owner(member)
        owner = way[-1]
        if id(owner) in self._crowded:
            return Found.NOTHING
        allocation = allocation_of(owner)
        if allocation is None:
            if is_spilled(owner):
                return Found.SPILLED
            if holder is not None and not self._has_to_stay(member):
                self.stayed += host_bytes_of(member)
            return Found.NOTHING
        if allocation.size < _LEAST_BYTES or any(map(self._has_to_stay, way)):
            return Found.NOTHING
        if id(owner) not in self._buffers:
            if holder is None:
                return Found.NOTHING
            self._begin(Buffer(holder, id(owner), *allocation))
        self._note(self._buffers[id(owner)], way, place)
        return Found.WANTED

    def _begin(self, buffer: Buffer) -> None:
        self._buffers[buffer.owner] = buffer
        self._batch.append(buffer)
        self._batch_bytes += buffer.size
        self.count += 1

    def _note(self, buffer: Buffer, way: list[Any], place: Place | None) -> None:
        """Note one reference to a buffer, with the members on the way from it, and the bases of views."""
        for member in way:
            buffer.members[id(member)] = member
            base = internals.view_base(member) if issubclass(type(member), torch.Tensor) else None
            if base is not None and not self._has_to_stay(base):
                from_base = way_to_owner(base)
                if from_base[-1] is way[-1]:
                    buffer.members.update(zip(map(id, from_base), from_base, strict=True))
        if place is None:
            buffer.saved.append(id(way[0]))
        else:
            buffer.places.append(place)
        self._batch_records += 1
        if buffer.records > min(_BATCH_RECORDS, max(_FREE_RECORDS, buffer.size // _BYTES_A_RECORD)):
            self._crowded.add(buffer.owner)
            del self._buffers[buffer.owner]
            self.stayed += buffer.size

    def _has_to_stay(self, member: Any) -> bool:
        """Tell whether a member is part of the training state, or is trained by other means."""
        if issubclass(type(member), torch.Tensor):
            return bool(member.requires_grad and member.is_leaf) or issubclass(type(member), torch.nn.Parameter)
        return issubclass(type(member), torch.UntypedStorage) and internals.storage_id(member) in self._exempt

    def _saved_for(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield what the nodes of a tensor's graph have saved, but for nodes that have been met before."""
        pending = []
        with contextlib.suppress(RuntimeError):  # a view whose base has been changed in place may refuse
            pending.append(tensor.grad_fn)
        while pending and len(self._nodes) < MOST_GRAPH_NODES:
            node = pending.pop()
            if node is not None and internals.node_number(node) not in self._nodes:
                self._nodes.add(internals.node_number(node))
                pending += [following for following, _ in node.next_functions]
                yield from saved_by(node)
