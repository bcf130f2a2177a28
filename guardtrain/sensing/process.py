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

from guardtrain.sensing import pacing


class OwnUsage(Protocol):
    """This process's count of page faults, and its highest RSS in KiB; 0 where unknown."""

    @property
    def ru_minflt(self) -> int: ...

    @property
    def ru_maxrss(self) -> int: ...


own_usage: Callable[[], OwnUsage]
if sys.platform == "linux":
    import resource

    own_usage = functools.partial(resource.getrusage, resource.RUSAGE_SELF)
else:
    own_usage = functools.partial(SimpleNamespace, ru_minflt=0, ru_maxrss=0)

PROC = "/proc"
USE_PROC = sys.platform == "linux" and os.path.exists("/proc/self/statm")
GONE = (OSError, psutil.Error, IndexError)  # what reading a process that has ended raises
PAGE = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096

_NUMBER = re.compile(rb"\d+")
_MAPPING = re.compile(rb"^[0-9a-f]+-(?:\S+ +){4}\d+ *([^\n]*).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S)
_SHARED_PATHS = (b"/dev/shm/", b"/dev/zero", b"/memfd:")
_SANDBOX_LEAST_MOVE = 256 * PAGE  # of RSS, for the mapped files to be worth reading again


def kib_field(text: bytes, name: bytes) -> int | None:
    """Return the bytes of a ``Name:  123 kB`` line in a /proc file."""
    start = text.find(b"\n" + name + b":")
    match = _NUMBER.search(text, start) if start >= 0 else None
    return int(match[0]) * 1024 if match else None


class ProcessMemory(Protocol):
    """Reads one process's memory, in bytes."""

    def resident(self) -> tuple[int, int]:
        """Return RSS, and its anonymous part. This is cheap enough for every batch."""

    def detail(self) -> tuple[int, int]:
        """Return the resident shared memory, and the highest RSS so far. Either is 0 where it is unknown."""

    def mapped(self) -> tuple[int, int] | None:
        """Return all address space, and its private writable part, touched or not."""

    def proportional(self) -> int:
        """Return the unreclaimable memory, with pages that others share counted in part or not at all. This is slow."""

    def lent(self, used: int) -> int:
        """Return the part of `used` that the children's `proportional` counts too."""

    def faulted(self) -> float:
        """Return the bytes of all page faults, which no copying can exceed, or infinity if they are unknown."""

    def descriptors(self) -> int:
        """Count the open files."""

    def threads(self) -> int:
        """Count the threads."""

    def close(self) -> None:
        """Close what has been kept open."""


class ProcFiles:
    """Reads a process's memory from /proc. It keeps statm open, which makes `resident` take 2 µs."""

    def __init__(self, pid: int) -> None:
        self._folder = f"{PROC}/{pid}"
        self._statm = os.open(f"{self._folder}/statm", os.O_RDONLY)
        self._text = b"-"
        self._resident = (0, 0)

    def resident(self) -> tuple[int, int]:
        text = os.pread(self._statm, 128, 0)
        if text != self._text:
            fields = text.split()
            rss = int(fields[1])
            self._text = text
            self._resident = (rss * PAGE, (rss - int(fields[2])) * PAGE)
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
        fields_after_name = self._read("stat").rpartition(b")")[2].split()
        minor_faults = int(fields_after_name[7])
        return minor_faults * PAGE or math.inf  # a sandbox may not count them, and then says 0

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
    """Reads a process's memory under gVisor, whose statm has only totals. The slow smaps tells mapped files apart."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._pacer = pacing.Pacer(pacing.SANDBOX_FILES)
        self._not_anonymous = 0
        self._shared = 0

    def resident(self) -> tuple[int, int]:
        rss = super().resident()[0]
        if abs(rss - self._pacer.gauge) > _SANDBOX_LEAST_MOVE and pacing.now() >= self._pacer.due_at:
            self._read_mappings(rss)
        return rss, max(0, rss - self._not_anonymous)

    def detail(self) -> tuple[int, int]:
        return self._shared, super().detail()[1]

    def mapped(self) -> tuple[int, int] | None:
        status = self._read("status")
        everything = kib_field(status, b"VmSize")
        private = kib_field(status, b"VmData")
        return (everything, private) if everything and private else None

    def _read_mappings(self, rss: int) -> None:
        self._pacer.begin(rss)
        before = self._not_anonymous
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/smaps", "rb") as smaps:
            sizes = [(path, 1024 * (int(size) - int(own))) for path, size, own in _MAPPING.findall(smaps.read())]
            self._not_anonymous = sum(size for _, size in sizes)
            self._shared = sum(size for path, size in sizes if path.startswith(_SHARED_PATHS))
        self._pacer.end(moved=abs(self._not_anonymous - before) > _SANDBOX_LEAST_MOVE)


class Portable:
    """Reads a process's memory through psutil, where there is no /proc."""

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
    """Return the numbers of this process's descriptors (``fd``) or threads (``task``), or none without /proc."""
    return frozenset(os.listdir(f"/proc/self/{folder}") if USE_PROC else ())


def file_mappings() -> list[range]:
    """Return the addresses at which files are mapped. Their pages are no part of `used` until they are written to."""
    if not USE_PROC:
        return []
    mappings = []
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, *_, path = line.split(maxsplit=5)
            if path.startswith(b"/") and not path.startswith(_SHARED_PATHS):
                start, stop = addresses.split(b"-")
                mappings.append(range(int(start, 16), int(stop, 16)))
    return mappings


def open_process(pid: int) -> ProcessMemory:
    """Return the reader of a process's memory that suits this system."""
    if not USE_PROC:
        return Portable(pid)
    if _is_sandboxed(PROC):
        return SandboxFiles(pid)
    return ProcFiles(pid)


@functools.cache
def _is_sandboxed(proc: str) -> bool:
    with open(f"{proc}/self/statm", "rb") as statm:
        return not any(map(int, statm.read().split()[2:]))
