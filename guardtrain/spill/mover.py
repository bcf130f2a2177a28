"""Moving buffers into extents, in one of two ways.

- A large buffer stays *in place*: a file of its own is mapped over its whole pages, and no address changes. That takes
  two of the kernel's mappings for each buffer, of which a process may have some 65,000.
- The others are *packed*, many to a file, and their members are pointed there.

Either way the bytes are written and synced first, so a disk that fails costs nothing. Then one transaction checks that
the buffer is unchanged and still unused, and makes the switch.
"""

import contextlib
import math
import os
import tempfile
from collections import Counter
from typing import IO

from guardtrain.common.sizes import KIB, MIB
from guardtrain.sensing import heap, spilled
from guardtrain.sensing.process import PROC, open_process
from guardtrain.spill.buffers import Buffer, Proof, is_registered_with_a_device
from guardtrain.spill.disk import Disk, NoDisk
from guardtrain.spill.extents import Extent, forget_freed
from guardtrain.spill.native import PAGE
from guardtrain.spill.plans import Plan
from guardtrain.spill.switch import prove_unused, switch_over

_LEAST_IN_PLACE_BYTES = MIB  # a file for each smaller buffer would be slow
_LEAST_UNPACKED_BYTES = 256 * KIB  # but that is better than nothing, as far as a batch's open files allow
_IN_PLACE_SHARE = 1 / 8  # of the kernel's limit on mappings: beyond it, large buffers are packed too
_MOST_MAPPINGS_SHARE = 1 / 2  # of that limit: the rest is the program's
_SMALL_BYTES = 12 * KIB  # most of the hole that a larger buffer leaves in the heap is whole pages
_LEFT_FOR_A_STOP_BYTES = 12 * MIB  # and for one more batch
_LEAST_EXTENT_BYTES = 2 * MIB  # one buffer that lives on keeps its whole extent, so extents are small
_EXTENTS_A_DOUBLING = 512  # extents grow with the total, so that a terabyte takes some 6,000 mappings


class SpillEnds(Exception):
    """The rest of a spill is left undone, though nothing has failed."""


class Mover:
    """Moves the buffers of one spill.

    Args:
        may_pack: Whether a buffer's address may change.
        room, only_if_small: As in `Spill`.

    Attributes:
        moved: The bytes that have been moved, by holder.
    """

    def __init__(self, disk: Disk, *, may_pack: bool, room: float = math.inf, only_if_small: bool = False) -> None:
        self.moved: Counter[str] = Counter()
        self._disk = disk
        self._may_pack = may_pack
        self._most_anonymous = _anonymous_bytes() + room - _LEFT_FOR_A_STOP_BYTES
        self._only_if_small = only_if_small
        forget_freed()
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
            SpillEnds: If the first buffers are not small and have to be, or the spill is taking the last of the room.
        """
        are_large = sum(buffer.size for buffer in buffers) > _SMALL_BYTES * len(buffers)
        if self._only_if_small and are_large and not self.moved:
            raise SpillEnds
        if self.moved and _anonymous_bytes() > self._most_anonymous:
            heap.give_back()
            if _anonymous_bytes() > self._most_anonymous:
                raise SpillEnds
        proofs = prove_unused(buffers)
        plans = self._plan([buffer for buffer in proofs if not is_registered_with_a_device(buffer)])
        spare = self._disk.spare()
        fitting = []
        for plan in plans:
            spare -= plan.size + PAGE
            if spare >= 0:
                fitting.append(plan)
        moved = self._carry_out(fitting, proofs)
        if len(fitting) < len(plans):
            raise NoDisk(f"the disk of {self._disk.folder} has only a tenth of its space left")
        return [buffer for buffer in buffers if buffer not in moved]

    def _plan(self, buffers: list[Buffer]) -> list[Plan]:
        """Share the buffers out among files. Those of one holder and size are likely to be freed together."""
        plans: list[Plan] = []
        open_plans: dict[str, Plan] = {}
        extent_bytes = self.extent_bytes
        least_in_place = _LEAST_IN_PLACE_BYTES if self._may_pack else _LEAST_UNPACKED_BYTES
        for buffer in sorted(buffers, key=lambda buffer: buffer.size.bit_length()):
            if self._mappings > _MOST_MAPPINGS_SHARE * self._most_mappings:
                raise NoDisk("the process uses half of the mappings that vm.max_map_count allows")
            if buffer.size >= least_in_place and self._mappings < _IN_PLACE_SHARE * self._most_mappings:
                plans.append(Plan.in_place(buffer))
                self._mappings += 2
            elif self._may_pack:
                plan = open_plans.get(buffer.holder)
                if plan is None or plan.size >= extent_bytes:
                    plan = Plan(buffer.holder)
                    open_plans[buffer.holder] = plan
                    plans.append(plan)
                    self._mappings += 1
                plan.pack(buffer)
        return plans

    def _carry_out(self, plans: list[Plan], proofs: dict[Buffer, Proof]) -> set[Buffer]:
        if not plans:
            return set()
        os.makedirs(self._disk.folder, exist_ok=True)
        with contextlib.ExitStack() as stack:
            written = []
            for plan in plans:
                file = stack.enter_context(tempfile.TemporaryFile(dir=self._disk.folder, buffering=0))
                stack.callback(_drop_cache, file)  # or its pages would stay charged to the container
                if plan.write(file.fileno()):
                    _drop_cache(file)  # which starts the writing back, so that the files go to the disk side by side
                    written.append((plan, file))
            mapped = []
            for plan, file in written:
                os.fdatasync(file.fileno())  # a full or failing disk may tell only now
                mapped.append((plan, Extent(plan.holder, file.fileno(), plan.size)))
            moved = switch_over(mapped, proofs)
        for buffer in moved:
            self.moved[buffer.holder] += buffer.size
        return set(moved)


def _anonymous_bytes() -> int:
    with contextlib.closing(open_process(os.getpid())) as process:
        return process.resident()[1]


def _drop_cache(file: IO[bytes]) -> None:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
