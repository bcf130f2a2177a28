"""One process's memory: from /proc on Linux, and from psutil elsewhere."""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Protocol

import psutil

from guardtrain.sensing import pace


class Usage(Protocol):
    """This process's count of page faults, and its highest RSS in KiB; 0 where unknown."""

    @property
    def ru_minflt(self) -> int: ...

    @property
    def ru_maxrss(self) -> int: ...


own_usage: Callable[[], Usage]
if sys.platform == "linux":
    import resource

    own_usage = functools.partial(resource.getrusage, resource.RUSAGE_SELF)
else:
    own_usage = functools.partial(SimpleNamespace, ru_minflt=0, ru_maxrss=0)

PROC = "/proc"
USE_PROC = sys.platform == "linux" and os.path.exists("/proc/self/statm")
GONE = (OSError, psutil.Error, IndexError)  # what reading a process that has ended raises
PAGE = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096


def kib_field(text: bytes, name: bytes) -> int | None:
    """The bytes of a ``Name:  123 kB`` line in a /proc file."""
    start = text.find(b"\n" + name + b":")
    match = _NUMBER.search(text, start) if start >= 0 else None
    return int(match[0]) * 1024 if match else None


_NUMBER = re.compile(rb"\d+")
_MAPPING = re.compile(rb"^[0-9a-f]+-(?:\S+ +){4}\d+ *([^\n]*).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S)
SHARED_PATHS = (b"/dev/shm/", b"/dev/zero", b"/memfd:")
_PAGES_OF_NOTE = 256


class ProcessMemory(Protocol):
    def resident(self) -> tuple[int, int]:
        """RSS, and its anonymous part. Cheap enough for every batch."""

    def detail(self) -> tuple[int, int]:
        """Resident shared memory, and the highest RSS so far; 0 where unknown."""

    def mapped(self) -> tuple[int, int] | None:
        """All address space, and its private writable part, touched or not."""

    def proportional(self) -> int:
        """Unreclaimable memory, with pages that other processes share counted in part, or not at all. Slow."""

    def lent(self, used: int) -> int:
        """The part of `used` that its children's `proportional` counts too."""

    def faulted(self) -> float:
        """The bytes of all its page faults, which no copying can exceed; infinite if unknown."""

    def descriptors(self) -> int: ...

    def threads(self) -> int: ...

    def close(self) -> None: ...


class ProcFiles:
    def __init__(self, pid: int) -> None:
        self._folder = f"{PROC}/{pid}"
        self._statm = os.open(f"{self._folder}/statm", os.O_RDONLY)
        self._text, self._resident = b"-", (0, 0)

    def resident(self) -> tuple[int, int]:
        if (text := os.pread(self._statm, 128, 0)) != self._text:
            fields = text.split()
            rss = int(fields[1])
            self._text, self._resident = text, (rss * PAGE, (rss - int(fields[2])) * PAGE)
        return self._resident

    def detail(self) -> tuple[int, int]:
        status = self._read("status")
        return kib_field(status, b"RssShmem") or 0, kib_field(status, b"VmHWM") or 0

    def mapped(self) -> tuple[int, int] | None:
        fields = os.pread(self._statm, 128, 0).split()
        return int(fields[0]) * PAGE, int(fields[5]) * PAGE

    def proportional(self) -> int:
        rollup = self._read("smaps_rollup")
        anonymous = kib_field(rollup, b"Pss_Anon")
        if anonymous is None:  # before Linux 5.3
            return kib_field(rollup, b"Pss") or 0
        return anonymous + (kib_field(rollup, b"Pss_Shmem") or 0)

    def lent(self, used: int) -> int:
        return max(0, used - self.proportional())

    def faulted(self) -> float:
        # A sandbox may not count them, and then says 0.
        return int(self._read("stat").rpartition(b")")[2].split()[7]) * PAGE or math.inf

    def descriptors(self) -> int:
        # Since Linux 6.2 the folder's size is the count.
        return os.stat(f"{self._folder}/fd").st_size or len(os.listdir(f"{self._folder}/fd"))

    def threads(self) -> int:
        return os.stat(f"{self._folder}/task").st_nlink - 2

    def close(self) -> None:
        os.close(self._statm)

    def _read(self, name: str) -> bytes:
        descriptor = os.open(f"{self._folder}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 16384)
        finally:
            os.close(descriptor)


class SandboxFiles(ProcFiles):
    """gVisor's statm has only the totals. Mapped files are told apart by smaps, which is slow, so has a time budget."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._pace = pace.Pace(share=0.001, busy_share=0.05)
        self._not_anonymous = self._shared = self._rss_then = 0

    def resident(self) -> tuple[int, int]:
        rss = super().resident()[0]
        if abs(rss - self._rss_then) > _PAGES_OF_NOTE * PAGE and pace.now() >= self._pace.due_at:
            self._read_mappings(rss)
        return rss, max(0, rss - self._not_anonymous)

    def detail(self) -> tuple[int, int]:
        return self._shared, super().detail()[1]

    def mapped(self) -> tuple[int, int] | None:
        status = self._read("status")
        everything, private = kib_field(status, b"VmSize"), kib_field(status, b"VmData")
        return (everything, private) if everything and private else None

    def _read_mappings(self, rss: int) -> None:
        self._pace.begin()
        before, self._rss_then = self._not_anonymous, rss
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/smaps", "rb") as smaps:
            sizes = [(path, 1024 * (int(size) - int(own))) for path, size, own in _MAPPING.findall(smaps.read())]
            self._not_anonymous = sum(size for _, size in sizes)
            self._shared = sum(size for path, size in sizes if path.startswith(SHARED_PATHS))
        self._pace.end(moved=abs(self._not_anonymous - before) > _PAGES_OF_NOTE * PAGE)


class Portable:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    def resident(self) -> tuple[int, int]:
        info = self._process.memory_info()
        return info.rss, getattr(info, "private", info.rss - getattr(info, "shared", 0))

    def detail(self) -> tuple[int, int]:
        return 0, getattr(self._process.memory_info(), "peak_wset", 0)

    def mapped(self) -> tuple[int, int] | None:
        info = self._process.memory_info()
        return (info.vms, info.data) if hasattr(info, "data") else None

    def proportional(self) -> int:
        try:
            info = self._process.memory_full_info()
        except psutil.AccessDenied:  # macOS, where workers are spawned and so share little
            return self.resident()[1]
        return int(info.uss)

    def lent(self, used: int) -> int:
        return 0

    def faulted(self) -> float:
        return math.inf

    def descriptors(self) -> int:
        return self._process.num_fds() if hasattr(self._process, "num_fds") else 0

    def threads(self) -> int:
        return self._process.num_threads()

    def close(self) -> None:
        pass


def own_entries(folder: str) -> frozenset[str]:
    """This process's descriptors (``fd``) or threads (``task``), by number. Empty without /proc."""
    return frozenset(os.listdir(f"/proc/self/{folder}") if USE_PROC else ())


def open_process(pid: int) -> ProcessMemory:
    return (SandboxFiles if _is_sandboxed(PROC) else ProcFiles)(pid) if USE_PROC else Portable(pid)


@functools.cache
def _is_sandboxed(proc: str) -> bool:
    with open(f"{proc}/self/statm", "rb") as statm:
        return not any(map(int, statm.read().split()[2:]))
