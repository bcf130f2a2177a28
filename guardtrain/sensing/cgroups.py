"""The memory limits of this process's control group and of its ancestors, in v1 and v2."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63


@dataclass(frozen=True)
class _Files:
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
        identity: The same for all processes in the group, wherever each has it mounted.
    """

    def __init__(self, folder: Path, name: str, files: _Files) -> None:
        self._folder, self._name, self._files = folder, name, files
        status = folder.stat()
        self.source, self.identity = str(folder / name), f"{status.st_dev}:{status.st_ino}"
        self.capacity = self._limit()

    def room(self, used: int) -> int:
        """The limit is read again, since a pod can be resized."""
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
    """Those that are set and can be read, the innermost first."""
    found: list[CgroupLimit] = []
    for folders, files in _hierarchies(proc):
        found += (each for folder in folders for name in files.limits for each in _limit_in(folder, name, files))
        if files is _V1:  # which tells of an ancestor's limit even where that ancestor is not mounted
            least = min((each.capacity for each in found), default=UNLIMITED)
            found += (each for each in _limit_in(folders[-1], _STAT, files) if each.capacity < least)
    return found


def _limit_in(folder: Path, name: str, files: _Files) -> Iterator[CgroupLimit]:
    with contextlib.suppress(OSError, ValueError):  # no memory controller here
        if (limit := CgroupLimit(folder, name, files)).capacity < UNLIMITED:
            limit.room(0)
            yield limit


def _hierarchies(proc: Path) -> Iterator[tuple[list[Path], _Files]]:
    """This process's memory cgroup, then its ancestors as far as they are mounted."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "self/cgroup").read_text().splitlines()]
        mounts = (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for mount in mounts:
        place, _, system = (part.split() for part in mount.partition(" - "))
        if len(place) < 5 or len(system) < 3:
            continue
        if system[0] == "cgroup2":
            files, controller = _V2, ""
        elif system[0] == "cgroup" and "memory" in system[2].split(","):
            files, controller = _V1, "memory"
        else:
            continue
        root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text) for text in place[3:5])
        for membership in memberships:
            if len(membership) == 3 and controller in membership[1].split(","):
                path = PurePosixPath(membership[2])
                # A container may see only its own group, under a path that names the host's.
                inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield [Path(point, folder) for folder in (inside, *inside.parents)], files
