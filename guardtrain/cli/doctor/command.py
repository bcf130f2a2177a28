"""Check the installation: versions, devices, limits, compilers and known faults."""

import argparse
import contextlib
import math
import os
import platform
from typing import Any

from guardtrain import __version__
from guardtrain.cli.child import ChildFailed, call_in_child
from guardtrain.cli.doctor.known_faults import TRITON_NAMES, find_faults, installed_version
from guardtrain.common.sizes import format_size
from guardtrain.common.text import terminal_text
from guardtrain.sensing.heap import allocator_name
from guardtrain.sensing.host import SHM, descriptor_limit, shm_usage
from guardtrain.sensing.limits import SLURM, SLURM_VARIABLES, find_scopes, read_ulimits, slurm_allotment, ulimit_scopes
from guardtrain.sensing.process import open_process
from guardtrain.spill.disk import NoDisk, find_disk

Facts = list[tuple[str, str]]  # the label and the value of each row
_TIMEOUT_SECONDS = 120  # a torch that takes longer to answer is taken to hang
_PACKAGES = ("torch", "lightning", "torchmetrics", "tensorboard", "psutil", "triton", "memray", "nvidia-ml-py")
_PACKAGES_IF_INSTALLED = ("pytorch-lightning", *TRITON_NAMES)
_ALLOCATOR_SETTINGS = ("LD_PRELOAD", "MALLOC_ARENA_MAX", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a known fault is found."


def run(arguments: argparse.Namespace) -> int:
    """Print the facts and the known faults, and return 1 if a known fault is found."""
    sections = {"Versions": _versions(), "Devices": [], "Limits": _limits(), "Allocator": _allocator(), "Compiling": []}
    torch_error = None
    try:
        basics = _ask_torch("basics")
    except ChildFailed as error:
        torch_error = str(error)
    else:
        for title, facts in basics.items():
            sections.setdefault(title, []).extend(facts)
        sections["Compiling"] = _compilers()
    faults = find_faults(torch_error)
    print(terminal_text(_render(sections, faults)))
    return 1 if faults else 0


def _render(sections: dict[str, Facts], faults: list[str]) -> str:
    width = max(len(label) for facts in sections.values() for label, _ in facts)
    lines = []
    for title, facts in sections.items():
        lines.append(title)
        lines += [f"  {label:<{width}}  {value}" for label, value in facts]
        if not facts:
            lines.append("  unknown without torch")
        lines.append("")
    lines.append("Faults" if faults else "No known fault found.")
    lines += [f"  - {fault}" for fault in faults]
    return "\n".join(lines)


def _versions() -> Facts:
    facts = [("guardtrain", __version__), ("Python", platform.python_version()), ("system", platform.platform())]
    facts += [(name, installed_version(name) or "not installed") for name in _PACKAGES]
    for name in _PACKAGES_IF_INSTALLED:
        version = installed_version(name)
        if version and name not in _PACKAGES:
            facts.append((name, version))
    return facts


def _limits() -> Facts:
    facts = _memory_limits()
    if SLURM not in dict(facts):
        facts += _unused_slurm_limit()
    used, size = shm_usage()
    if size < math.inf:
        facts.append((SHM, f"{format_size(size)}, {format_size(used)} used"))
    else:
        facts.append((SHM, "no limit found"))
    descriptors = descriptor_limit()
    if descriptors < math.inf:
        facts.append(("file descriptors", f"{descriptors:,.0f} (ulimit -n)"))
    else:
        facts.append(("file descriptors", "no limit found"))
    facts.append(("spill folder", _spill_folder()))
    return facts


def _spill_folder() -> str:
    """Describe the folder that ``spill=True`` would choose, or say why there is none."""
    try:
        disk = find_disk(None)
        return f"{disk.folder}, {format_size(disk.spare())} to spare"
    except (NoDisk, OSError) as error:
        return f"none: {error}"


def _memory_limits() -> Facts:
    """Describe each limit on this process's memory, and mark the one with the least room."""
    with contextlib.closing(open_process(os.getpid())) as memory:
        scopes = [*find_scopes(), *ulimit_scopes(read_ulimits(), memory)]
        rooms = [max(0, scope.room(0)) for scope in scopes]
    facts = []
    for index, (scope, room) in enumerate(zip(scopes, rooms, strict=True)):
        text = f"{format_size(scope.capacity)}, {format_size(room)} free, from {scope.source}"
        if index == rooms.index(min(rooms)):
            text += " (the tightest)"
        if not scope.is_enforced:
            text += ". No cgroup enforces it, so no job is stopped there"
        facts.append((scope.name, text))
    return facts


def _unused_slurm_limit() -> Facts:
    """Say why Slurm's variables give none of the limits, if any of them is set."""
    allotted, source = slurm_allotment()
    if allotted:
        return [(SLURM, f"{format_size(allotted)}, from {source} (not used, since a cgroup enforces it)")]
    given = [f"{name}={os.environ[name]!r}" for name in SLURM_VARIABLES if name in os.environ]
    if not given:
        return []
    needs = "whole MiB per node, or per CPU together with the number of CPUs"
    return [(SLURM, f"no limit can be read from {', '.join(given)}. The guard needs {needs}")]


def _allocator() -> Facts:
    facts = [("malloc", allocator_name())]
    facts += [(name, os.environ[name]) for name in _ALLOCATOR_SETTINGS if name in os.environ]
    return facts


def _compilers() -> Facts:
    try:
        facts: Facts = _ask_torch("compilers")
    except ChildFailed as error:
        return [("usable backends", f"unknown: {error}")]
    return facts


def _ask_torch(function: str) -> Any:
    """Call a function of `torch_facts` in a child process."""
    return call_in_child(f"guardtrain.cli.doctor.torch_facts:{function}", {}, timeout_seconds=_TIMEOUT_SECONDS)
