"""This rank's host memory, and the limits that it is heading for."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.liveness import pid_namespace
from guardtrain.common.sizes import KIB, MIB
from guardtrain.sensing import heap, pacing, spilled
from guardtrain.sensing.limits import SLURM, LimitScope, find_scopes, mapped_under, read_ulimits, ulimit_scopes
from guardtrain.sensing.node import Peer
from guardtrain.sensing.pacing import LARGE_MOVE, Pacer
from guardtrain.sensing.process import GONE, PAGE, OwnUsage, SandboxFiles, open_process, own_usage
from guardtrain.sensing.workers import Workers, child_processes

SHM = "/dev/shm"
PYTHON_BLOCK_BYTES = 64  # the usual size of the small blocks that Python takes from arenas of its own
_NEW_PEAK_BYTES = 4 * MIB  # a peak that is less far above the last one is not worth a reading
_FILLING_SHARE = 1 / 128  # descriptors or /dev/shm are busy if they lose this much of their room between two readings


def descriptor_limit() -> float:
    """Return how many files this process may have open."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else math.inf


def shm_usage() -> tuple[int, float]:
    """Return the bytes that anyone uses in /dev/shm, and its size."""
    try:
        stats = os.statvfs(SHM)
    except (OSError, AttributeError):
        return 0, math.inf
    used = (stats.f_blocks - stats.f_bavail) * stats.f_frsize
    size = stats.f_blocks * stats.f_frsize
    return used, size or math.inf


class Bound(NamedTuple):
    """What one scope means for this rank.

    Attributes:
        limit: The rank's `used` plus the room left in the scope. It is below `used` once the limit is passed.
        sharers: The other ranks in the scope.
    """

    scope: LimitScope
    limit: float
    sharers: list[Peer]


