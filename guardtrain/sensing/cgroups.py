"""The memory limits of this process's control group and of its ancestors, in v1 and v2."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63


@dataclass(frozen=True)
class _Files:
    """The names under which one version of cgroups keeps its figures."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: re.Pattern[str]


_STAT = "memory.stat"
_INHERITED = re.compile(r"^hierarchical_memory_limit (\d+)", re.M)
_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", re.compile(r"^total_(?:in)?active_file (\d+)", re.M))
# Above memory.high the kernel does not kill, but slows the job until it is as good as dead.
_V2 = _Files(
    ("memory.max", "memory.high"),
    "memory.current",
    re.compile(r"^(?:(?:in)?active_file|slab_reclaimable) (\d+)", re.M),
)


class CgroupLimit:
    """One limit of one group.

    Attributes:
        identity: A name that is the same for all processes in the group, wherever each has it mounted.
    """

    def __init__(self, folder: Path, name: str, files: _Files) -> None:
        self._folder = folder
        self._name = name
        self._files = files
        status = folder.stat()
        self.source = str(folder / name)
        self.identity = f"{status.st_dev}:{status.st_ino}"
        self.capacity = self._limit()

    def room(self, used: int) -> int:
        """Return the bytes that are left in the group. The limit is read again, since a pod can be resized."""
        cache = 0
        with contextlib.suppress(FileNotFoundError):  # as under gVisor
            cache = sum(map(int, self._files.reclaimable.findall(self._read(_STAT))))
        return self._limit() - max(0, int(self._read(self._files.usage)) - cache)

    def _limit(self) -> int:
        text = self._read(self._name).strip()
        if self._name == _STAT:
            text = "".join(_INHERITED.findall(text))
        return int(text) if text.isdigit() else UNLIMITED

    def _read(self, name: str) -> str:
        with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
            return file.read(16384).decode()


def find_limits(proc: Path) -> list[CgroupLimit]:
    """Return the limits that are set and can be read, the innermost first."""
    found: list[CgroupLimit] = []
    for folders, files in _hierarchies(proc):
        for folder, name in itertools.product(folders, files.limits):
            if limit := _limit_in(folder, name, files):
                found.append(limit)
        # v1 tells of an ancestor's limit even where that ancestor is not mounted.
        inherited = _limit_in(folders[-1], _STAT, files) if files is _V1 else None
        if inherited and all(inherited.capacity < limit.capacity for limit in found):
            found.append(inherited)
    return found


def _limit_in(folder: Path, name: str, files: _Files) -> CgroupLimit | None:
    with contextlib.suppress(OSError, ValueError):  # no memory controller here
        limit = CgroupLimit(folder, name, files)
        if limit.capacity < UNLIMITED:
            limit.room(0)  # the usage has to be readable too
            return limit
    return None


def _hierarchies(proc: Path) -> Iterator[tuple[list[Path], _Files]]:
    """Yield, for each mount, the folders of this process's memory cgroup and of its mounted ancestors."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "self/cgroup").read_text().splitlines()]
        mounts = (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for mount in filter(None, map(_parse_mount, mounts)):
        for membership in memberships:
            if len(membership) == 3 and mount.controller in membership[1].split(","):
                path = PurePosixPath(membership[2])
                # A container may see only its own group, under a path that names the host's.
                inside = path.relative_to(mount.root) if path.is_relative_to(mount.root) else PurePosixPath()
                yield [Path(mount.point, folder) for folder in (inside, *inside.parents)], mount.files


class _Mount(NamedTuple):
    """A mounted hierarchy of cgroups, which shows the group `root` in the folder `point`."""

    root: str
    point: str
    controller: str
    files: _Files


def _parse_mount(line: str) -> _Mount | None:
    """Parse a line of mountinfo. Return None unless it may have the memory controller."""
    before, _, after = line.partition(" - ")
    place = before.split()
    system = after.split()
    if len(place) < 5 or len(system) < 3:
        return None
    root = _unescape(place[3])
    point = _unescape(place[4])
    if system[0] == "cgroup2":
        return _Mount(root, point, controller="", files=_V2)
    if system[0] == "cgroup" and "memory" in system[2].split(","):
        return _Mount(root, point, controller="memory", files=_V1)
    return None


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
