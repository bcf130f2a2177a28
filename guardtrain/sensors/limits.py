"""The scopes that bound host memory: control groups and their ancestors, Slurm, ulimits, and the machine."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import psutil

from guardtrain.sensors import process
from guardtrain.sizes import MIB

PROC = Path("/proc")
ADDRESS_SPACE, DATA = "address-space (ulimit -v)", "data (ulimit -d)"
_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63


@dataclass(frozen=True)
class Scope:
    """A limit that this process shares with others, unless it `is_own`.

    Attributes:
        room: Gives the bytes left in the scope now, from what this rank uses.
    """

    name: str
    source: str
    capacity: int
    room: Callable[[int], int]
    is_own: bool = False


@dataclass(frozen=True)
class _CgroupFiles:
    limit: str
    usage: str
    reclaimable: re.Pattern[str]


_V1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", re.compile(r"^total_(?:in)?active_file (\d+)", re.M)
)
_V2 = _CgroupFiles("memory.max", "memory.current", re.compile(r"^(?:(?:in)?active_file|slab_reclaimable) (\d+)", re.M))


def find_scopes(local_ranks: int = 1) -> list[Scope]:
    """Every limit that is shared, the machine's last."""
    machine = Scope("machine", "physical memory", psutil.virtual_memory().total, _machine_room)
    return [*_cgroup_scopes(), *_slurm_scopes(os.environ, local_ranks), machine]


def read_ulimits() -> dict[str, int]:
    """Those that are set, of `ADDRESS_SPACE` and `DATA`. Only Linux enforces them on what malloc maps."""
    if sys.platform != "linux":
        return {}
    import resource

    soft = {ADDRESS_SPACE: resource.getrlimit(resource.RLIMIT_AS)[0], DATA: resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {name: size for name, size in soft.items() if 0 < size < _UNLIMITED}


def mapped_under(ulimit: str, memory: process.ProcessMemory) -> int:
    """The figure that it bounds."""
    everything, private = memory.mapped() or (0, 0)
    return everything if ulimit == ADDRESS_SPACE else private


def ulimit_scopes(ulimits: Mapping[str, int], memory: process.ProcessMemory) -> list[Scope]:
    def room(name: str, used: int) -> int:
        return ulimits[name] - mapped_under(name, memory)

    return [Scope(name, "this process's limits", size, partial(room, name), True) for name, size in ulimits.items()]


def _machine_room(used: int) -> int:
    if process.USE_PROC:
        with open("/proc/meminfo", "rb", buffering=0) as file:
            available = process.kib_field(file.read(256), b"MemAvailable")
        if available is not None:
            return available
    return psutil.virtual_memory().available


def _slurm_scopes(environ: Mapping[str, str], local_ranks: int) -> Iterator[Scope]:
    def number(name: str) -> int:
        text = environ.get(name, "")
        return int(text) if text.isascii() and text.isdigit() else 0

    capacity = MIB * (number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE"))
    if capacity:
        # The environment does not tell what the node's other ranks use, so they are taken to be like this one.
        yield Scope(
            "Slurm", "SLURM_MEM_PER_NODE or SLURM_MEM_PER_CPU", capacity, lambda used: capacity - used * local_ranks
        )


def _cgroup_scopes() -> Iterator[Scope]:
    for folder, files in _cgroup_folders():
        try:
            capacity = int((folder / files.limit).read_text())
        except (OSError, ValueError):  # no memory controller here, or "max"
            continue
        if capacity < _UNLIMITED:
            yield Scope("container", str(folder / files.limit), capacity, partial(_cgroup_room, folder, files))


def _cgroup_room(folder: Path, files: _CgroupFiles, used: int) -> int:
    limit = _read(folder, files.limit).strip()  # read again, since a pod can be resized
    cache = sum(map(int, files.reclaimable.findall(_read(folder, "memory.stat"))))
    return (int(limit) if limit.isdigit() else _UNLIMITED) - max(0, int(_read(folder, files.usage)) - cache)


def _read(folder: Path, name: str) -> str:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.read(16384).decode()


def _cgroup_folders() -> Iterator[tuple[Path, _CgroupFiles]]:
    """This process's memory cgroup, then its ancestors as far as they are mounted."""
    try:
        memberships = [line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines()]
        mounts = (PROC / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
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
                yield from ((Path(point, folder), files) for folder in (inside, *inside.parents))
