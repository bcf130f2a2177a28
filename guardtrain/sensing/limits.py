"""The scopes that bound host memory: control groups and their ancestors, Slurm, ulimits, and the machine."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from guardtrain.common.sizes import MIB
from guardtrain.sensing import cgroups, process

PROC = Path("/proc")
ADDRESS_SPACE = "address-space (ulimit -v)"
DATA = "data (ulimit -d)"
SLURM = "Slurm"
_PER_NODE = "SLURM_MEM_PER_NODE"
_PER_CPU = "SLURM_MEM_PER_CPU"
_CPUS = "SLURM_CPUS_ON_NODE"
SLURM_VARIABLES = (_PER_NODE, _PER_CPU, _CPUS)
_SLURM_LEEWAY = 1.25  # with AllowedRAMSpace, a site lets the cgroup have more than the job asked for
# A job's cgroup is job_ID until Slurm 26.05. From then on it has an opaque name, in the scope of slurmstepd.
_JOBS_CGROUP = re.compile(r"/job_|slurmstepd\.scope/[^/]+/")


@dataclass(frozen=True)
class LimitScope:
    """A limit that this process shares with others, unless it `is_own`.

    Attributes:
        room: Returns the bytes left in the scope now. It takes what this rank uses, or for Slurm what the node's do.
        cgroup: The identity of the scope's cgroup. A shared scope that has none bounds the whole node.
        is_enforced: False if nothing is known to end a job that passes it.
    """

    name: str
    source: str
    capacity: int
    room: Callable[[int], int]
    is_own: bool = False
    cgroup: str | None = None
    is_enforced: bool = True


def find_scopes() -> list[LimitScope]:
    """Return every limit that is shared, the machine's last."""
    machine = LimitScope("machine", "physical memory", psutil.virtual_memory().total, _machine_room)
    groups = [
        LimitScope("container", limit.source, limit.capacity, limit.room, cgroup=limit.identity)
        for limit in cgroups.find_limits(PROC)
    ]
    allotted, source = slurm_allotment()
    if not allotted or any(_enforces(group, allotted, machine.capacity) for group in groups):
        return [*groups, machine]
    return [*groups, LimitScope(SLURM, source, allotted, lambda used: allotted - used, is_enforced=False), machine]


def slurm_allotment() -> tuple[int, str]:
    """Return the bytes that Slurm has given the job on this node, or 0, and the variables that say so."""

    def number(name: str) -> int:
        text = os.environ.get(name, "")
        return int(text) if text.isascii() and text.isdigit() else 0

    if number(_PER_NODE):
        return MIB * number(_PER_NODE), _PER_NODE
    return MIB * number(_PER_CPU) * number(_CPUS), f"{_PER_CPU} and {_CPUS}"


def read_ulimits() -> dict[str, int]:
    """Return whichever of `ADDRESS_SPACE` and `DATA` is set. Only Linux enforces them on what malloc maps."""
    if sys.platform != "linux":
        return {}
    import resource

    soft = {ADDRESS_SPACE: resource.getrlimit(resource.RLIMIT_AS)[0], DATA: resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {name: size for name, size in soft.items() if 0 < size < cgroups.UNLIMITED}


def mapped_under(ulimit: str, memory: process.ProcessMemory) -> int:
    """Return the figure that a ulimit bounds."""
    everything, private = memory.mapped() or (0, 0)
    return everything if ulimit == ADDRESS_SPACE else private


def ulimit_scopes(ulimits: Mapping[str, int], memory: process.ProcessMemory) -> list[LimitScope]:
    """Return a scope for each ulimit that is set."""

    def room(name: str, used: int) -> int:
        return ulimits[name] - mapped_under(name, memory)

    return [
        LimitScope(name, "this process's limits", size, partial(room, name), is_own=True)
        for name, size in ulimits.items()
    ]


def _machine_room(used: int) -> int:
    if process.USE_PROC:
        with open("/proc/meminfo", "rb", buffering=0) as file:
            available = process.kib_field(file.read(256), b"MemAvailable")
        if available is not None:
            return available
    return psutil.virtual_memory().available


def _enforces(group: LimitScope, allotted: int, machine: int) -> bool:
    """Tell whether a cgroup enforces Slurm's allotment.

    A far wider cgroup may be the node's own, and then Slurm kills by polling, if at all.
    """
    is_slurms = bool(_JOBS_CGROUP.search(group.source)) and group.capacity < machine
    return is_slurms or group.capacity <= _SLURM_LEEWAY * allotted


def is_address_space_limited() -> bool:
    """Tell whether ``ulimit -v`` is set, under which a new thread takes much of the room."""
    return ADDRESS_SPACE in read_ulimits()
