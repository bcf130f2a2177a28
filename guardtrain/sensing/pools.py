"""The address space that libraries' own allocators, such as Arrow's, reserve at once and fill later.

malloc does not count it, and filling it looks like the first touch of an array. The kernel's flag tells them apart:
such allocators map with MAP_NORESERVE, and malloc maps no array in that way. The heaps of threads have the flag too.
"""

import ctypes
import mmap
import re
from collections.abc import Iterable

import numpy as np

from guardtrain.sensing import heap
from guardtrain.sensing.process import USE_PROC

_MAPPING = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) rw-p 0+ 00:00 ")


def resident_by_pool() -> dict[range, int]:
    """Return the resident bytes in each pool, by its range of addresses. This takes some 10 ms a GiB."""
    if not USE_PROC or heap.allocator_name() not in ("glibc", "tcmalloc"):  # the others map everything in this way
        return {}
    pools = {}
    mapping = None
    resident = 0
    # By the line, since the whole file has megabytes, which would show as a gain in this thread's heap.
    with open("/proc/self/smaps", "rb") as smaps:
        for line in smaps:
            if mapping is None:
                mapping = _MAPPING.match(line)
            elif line.startswith(b"Rss:"):
                resident = 1024 * int(line.split()[1])
            elif line.startswith(b"VmFlags:"):
                if b"nr" in line.split():
                    pools[range(int(mapping[1], 16), int(mapping[2], 16))] = resident
                mapping = None
    return pools


def resident_in(pools: Iterable[range]) -> int:
    """Return the resident bytes of some pools together. This is far quicker than `resident_by_pool`."""
    mincore = ctypes.CDLL(None).mincore
    pages = 0
    for pool in pools:
        flags = np.zeros(len(pool) // mmap.PAGESIZE, np.uint8)
        mincore(ctypes.c_void_p(pool.start), ctypes.c_size_t(len(pool)), ctypes.c_void_p(flags.ctypes.data))
        pages += int(np.count_nonzero(flags))
    return pages * mmap.PAGESIZE
