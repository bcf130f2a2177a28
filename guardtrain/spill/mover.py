"""Moving buffers into extents, in one of two ways.

- A large buffer stays *in place*: a file of its own is mapped over its whole pages, and no address changes. That takes
  two of the kernel's mappings for each buffer, of which a process may have some 65,000.
- The others are *packed*, many to a file, and their members are pointed there.

Either way the bytes are written and synced first, so a disk that fails costs nothing. Then one transaction checks that
the buffer is unchanged and still unused, and makes the switch.
"""

import contextlib
import errno
import mmap
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import IO

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.sensing import spilled
from guardtrain.sensing.process import PROC
from guardtrain.spill import layout, native
from guardtrain.spill.buffers import Buffer, is_registered_with_a_device
from guardtrain.spill.disk import Disk, NoDisk
from guardtrain.spill.extents import Extent
from guardtrain.spill.native import PAGE, word_at
from guardtrain.spill.references import References, key_of
from guardtrain.spill.transaction import Transaction

_LEAST_IN_PLACE_BYTES = MIB  # a file for each smaller buffer would be slow
_IN_PLACE_SHARE = 1 / 8  # of the kernel's limit on mappings: beyond it, large buffers are packed too
_MOST_MAPPINGS_SHARE = 1 / 2  # of that limit: the rest is the program's
_LEAST_EXTENT_BYTES = 2 * MIB  # one buffer that lives on keeps its whole extent, so extents are small
_EXTENTS_A_DOUBLING = 512  # extents grow with the total, so that a terabyte takes some 6,000 mappings
_ALIGNMENT = 64  # a buffer keeps its address modulo this, since vector code may round otherwise at another alignment
_MOST_PIECES = 1024  # that one call may write
_WRITE_BYTES = 64 * MIB  # the kernel writes less than 2 GiB in one call
_PADDING = memoryview(bytes(_ALIGNMENT))


