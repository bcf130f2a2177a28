"""A model of torch's native CUDA allocator, with the rules by which it picks, splits and gives back memory.

It knows only the free blocks, so a caller keeps each `Block` until it frees it. The sizes are torch's defaults, from
c10/core/AllocatorConfig.h. tests/gpu/test_allocator_model.py holds the model to the real allocator.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from guardtrain.common.sizes import MIB

_ALIGNMENT = 512
_LARGEST_SMALL_BLOCK = MIB  # small and large blocks never share a segment
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_LEAST_OWN_SEGMENT = 10 * MIB  # a block of this size gets a segment to itself, in units of `_SMALL_SEGMENT`
_ENDLESS = 2**60  # the address space at the end of an expandable segment


class NoRoom(Exception):
    """The real allocator would raise its out-of-memory error."""


class Block(NamedTuple):
    """A block that is in use."""

    pool: "_Pool"
    address: int
    size: int


class AllocatorModel:
    """The allocator's state on one device, outside the private pools of CUDA graphs.

    Args:
        segments: Those of a snapshot, in the order of their addresses.
        capacity: The most that they can be together.
        max_split_size: The user's ``max_split_size_mb``, in bytes.

    Attributes:
        is_expandable: Whether the allocator has expandable segments.
    """

    def __init__(
        self, segments: Iterable[Mapping[str, Any]], *, capacity: float, max_split_size: float = math.inf
    ) -> None:
        self._at_start: list[tuple[Mapping[str, Any], _Pool, int]] = []  # each segment, its pool and its offset
        self._spare = capacity
        self._max_split_size = max_split_size
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self.is_expandable = False
        for segment in segments:
            self._add_segment(segment)

    def block_at(self, address: int) -> Block | None:
        """Return the block that was in use at this real address at the start, if there was one."""
        index = bisect_right(self._at_start, address, key=lambda known: known[0]["address"]) - 1
        if index < 0:
            return None
        segment, pool, offset = self._at_start[index]
        place = bisect_right(segment["blocks"], address, key=lambda block: block["address"]) - 1
        block = segment["blocks"][place]
        is_in_use = block["address"] == address and block["state"] == "active_allocated"
        return Block(pool, address + offset, block["size"]) if is_in_use else None

    def allocate(self, requested: int, stream: int) -> Block:
        """Take a block. Raise `NoRoom` if there is none, even with the cache given back."""
        size = _round_up(requested, _ALIGNMENT)
        pool, address = self._find_room(size, stream)
        return pool.take(address, size)

    def keep(self, requested: int, stream: int, count: int) -> None:
        """Take that many blocks for good. Neighbours are taken together, so a large count costs little."""
        size = _round_up(requested, _ALIGNMENT)
        while count:
            pool, address = self._find_room(size, stream)
            together = min(count, pool.blocks_at(address, size))
            pool.take(address, together * size)
            count -= together

    def free(self, block: Block) -> None:
        """Put a block back into the cache."""
        block.pool.add_free(block.address, block.size)

    def _find_room(self, size: int, stream: int) -> tuple["_Pool", int]:
        pool = self._pool(stream, is_small=size <= _LARGEST_SMALL_BLOCK)
        address = pool.best_fit(size)
        if address is not None:
            return pool, address
        if pool.cost_of_growing(size) > self._spare:
            self._make_room(pool, size)
        cost = pool.cost_of_growing(size)
        if cost > self._spare:
            raise NoRoom
        self._spare -= cost
        return pool, pool.grow(size)

    def _make_room(self, pool: "_Pool", size: int) -> None:
        """Give back some of the blocks that are too large to split, or if those are not enough, the whole cache."""
        wanted = max(size, self._max_split_size)
        given_back = pool.give_back_unsplittable(wanted)
        self._spare += given_back
        if given_back < wanted or pool.cost_of_growing(size) > self._spare:
            self._spare += sum(other.give_back_cache() for other in self._pools.values())

    def _pool(self, stream: int, *, is_small: bool) -> "_Pool":
        if (stream, is_small) not in self._pools:
            kind = _ExpandablePool if self.is_expandable else _FixedPool
            self._pools[stream, is_small] = kind(is_small=is_small, max_split_size=self._max_split_size)
        return self._pools[stream, is_small]

    def _add_segment(self, segment: Mapping[str, Any]) -> None:
        self.is_expandable |= segment["is_expandable"]
        self._spare -= segment["total_size"]
        pool = self._pool(segment["stream"], is_small=segment["segment_type"] == "small")
        offset = pool.add_segment(segment["address"], segment["total_size"]) - segment["address"]
        self._at_start.append((segment, pool, offset))
        for block in segment["blocks"]:
            if block["state"] != "active_allocated":  # one that waits for another stream is free by the next step
                pool.add_free(block["address"] + offset, block["size"])


class _Pool:
    """The free blocks of one stream and one class of sizes. A subclass says how the pool grows and shrinks."""

    def __init__(self, *, is_small: bool, max_split_size: float) -> None:
        self._is_small = is_small
        self._max_split_size = max_split_size
        self._by_size: list[tuple[int, int]] = []  # each free block's size and address, in order
        self._size_at: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def add_segment(self, address: int, size: int) -> int:
        """Note a segment that is there already, and return its address in the model."""
        raise NotImplementedError

    def best_fit(self, size: int) -> int | None:
        """Return the address of the free block that would be chosen, or None if none will do."""
        raise NotImplementedError

    def cost_of_growing(self, size: int) -> int:
        """Return what `grow` takes from the driver."""
        raise NotImplementedError

    def grow(self, size: int) -> int:
        """Make a free block of at least that size, and return its address."""
        raise NotImplementedError

    def give_back_cache(self) -> int:
        """Give the driver all that it can take back, and return how much that is."""
        raise NotImplementedError

    def give_back_unsplittable(self, wanted: float) -> int:
        """Give back about that much in free blocks that are too large to split, and return how much it was."""
        if math.isinf(self._max_split_size):
            return 0
        unsplittable = [(found, address) for found, address in self._by_size if found >= self._max_split_size]
        large_enough = [(found, address) for found, address in unsplittable if found >= wanted]
        given_back = 0
        for _, address in large_enough[:1] or reversed(unsplittable):
            if given_back < wanted:
                given_back += self._remove_free(address)
        return given_back

    def blocks_at(self, address: int, size: int) -> int:
        """Return how many blocks of that size the free block at an address would give."""
        return 1 if size >= self._max_split_size else self._size_at[address] // size

    def take(self, address: int, size: int) -> Block:
        """Take the start of a free block, or all of it if the rest is not worth splitting off."""
        whole = self._remove_free(address)
        if not self._should_split(size, rest=whole - size):
            return Block(self, address, whole)
        self.add_free(address + size, whole - size)
        return Block(self, address, size)

    def add_free(self, address: int, size: int) -> None:
        """Add a free block, joined with its free neighbours."""
        if address + size in self._size_at:
            size += self._remove_free(address + size)
        if address in self._start_by_end:
            address = self._start_by_end[address]
            size += self._remove_free(address)
        insort(self._by_size, (size, address))
        self._size_at[address] = size
        self._start_by_end[address + size] = address

    def _remove_free(self, address: int) -> int:
        size = self._size_at.pop(address)
        del self._start_by_end[address + size]
        del self._by_size[bisect_left(self._by_size, (size, address))]
        return size

    def _should_split(self, size: int, *, rest: int) -> bool:
        return rest >= _ALIGNMENT


class _FixedPool(_Pool):
    """A pool whose segments keep the size that they were made with. That is torch's default."""

    def __init__(self, *, is_small: bool, max_split_size: float) -> None:
        super().__init__(is_small=is_small, max_split_size=max_split_size)
        self._segments: dict[int, int] = {}  # each one's size, by its address
        self._end = 0

    def add_segment(self, address: int, size: int) -> int:
        start = self._end + _ALIGNMENT  # the gap keeps blocks of two segments from being joined
        self._segments[start] = size
        self._end = start + size
        return start

    def best_fit(self, size: int) -> int | None:
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        found, address = self._by_size[index]
        too_large = self._max_split_size if size < self._max_split_size else size + _LARGE_SEGMENT
        return address if found < too_large else None

    def cost_of_growing(self, size: int) -> int:
        return segment_size_for(size)

    def grow(self, size: int) -> int:
        segment_size = self.cost_of_growing(size)
        address = self.add_segment(0, segment_size)
        self.add_free(address, segment_size)
        return address

    def give_back_cache(self) -> int:
        unused = [address for address, size in self._size_at.items() if self._segments.get(address) == size]
        return sum(map(self._remove_free, unused))

    def _should_split(self, size: int, *, rest: int) -> bool:
        if self._is_small:
            return rest >= _ALIGNMENT
        return size < self._max_split_size and rest > _LARGEST_SMALL_BLOCK


