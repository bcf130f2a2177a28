"""This rank's host memory, and the limits that it is heading for."""

import math
import os
import sys

from guardtrain.faults import Faults, Part
from guardtrain.sensors import heap, pace
from guardtrain.sensors.limits import find_scopes
from guardtrain.sensors.pace import Pace
from guardtrain.sensors.process import open_process
from guardtrain.sensors.workers import Workers, child_processes
from guardtrain.sizes import MIB

SHM = "/dev/shm"


def descriptor_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else math.inf


def shm_usage() -> tuple[int, float]:
    """Bytes used in /dev/shm by anyone, and its size."""
    try:
        stats = os.statvfs(SHM)
    except (OSError, AttributeError):
        return 0, math.inf
    return (stats.f_blocks - stats.f_bavail) * stats.f_frsize, stats.f_blocks * stats.f_frsize or math.inf


class HostSensor:
    """Holds the latest readings, in bytes. `read` takes the cheap ones each time, and the others on a time budget.

    Attributes:
        used: What the kernel cannot reclaim: anonymous and shared memory, workers counted once.
        limit: `used` plus the room left in the tightest scope.
        peak_rss: The highest RSS so far, or 0 if the system does not tell.
        heap_chunks: The free chunks that `allocated` last had malloc walk, or None if it could not ask malloc.
    """

    def __init__(self, local_ranks: int = 1, faults: Faults | None = None) -> None:
        self._attempt = (faults or Faults()).attempt  # so that one reading's failure need not cost the others
        self._scopes = find_scopes(local_ranks)
        self._process = open_process(os.getpid())
        self.children = Workers(self._process)
        self._detail_pace, self._limit_pace = Pace(share=0.001, busy_share=0.1), Pace(share=0.0005)
        self._detail_at = self._limit_at = 0
        self.used = self.rss = self.workers = self.shared = self.peak_rss = self.descriptors = self.shm_used = 0
        self.limit = self.shm_limit = self.descriptor_limit = math.inf
        self.scope = self._scopes[-1]
        self.heap_chunks: int | None = None

    def read(self, *, exact: bool = False) -> None:
        now = pace.now()
        self.rss, anonymous = self._process.resident()
        # A budget must not hide a fast change, so a large move forces the reading too.
        if exact or now >= self._detail_pace.due_at or abs(self.rss - self._detail_at) > 16 * MIB:
            self._attempt(Part.HOST_DETAIL, self._read_detail)
        own = anonymous + self.shared
        if child_processes() or self.children.known:
            self.workers = self._attempt(Part.WORKERS, self.children.read, now, anonymous, own, exact) or 0
        self.used = own + self.workers
        if exact or now >= self._limit_pace.due_at or abs(self.used - self._limit_at) > (self.limit - self.used) / 32:
            self._attempt(Part.HOST_LIMIT, self._read_limit)

    def allocated(self) -> int:
        """Bytes that this process has asked for and not freed, touched or not. Only changes in it mean anything.

        It is far quieter than `used`, which malloc's holes move. Without glibc it is `used`, less the workers.
        """
        mapped, free = self._process.mapped(), heap.free_space()
        if mapped is None or free is None:
            return self.used - self.workers
        self._attempt(Part.HOST_DETAIL, self._read_detail)
        free_bytes, self.heap_chunks = free
        return mapped[1] - free_bytes + self.shared

    def address_space(self) -> int | None:
        mapped = self._process.mapped()
        return None if mapped is None else sum(mapped)

    def close(self) -> None:
        self.children.close()
        self._process.close()

    def _read_detail(self) -> None:
        self._detail_pace.begin()
        self._detail_at = self.rss
        self.shared, self.peak_rss = self._process.detail()
        descriptors, shm_used = self.descriptors, self.shm_used
        self.descriptors = self._process.descriptors()
        self.shm_used, self.shm_limit = shm_usage()
        # Either may have little room, as in a container's 64 MiB of /dev/shm.
        is_filling = 128 * (self.descriptors - descriptors) > self.descriptor_limit - self.descriptors
        self._detail_pace.end(moved=is_filling or 128 * (self.shm_used - shm_used) > self.shm_limit - self.shm_used)

    def _read_limit(self) -> None:
        self._limit_pace.begin()
        self._limit_at = self.used
        rooms = [scope.room(self.used) for scope in self._scopes]
        room = min(rooms)
        self.scope = self._scopes[rooms.index(room)]
        self.limit = self.used + max(0, room)
        self.descriptor_limit = descriptor_limit()
        self._limit_pace.end()