class HostSensor:
    """Holds the latest readings of the host, in bytes. `read` takes the cheap ones each time, and others when due.

    Attributes:
        used: What the kernel cannot reclaim: anonymous and shared memory, workers counted once.
        workers: The part of `used` that the `children` add.
        spilled: The bytes in spill files.
        relief: How much `used` has fallen by this run's spills and its resume's, for as long as their files last.
        peak_rss: The highest RSS so far, or 0 if the system does not tell.
        limit: `used` plus the room left in the tightest scope. An unenforced scope counts only until it is passed.
        sharers: The other ranks in that `scope`.
        sharers_used: Their anonymous memory, or None if there are none or one cannot be read.
        other_bound: The tightest enforced bound, if `scope` is not enforced; or else an unenforced one that is passed.
        ulimits: The limits on mapped memory that are set.
        asks_malloc: Whether `allocated` has malloc's own account to go by.
    """

    def __init__(self, local_ranks: int = 1, faults: Faults | None = None) -> None:
        self._isolate = (faults or Faults()).isolate  # so that one reading's failure need not cost the others
        self._scopes = find_scopes()
        self._peers = [Peer()] * (local_ranks - 1)
        self._process = open_process(os.getpid())
        self.children = Workers(self._process)

        self.used = 0
        self.rss = 0
        self.anonymous = 0
        self.workers = 0
        self.spilled = 0
        self.relief = spilled.of_holder(spilled.RESTORED)
        self._left_in_workers = 0

        self._detail_pacer = Pacer(pacing.DETAIL)
        self.shared = 0
        self.peak_rss = 0
        self.threads = 0
        self.descriptors = 0
        self.shm_used = 0
        self.shm_limit = math.inf
        self.ulimits: dict[str, int] = {}
        # Usage beyond either of these tells of a new peak.
        self._most_maxrss_kib = 0.0
        self._most_page_faults = 0.0

        self._limit_pacer = Pacer(pacing.LIMIT)
        self.limit = math.inf
        self.descriptor_limit = math.inf
        self.scope = self._scopes[-1]
        self.sharers = self._peers
        self.sharers_used: int | None = None
        self.other_bound: Bound | None = None

        self._free_pacer = Pacer(pacing.FREE_SPACE)
        self._free: int | None = None
        self._otherwise_absent = 0.0
        self.asks_malloc = False

    def read(self, *, exact: bool = False) -> None:
        """Take a full reading. An `exact` one leaves nothing to a budget, and is slow."""
        now = pacing.now()
        self.rss, self.anonymous = self._process.resident()
        if exact or self._detail_pacer.is_due(now, self.rss):
            self._isolate(Feature.HOST_DETAIL, self._read_detail)
        else:
            usage = own_usage()
            if usage.ru_maxrss > self._most_maxrss_kib or usage.ru_minflt > self._most_page_faults:
                self._isolate(Feature.HOST_DETAIL, self.read_peak)
        own = self.anonymous + self.shared
        if child_processes() or self.children.known:
            added = self._isolate(Feature.WORKERS, self.children.read, now, self.anonymous, own, exact=exact)
            self.workers = added or 0
        self.used = own + self.workers
        if self.relief or self._left_in_workers:
            self._follow_relief()
        self.spilled = spilled.total()
        if exact or self._limit_pacer.is_due(now, self.used, scale=self.limit - self.used):
            self._isolate(Feature.HOST_LIMIT, self._read_limit)

    def read_own(self, usage: OwnUsage) -> float:
        """Take only the readings of a calm step. Return `used`, or infinity if a full reading is needed."""
        rss, anonymous = self._process.resident()
        has_peaked = usage.ru_maxrss > self._most_maxrss_kib or usage.ru_minflt > self._most_page_faults
        has_moved = abs(rss - self._detail_pacer.gauge) > LARGE_MOVE
        if has_peaked or has_moved or len(child_processes()) != len(self.children.known):
            return math.inf
        self.rss = rss
        self.anonymous = anonymous
        self.used = anonymous + self.shared + self.workers
        return self.used

    @contextlib.contextmanager
    def spilling(self) -> Iterator[None]:
        """Count what a spill within the context gives back as `relief`."""
        self.read(exact=True)
        used = self.used
        on_disk = self.spilled
        workers = self.children.by_process()
        yield
        self.read(exact=True)
        self.children.note_spill(workers)
        self._left_in_workers = self.children.left_by_spills
        self.relief += max(0, min(used - self.used, self.spilled - on_disk))

    def spilled_and_freed(self) -> int:
        """Return the bytes of the spill files that have gone since the last reading."""
        return max(0, self.spilled - spilled.total())

    def used_now(self) -> int | None:
        """Return `used` with this process's anonymous memory read anew. It changes nothing, so any thread may call."""
        if isinstance(self._process, SandboxFiles):  # whose first reading is slow
            return None
        with contextlib.suppress(*GONE), contextlib.closing(open_process(os.getpid())) as process:
            return process.resident()[1] + self.shared + self.workers
        return None

    def as_peer(self, rank: int) -> Peer:
        """Describe this rank to the others on its node."""
        cgroups = [scope.cgroup for scope in self._scopes if scope.cgroup]
        return Peer(rank, os.getpid(), pid_namespace(), cgroups)

    def share_node_with(self, peers: list[Peer]) -> None:
        """Note the other ranks on this node."""
        self._peers = peers
        self._limit_pacer.make_due()

    def read_peak(self) -> None:
        """Read the peak, and note which cheap figures will tell of the next, since it has to be seen in its step."""
        usage = own_usage()
        self.shared, self.peak_rss = self._process.detail()
        self._most_maxrss_kib = usage.ru_maxrss + _NEW_PEAK_BYTES / KIB
        # That counter may stand at the peak of the program that started this one. Then only page faults tell.
        is_own = 0 < usage.ru_maxrss * KIB <= self.peak_rss + _NEW_PEAK_BYTES
        self._most_page_faults = math.inf if is_own else usage.ru_minflt + LARGE_MOVE / PAGE

    def allocated(self) -> int:
        """Return the bytes that this process has asked for and not freed, touched or not.

        Only changes in that figure mean anything. It is far quieter than `used`, which malloc's holes move. Without
        malloc's account it is this process's part of `used`, read anew, since callers compare it within one step.
        """
        mapped = self._process.mapped()
        free = self._ask_for_free_space()
        in_use = heap.in_use()
        if mapped is not None and free is not None:
            private = mapped[1] - free
        elif in_use is not None:
            private = in_use + PYTHON_BLOCK_BYTES * sys.getallocatedblocks()
        else:
            return self._process.resident()[1] + self.shared
        self._isolate(Feature.HOST_DETAIL, self._read_detail)
        self.asks_malloc = True
        return private + self.shared

    def resident_free_space(self, *, may_be_old: bool = False) -> int:
        """Return a low estimate of the part of `used` that malloc keeps and nothing uses."""
        if not may_be_old or self._free_pacer.is_due(pacing.now(), self.anonymous, scale=self.anonymous):
            self._ask_for_free_space()
        mapped = self._process.mapped()
        if mapped is None or self._free is None:
            return 0
        # What a trim has given back is still free space to malloc. It shows as more memory that is mapped but absent.
        absent = mapped[1] - self._process.resident()[1]
        trimmed = min(self._free, max(0, absent - self._otherwise_absent))
        self._otherwise_absent = absent - trimmed
        return int(self._free - trimmed)

    def address_space(self) -> int | None:
        """Return the sum of all address space and its private part, which moves whenever anything is mapped."""
        mapped = self._process.mapped()
        return None if mapped is None else sum(mapped)

    def mapped_and_limit(self, ulimit: str) -> tuple[int, float]:
        """Return the figure that a ulimit bounds, and that limit."""
        return mapped_under(ulimit, self._process), self.ulimits.get(ulimit, math.inf)

    def close(self) -> None:
        """Close the files that are kept open for reading."""
        self.children.close()
        self._process.close()

    def _follow_relief(self) -> None:
        """Add what workers that have ended had kept of spilled pages, and take off the files that have gone."""
        left = self.children.left_by_spills
        relief = self.relief + self._left_in_workers - left - self.spilled_and_freed()
        self.relief = max(0, min(relief, spilled.total()))
        self._left_in_workers = left

    def _ask_for_free_space(self) -> int | None:
        """Ask malloc for its free space, and keep the answer, since asking is slow on a fragmented heap."""
        self._free_pacer.begin(self.anonymous)
        self._free = heap.free_space()
        self._free_pacer.end()
        return self._free

    def _read_detail(self) -> None:
        self._detail_pacer.begin(self.rss)
        self.read_peak()
        ulimits = read_ulimits()
        if ulimits != self.ulimits:
            self.ulimits = ulimits
            self._limit_pacer.make_due()
        descriptors_before = self.descriptors
        threads_before = self.threads
        shm_before = self.shm_used
        self.descriptors = self._process.descriptors()
        self.threads = self._process.threads()
        self.shm_used, self.shm_limit = shm_usage()
        # Either may have little room, as in a container's 64 MiB of /dev/shm.
        descriptor_room = self.descriptor_limit - self.descriptors
        are_descriptors_filling = self.descriptors - descriptors_before > _FILLING_SHARE * descriptor_room
        is_shm_filling = self.shm_used - shm_before > _FILLING_SHARE * (self.shm_limit - self.shm_used)
        self._detail_pacer.end(moved=are_descriptors_filling or is_shm_filling or self.threads > threads_before)

    def _read_limit(self) -> None:
        self._limit_pacer.begin(self.used)
        scopes = [*ulimit_scopes(self.ulimits, self._process), *self._scopes]
        bounds = sorted(map(self._read_bound, scopes), key=attrgetter("limit"))
        ruling, self.other_bound = _ruling_and_other(bounds, self.used)
        self.scope = ruling.scope
        self.sharers = ruling.sharers
        self.sharers_used = _anonymous_of(ruling.sharers)
        self.limit = max(self.used, ruling.limit)
        self.descriptor_limit = descriptor_limit()
        self._limit_pacer.end()

    def _read_bound(self, scope: LimitScope) -> Bound:
        used = self._used_on_node() if scope.name == SLURM else self.used
        sharers = [] if scope.is_own else [peer for peer in self._peers if peer.is_in(scope.cgroup)]
        return Bound(scope, self.used + scope.room(used), sharers)

    def _used_on_node(self) -> int:
        """Add up the node's ranks. Their workers are taken to be like this rank's, and so is an unreadable rank."""
        total = self.used
        for peer in self._peers:
            size = peer.anonymous()
            total += size + self.workers if size else self.used
        return total


def _anonymous_of(peers: list[Peer]) -> int | None:
    sizes = [peer.anonymous() for peer in peers]
    return sum(filter(None, sizes)) if sizes and None not in sizes else None


def _ruling_and_other(bounds: list[Bound], used: int) -> tuple[Bound, Bound | None]:
    """Return the bound that counts as the limit, and `HostSensor.other_bound`. The tightest bound comes first."""
    tightest = bounds[0]
    if tightest.scope.is_enforced:
        return tightest, None
    enforced = next(bound for bound in bounds if bound.scope.is_enforced)
    if tightest.limit > used:
        return tightest, enforced
    # The job lives on beyond that bound. With no room left for good, nothing more would be diagnosed or saved.
    return enforced, tightest