class _ExpandablePool(_Pool):
    """A pool that is one range of addresses, in which pages are mapped as they are needed."""

    def __init__(self, *, is_small: bool, max_split_size: float) -> None:
        super().__init__(is_small=is_small, max_split_size=math.inf)
        self._page = _SMALL_SEGMENT if is_small else _LARGE_SEGMENT
        self._base: int | None = None
        self._unmapped = {0: _ENDLESS}  # the size of each gap, by its address

    def add_segment(self, address: int, size: int) -> int:
        if self._base is None:
            self._base = address
        start = address - self._base
        end_so_far = max(self._unmapped)
        del self._unmapped[end_so_far]
        if start > end_so_far:
            self._unmapped[end_so_far] = start - end_so_far
        self._unmapped[start + size] = _ENDLESS
        return start

    def best_fit(self, size: int) -> int | None:
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        # A block that could be extended counts as that large, so that the range stays short.
        while index + 1 < len(self._by_size) and self._size_if_extended(index + 1) < self._size_if_extended(index):
            index += 1
        return self._by_size[index][1]

    def cost_of_growing(self, size: int) -> int:
        return sum(self._pages_to_map(size)[1].values())

    def grow(self, size: int) -> int:
        start, pages = self._pages_to_map(size)
        for address, mapped in pages.items():
            if rest := self._unmapped.pop(address) - mapped:
                self._unmapped[address + mapped] = rest
            self.add_free(address, mapped)
        return start

    def give_back_cache(self) -> int:
        given_back = 0
        for address, size in list(self._size_at.items()):
            first = _round_up(address, self._page)
            last = (address + size) // self._page * self._page
            if last <= first:
                continue
            self._remove_free(address)
            if first > address:
                self.add_free(address, first - address)
            if address + size > last:
                self.add_free(last, address + size - last)
            self._unmapped[first] = last - first
            given_back += last - first
        self._join_gaps()
        return given_back

    def _join_gaps(self) -> None:
        for address in sorted(self._unmapped, reverse=True):
            self._unmapped[address] += self._unmapped.pop(address + self._unmapped[address], 0)

    def _size_if_extended(self, index: int) -> int:
        size, address = self._by_size[index]
        return size + self._unmapped.get(address + size, 0)

    def _pages_to_map(self, size: int) -> tuple[int, dict[int, int]]:
        """Return the lowest address at which mapping pages makes room, and how much to map in each gap there."""
        for gap in sorted(self._unmapped):
            start = self._start_by_end.get(gap, gap)
            pages = {}
            end = gap
            while end < start + size and (end in self._unmapped or end in self._size_at):
                if end in self._unmapped:
                    pages[end] = min(self._unmapped[end], _round_up(start + size - end, self._page))
                end += pages.get(end) or self._size_at[end]
            if end >= start + size:
                return start, pages
        raise NoRoom


def segment_size_for(size: int) -> int:
    """Return the size of the segment that the allocator makes for a block of that size, unless it is expandable."""
    if size <= _LARGEST_SMALL_BLOCK:
        return _SMALL_SEGMENT
    return _LARGE_SEGMENT if size < _LEAST_OWN_SEGMENT else _round_up(size, _SMALL_SEGMENT)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