@dataclass
class _Plan:
    """One file, and the offset in it at which each buffer begins. In place, that may be before the file does."""

    is_in_place: bool
    offsets: dict[Buffer, int] = field(default_factory=dict)
    size: int = 0

    @classmethod
    def in_place(cls, buffer: Buffer) -> "_Plan":
        head = -buffer.address % PAGE
        return cls(is_in_place=True, offsets={buffer: -head}, size=(buffer.size - head) // PAGE * PAGE)

    def pack(self, buffer: Buffer) -> None:
        self.offsets[buffer] = self.size + (buffer.address - self.size) % _ALIGNMENT
        self.size = self.offsets[buffer] + buffer.size

    def pieces(self) -> Iterator[memoryview]:
        """Yield the contents of the file."""
        written = 0
        for buffer, offset in self.offsets.items():
            if offset > written:
                yield _PADDING[: offset - written]
            written = min(self.size, offset + buffer.size)
            for start in range(max(0, offset), written, _WRITE_BYTES):
                yield native.bytes_at(buffer.address + start - offset, min(_WRITE_BYTES, written - start))


class Mover:
    """Moves the buffers of one spill.

    Args:
        may_pack: Whether a buffer's address may change.

    Attributes:
        moved: The bytes that have been moved, by holder.
    """

    def __init__(self, disk: Disk, *, may_pack: bool) -> None:
        self.moved: Counter[str] = Counter()
        self._disk = disk
        self._may_pack = may_pack
        with open(f"{PROC}/sys/vm/max_map_count", "rb") as file:
            self._most_mappings = int(file.read())
        with open(f"{PROC}/self/maps", "rb") as file:
            self._mappings = sum(1 for _ in file)

    @property
    def extent_bytes(self) -> int:
        """The size up to which a file is packed."""
        return max(_LEAST_EXTENT_BYTES, spilled.total() // _EXTENTS_A_DOUBLING)

    def move(self, buffers: list[Buffer]) -> list[Buffer]:
        """Move those of the buffers that nothing else uses, and return the others.

        Raises:
            OSError: If the disk fails. What has not been moved is as it was.
            NoDisk: If the disk or the kernel has no room for more.
        """
        proofs, _ = _prove(buffers, _references_to(buffers))
        plans = self._plan([buffer for buffer in proofs if not is_registered_with_a_device(buffer)])
        spare = self._disk.spare()
        fitting = []
        for plan in plans:
            spare -= plan.size + PAGE
            if spare >= 0:
                fitting.append(plan)
        moved = self._carry_out(fitting)
        if len(fitting) < len(plans):
            raise NoDisk(f"the disk of {self._disk.folder} is down to a tenth free")
        return [buffer for buffer in buffers if buffer not in moved]

    def _plan(self, buffers: list[Buffer]) -> list[_Plan]:
        """Share the buffers out among files. Those of one holder and size are likely to be freed together."""
        plans: list[_Plan] = []
        open_plans: dict[str, _Plan] = {}
        extent_bytes = self.extent_bytes
        for buffer in sorted(buffers, key=lambda buffer: buffer.size.bit_length()):
            if self._mappings > _MOST_MAPPINGS_SHARE * self._most_mappings:
                raise NoDisk("the process has half of the mappings that vm.max_map_count allows")
            if buffer.size >= _LEAST_IN_PLACE_BYTES and self._mappings < _IN_PLACE_SHARE * self._most_mappings:
                plans.append(_Plan.in_place(buffer))
                self._mappings += 2
            elif self._may_pack:
                plan = open_plans.get(buffer.holder)
                if plan is None or plan.size >= extent_bytes:
                    plan = _Plan(is_in_place=False)
                    open_plans[buffer.holder] = plan
                    plans.append(plan)
                    self._mappings += 1
                plan.pack(buffer)
        return plans

    def _carry_out(self, plans: list[_Plan]) -> set[Buffer]:
        if not plans:
            return set()
        os.makedirs(self._disk.folder, exist_ok=True)
        with contextlib.ExitStack() as stack:
            written = []
            for plan in plans:
                file = stack.enter_context(tempfile.TemporaryFile(dir=self._disk.folder, buffering=0))
                stack.callback(_drop_cache, file)  # or its pages would stay charged to the container
                if _write(file, plan):
                    _drop_cache(file)  # which starts the writing back, so that the files go to the disk side by side
                    written.append((plan, file))
            mapped = []
            for plan, file in written:
                os.fdatasync(file.fileno())  # a full or failing disk may tell only now
                holder = next(iter(plan.offsets)).holder
                mapped.append((plan, Extent(holder, file.fileno(), plan.size)))
            moved = _switch(mapped)
        for buffer in moved:
            self.moved[buffer.holder] += buffer.size
        return moved


def _references_to(buffers: list[Buffer]) -> References:
    keys = {key_of(member) for buffer in buffers for member in buffer.members.values()}
    return References(chain.from_iterable(buffer.places for buffer in buffers), keys)


def _prove(buffers: list[Buffer], references: References) -> tuple[dict[Buffer, dict[int, int]], list[int]]:
    """Return the proof of each buffer that has one, and the references that the proofs count on."""
    try:
        found = list(references.scan())
    except RuntimeError:  # another thread has changed a container
        return {}, []
    counts = Counter(found)
    proofs = {buffer: buffer.proof(counts) for buffer in buffers}
    return {buffer: proof for buffer, proof in proofs.items() if proof is not None}, found


def _write(file: IO[bytes], plan: _Plan) -> bool:
    """Write a plan's file. Return False if another thread has freed one of its buffers meanwhile."""
    pieces = list(plan.pieces())
    done = 0
    while done < len(pieces):
        try:
            count = os.writev(file.fileno(), pieces[done : done + _MOST_PIECES])
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
            return False
        while done < len(pieces) and count >= pieces[done].nbytes:
            count -= pieces[done].nbytes
            done += 1
        if count:
            pieces[done] = pieces[done][count:]
    return True


def _drop_cache(file: IO[bytes]) -> None:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _switch(mapped: list[tuple[_Plan, Extent]]) -> set[Buffer]:
    """Have each buffer use its copy in an extent, unless it has changed or come into use. Return those that do."""
    buffers = [buffer for plan, _ in mapped for buffer in plan.offsets]
    references = _references_to(buffers)
    proofs, found = _prove(buffers, references)
    switches: dict[Buffer, Transaction] = {}
    to_free: dict[Buffer, Callable[[], object]] = {}
    for plan, extent in mapped:
        lifeline = extent.as_storage()
        for buffer in plan.offsets.keys() & proofs.keys():
            switch = Transaction()
            switch.expect_words(proofs[buffer])
            if plan.is_in_place:
                _map_in_place(switch, buffer, extent, buffer.address - plan.offsets[buffer])
                switch.call(setattr, extent, "free_original", _hand_over(switch, buffer, extent, lifeline))
            else:
                _point_to_copy(switch, buffer, extent.address + plan.offsets[buffer])
                to_free[buffer] = _hand_over(switch, buffer, extent, lifeline)
            switches[buffer] = switch

    everything = Transaction()
    # A thread that takes an object out of its container, and then works on it, leaves its count as it was.
    everything.expect(found, list, references.scan())
    gave_up = everything.include(list(switches.values()))
    for plan, extent in mapped:
        if not plan.is_in_place:  # later, this would undo a thread's write
            everything.call(native.advise, extent.address, extent.size, mmap.MADV_DONTNEED)
    with contextlib.suppress(RuntimeError):  # another thread has changed a container, and nothing has been switched
        everything.run()
    moved = {buffer for buffer, has_given_up in zip(switches, gave_up, strict=False) if not has_given_up}
    for buffer in moved & to_free.keys():
        to_free[buffer]()
    return moved


def _map_in_place(switch: Transaction, buffer: Buffer, extent: Extent, first_page: int) -> None:
    size = extent.size
    switch.expect(0, native.compare, first_page, extent.address, size)
    switch.call(native.advise, extent.address, size, mmap.MADV_DONTNEED)
    switch.expect(first_page, native.move_mapping, extent.address, size, size, native.MREMAP_TO_ADDRESS, first_page)
    switch.call(setattr, extent, "address", first_page)
    switch.call(setattr, extent, "readable", range(buffer.address, buffer.address + buffer.size))


def _point_to_copy(switch: Transaction, buffer: Buffer, copy: int) -> None:
    switch.expect(0, native.compare, buffer.address, copy, buffer.size)
    switch.write_words({word: pointer + copy - buffer.address for word, pointer in buffer.pointers().items()})


def _hand_over(
    switch: Transaction, buffer: Buffer, extent: Extent, lifeline: torch.UntypedStorage
) -> Callable[[], object]:
    """Have a buffer's owner keep the extent alive, and not its allocation. Return what frees that allocation."""
    owner = buffer.members[buffer.owner]
    marks = layout.marks()
    if not issubclass(type(owner), torch.UntypedStorage):
        switch.call(native.add_reference, extent)
        switch.call(native.add_reference, extent.capsule)
        switch.write_words({id(owner) + layout.ARRAY_HANDLER: id(extent.capsule)})
        return partial(marks.free_array, buffer.address, buffer.size)
    # The owner and a slice of the lifeline trade their deleters.
    heir = lifeline[0:1]
    from_owner = {layout.STORAGE_DELETER: marks.usual_deleter, layout.STORAGE_CONTEXT: buffer.address}
    words = {}
    for offset, word in from_owner.items():
        words[internals.storage_id(owner) + offset] = word_at(internals.storage_id(heir) + offset)
        words[internals.storage_id(heir) + offset] = word
    switch.write_words(words)
    return [heir].clear
