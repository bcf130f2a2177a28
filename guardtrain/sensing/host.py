"""This rank's host memory, and the limits that it is heading for."""

import contextlib
import math
import os
import sys
from operator import attrgetter
from typing import NamedTuple

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.liveness import pid_namespace
from guardtrain.common.sizes import KIB, MIB
from guardtrain.sensing import heap, pace
from guardtrain.sensing.limits import SLURM, Scope, find_scopes, mapped_under, read_ulimits, ulimit_scopes
from guardtrain.sensing.node import Peer
from guardtrain.sensing.pace import Pace
from guardtrain.sensing.process import GONE, PAGE, SandboxFiles, Usage, open_process, own_usage
from guardtrain.sensing.workers import Workers, child_processes

SHM = "/dev/shm"
_LARGE_MOVE, _NEW_PEAK = 16 * MIB, 4 * MIB
_LEAST_MOVE, _MOVE_SHARE = 4 * MIB, 0.02  # of the process, before malloc is asked anew for the log
PYTHON_BLOCK_BYTES = 64  # a usual one of the small blocks that Python takes from arenas of its own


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


class Bound(NamedTuple):
    """What one scope means for this rank.

    Attributes:
        limit: The rank's `used` plus the room left in the scope. It is below `used` once the limit is passed.
        sharers: The other ranks in the scope.
    """

    scope: Scope
    limit: float
    sharers: list[Peer]


