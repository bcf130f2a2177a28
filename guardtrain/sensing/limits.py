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
ADDRESS_SPACE, DATA = "address-space (ulimit -v)", "data (ulimit -d)"
SLURM = "Slurm"
_PER_NODE, _PER_CPU, _CPUS = SLURM_VARIABLES = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
_SLURM_LEEWAY = 1.25  # with AllowedRAMSpace, a site lets the cgroup have more than the job asked for
# A job's cgroup is job_ID until Slurm 26.05. From then on it has an opaque name, in the scope of slurmstepd.
_JOBS_CGROUP = re.compile(r"/job_|slurmstepd\.scope/[^/]+/")


@dataclass(frozen=True)
class Scope:
    """A limit that this process shares with others, unless it `is_own`.

    Attributes:
        room: Gives the bytes left in the scope now, from what this rank uses; Slurm's, from what the node's ranks do.
        cgroup: The identity of its cgroup. The other shared ones bound the whole node.
        is_enforced: False if nothing is known to end a job that passes it.
    """

    name: str
    source: str
    capacity: int
    room: Callable[[int], int]
    is_own: bool = False
    cgroup: str | None = None
    is_enforced: bool = True


def find_scopes() -> list[Scope]:
    """Every limit that is shared, the machine's last."""
    machine = Scope("machine", "physical memory", psutil.virtual_memory().total, _machine_room)
    groups = [
        Scope("container", each.source, each.capacity, each.room, cgroup=each.identity)
        for each in cgroups.find_limits(PROC)
    ]
    allotted, source = slurm_allotment()
    if not allotted or any(_enforces(each, allotted, machine.capacity) for each in groups):
        return [*groups, machine]
    return [*groups, Scope(SLURM, source, allotted, lambda used: allotted - used, is_enforced=False), machine]


def slurm_allotment() -> tuple[int, str]:
    """The bytes that Slurm has given the job on this node, or 0; and the variables that say so."""

    def number(name: str) -> int:
        text = os.environ.get(name, "")
        return int(text) if text.isascii() and text.isdigit() else 0

    if number(_PER_NODE):
        return MIB * number(_PER_NODE), _PER_NODE
    return MIB * number(_PER_CPU) * number(_CPUS), f"{_PER_CPU} and {_CPUS}"


def read_ulimits() -> dict[str, int]:
    """Those that are set, of `ADDRESS_SPACE` and `DATA`. Only Linux enforces them on what malloc maps."""
    if sys.platform != "linux":
        return {}
    import resource

    soft = {ADDRESS_SPACE: resource.getrlimit(resource.RLIMIT_AS)[0], DATA: resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {name: size for name, size in soft.items() if 0 < size < cgroups.UNLIMITED}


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


def _enforces(group: Scope, allotted: int, machine: int) -> bool:
    """A far wider cgroup may be the node's own, and then Slurm kills by polling, if at all."""
    is_slurms = bool(_JOBS_CGROUP.search(group.source)) and group.capacity < machine
    return is_slurms or group.capacity <= _SLURM_LEEWAY * allotted


def is_address_space_limited() -> bool:
    return ADDRESS_SPACE in read_ulimits()