class HostSensor:
    """Holds the latest readings, in bytes. `read` takes the cheap ones each time, and the others on a time budget.

    Attributes:
        used: What the kernel cannot reclaim: anonymous and shared memory, workers counted once.
        limit: `used` plus the room left in the tightest scope. An unenforced one counts only until it is passed.
        sharers: The other ranks in that scope.
        other_bound: The tightest enforced one, if that scope is not enforced; or else an unenforced one that is passed.
        peak_rss: The highest RSS so far, or 0 if the system does not tell.
        ulimits: Those on mapped memory that are set.
        asks_malloc: Whether `allocated` has malloc's own account to go by.
    """

    def __init__(self, local_ranks: int = 1, faults: Faults | None = None) -> None:
        self._isolate = (faults or Faults()).isolate  # so that one reading's failure need not cost the others
        self._scopes, self._peers = find_scopes(), [Peer()] * (local_ranks - 1)
        self.sharers = self._peers
        self._process = open_process(os.getpid())
        self.children = Workers(self._process)
        self._detail_pace, self._limit_pace = Pace(share=0.001, busy_share=0.1), Pace(share=0.0005)
        self._detail_at = self._limit_at = 0
        self.used = self.rss = self.workers = self.shared = self.peak_rss = self.descriptors = self.shm_used = 0
        self.limit = self.shm_limit = self.descriptor_limit = math.inf
        self.scope = self._scopes[-1]
        self.other_bound: Bound | None = None
        self.ulimits: dict[str, int] = {}
        self._peaks_above = self._peaks_after = 0.0  # the highest RSS in KiB, and the count of page faults
        self._otherwise_absent = 0.0
        self._free: int | None = None
        self._free_pace, self._free_at = Pace(share=0.0001), 0
        self.asks_malloc, self.threads, self.anonymous = False, 0, 0

    def read(self, *, exact: bool = False) -> None:
        now = pace.now()
        self.rss, self.anonymous = self._process.resident()
        # A budget must not hide a fast change, so a large move forces the reading too.
        if exact or now >= self._detail_pace.due_at or abs(self.rss - self._detail_at) > _LARGE_MOVE:
            self._isolate(Feature.HOST_DETAIL, self._read_detail)
        elif (usage := own_usage()).ru_maxrss > self._peaks_above or usage.ru_minflt > self._peaks_after:
            self._isolate(Feature.HOST_DETAIL, self.read_peak)
        own = self.anonymous + self.shared
        if child_processes() or self.children.known:
            self.workers = self._isolate(Feature.WORKERS, self.children.read, now, self.anonymous, own, exact) or 0
        self.used = own + self.workers
        if exact or now >= self._limit_pace.due_at or abs(self.used - self._limit_at) > (self.limit - self.used) / 32:
            self._isolate(Feature.HOST_LIMIT, self._read_limit)

    def read_own(self, usage: Usage) -> float:
        """The cheap readings alone. Gives `used`, or infinity if they show that the others need a `read` too."""
        rss, anonymous = self._process.resident()
        if (
            usage.ru_maxrss > self._peaks_above
            or usage.ru_minflt > self._peaks_after
            or abs(rss - self._detail_at) > _LARGE_MOVE
            or len(child_processes()) != len(self.children.known)
        ):
            return math.inf
        self.rss, self.anonymous = rss, anonymous
        self.used = used = anonymous + self.shared + self.workers
        return used

    def used_now(self) -> int | None:
        """For another thread: this process's anonymous memory is read anew, and nothing here is changed."""
        if isinstance(self._process, SandboxFiles):  # whose first reading is slow
            return None
        with contextlib.suppress(*GONE), contextlib.closing(open_process(os.getpid())) as process:
            return process.resident()[1] + self.shared + self.workers
        return None

    def as_peer(self, rank: int) -> Peer:
        return Peer(rank, os.getpid(), pid_namespace(), [each.cgroup for each in self._scopes if each.cgroup])

    def share_node_with(self, peers: list[Peer]) -> None:
        self._peers, self._limit_pace.due_at = peers, 0.0

    def read_peak(self) -> None:
        """A peak has to be seen in its own step, so this notes which cheap figures will tell of the next."""
        usage = own_usage()
        self.shared, self.peak_rss = self._process.detail()
        self._peaks_above = usage.ru_maxrss + _NEW_PEAK / KIB
        # That counter may stand at the peak of the program that started this one. Then only page faults tell.
        is_own = 0 < usage.ru_maxrss * KIB <= self.peak_rss + _NEW_PEAK
        self._peaks_after = math.inf if is_own else usage.ru_minflt + _LARGE_MOVE / PAGE

    def allocated(self) -> int:
        """Bytes that this process has asked for and not freed, touched or not. Only changes in it mean anything.

        It is far quieter than `used`, which malloc's holes move. Without malloc's account it is this
        process's part of `used`.
        """
        mapped, free, in_use = self._process.mapped(), self._ask_for_free_space(), heap.in_use()
        if mapped is not None and free is not None:
            private = mapped[1] - free
        elif in_use is not None:
            private = in_use + PYTHON_BLOCK_BYTES * sys.getallocatedblocks()
        else:
            return self.used - self.workers
        self._isolate(Feature.HOST_DETAIL, self._read_detail)
        self.asks_malloc = True
        return private + self.shared

    def resident_free_space(self, *, may_be_old: bool = False) -> int:
        """The part of `used` that malloc keeps and nothing uses. It is an estimate, and errs low."""
        has_moved = abs(self.anonymous - self._free_at) > max(_LEAST_MOVE, _MOVE_SHARE * self.anonymous)
        stands = may_be_old and not has_moved and pace.now() < self._free_pace.due_at
        free = self._free if stands else self._ask_for_free_space()
        if (mapped := self._process.mapped()) is None or free is None:
            return 0
        # What a trim has given back is still free space to malloc. It shows as more memory that is mapped but absent.
        absent = mapped[1] - self._process.resident()[1]
        trimmed = min(free, max(0, absent - self._otherwise_absent))
        self._otherwise_absent = absent - trimmed
        return int(free - trimmed)

    def address_space(self) -> int | None:
        mapped = self._process.mapped()
        return None if mapped is None else sum(mapped)

    def mapped_and_limit(self, ulimit: str) -> tuple[int, float]:
        return mapped_under(ulimit, self._process), self.ulimits.get(ulimit, math.inf)

    def close(self) -> None:
        self.children.close()
        self._process.close()

    def _ask_for_free_space(self) -> int | None:
        """It is slow on a fragmented heap, so the answer is kept."""
        self._free_pace.begin()
        self._free, self._free_at = heap.free_space(), self.anonymous
        self._free_pace.end()
        return self._free

    def _read_detail(self) -> None:
        self._detail_pace.begin()
        self._detail_at = self.rss
        self.read_peak()
        if (ulimits := read_ulimits()) != self.ulimits:
            self.ulimits, self._limit_pace.due_at = ulimits, 0.0
        descriptors, shm_used = self.descriptors, self.shm_used
        self.descriptors, self.threads = self._process.descriptors(), self._process.threads()
        self.shm_used, self.shm_limit = shm_usage()
        # Either may have little room, as in a container's 64 MiB of /dev/shm.
        is_filling = 128 * (self.descriptors - descriptors) > self.descriptor_limit - self.descriptors
        self._detail_pace.end(moved=is_filling or 128 * (self.shm_used - shm_used) > self.shm_limit - self.shm_used)

    def _read_limit(self) -> None:
        self._limit_pace.begin()
        self._limit_at = self.used
        scopes = [*ulimit_scopes(self.ulimits, self._process), *self._scopes]
        bounds = sorted(map(self._read_bound, scopes), key=attrgetter("limit"))
        tightest = bounds[0]
        enforced = next(each for each in bounds if each.scope.is_enforced)
        if tightest is enforced:
            ruling, self.other_bound = enforced, None
        elif tightest.limit > self.used:
            ruling, self.other_bound = tightest, enforced
        else:
            # The job lives on beyond it. With no room left for good, nothing more would be diagnosed or saved.
            ruling, self.other_bound = enforced, tightest
        self.scope = ruling.scope
        self.sharers = ruling.sharers
        self.limit = max(self.used, ruling.limit)
        self.descriptor_limit = descriptor_limit()
        self._limit_pace.end()

    def _read_bound(self, scope: Scope) -> Bound:
        room = scope.room(self._used_on_node() if scope.name == SLURM else self.used)
        sharers = [] if scope.is_own else [each for each in self._peers if each.is_in(scope.cgroup)]
        return Bound(scope, self.used + room, sharers)

    def _used_on_node(self) -> int:
        """Another rank's workers are taken to be like this one's, and so is all of it if it cannot be read."""
        sizes = (each.anonymous() for each in self._peers)
        return self.used + sum(size + self.workers if size else self.used for size in sizes)
