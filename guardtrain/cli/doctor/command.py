"""Check the installation: versions, devices, limits, compilers and known faults."""

import argparse
import contextlib
import math
import os
import platform

from guardtrain import __version__
from guardtrain.cli.child import ChildFailed, call_in_child
from guardtrain.cli.doctor.known_faults import TRITON_NAMES, find_faults, installed_version
from guardtrain.common.sizes import format_size
from guardtrain.common.text import terminal_text
from guardtrain.sensing.heap import allocator_name
from guardtrain.sensing.host import SHM, descriptor_limit, shm_usage
from guardtrain.sensing.limits import SLURM, SLURM_VARIABLES, find_scopes, read_ulimits, slurm_allotment, ulimit_scopes
from guardtrain.sensing.process import open_process

Facts = list[tuple[str, str]]
_TIMEOUT_SECONDS = 120
_PACKAGES = ("torch", "lightning", "torchmetrics", "tensorboard", "psutil", "triton", "memray", "nvidia-ml-py")
_ALLOCATOR_SETTINGS = ("LD_PRELOAD", "MALLOC_ARENA_MAX", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a fault."


def run(arguments: argparse.Namespace) -> int:
    sections = {"Versions": _versions(), "Devices": [], "Limits": _limits(), "Allocator": _allocator(), "Compiling": []}
    torch_error = None
    try:
        basics = call_in_child("guardtrain.cli.doctor.torch_facts:basics", {}, timeout_seconds=_TIMEOUT_SECONDS)
    except ChildFailed as error:
        torch_error = str(error)
    else:
        for title, facts in basics.items():
            sections.setdefault(title, []).extend(facts)
        sections["Compiling"] = _compilers()
    faults = find_faults(torch_error)
    width = max(len(label) for facts in sections.values() for label, _ in facts)
    lines = []
    for title, facts in sections.items():
        rows = [f"  {label:<{width}}  {value}" for label, value in facts] or ["  unknown without torch"]
        lines += [title, *rows, ""]
    lines += ["Faults", *(f"  - {fault}" for fault in faults)] if faults else ["No known fault found."]
    print(terminal_text("\n".join(lines)))
    return 1 if faults else 0


def _versions() -> Facts:
    facts = [("guardtrain", __version__), ("Python", platform.python_version()), ("system", platform.platform())]
    for name in dict.fromkeys((*_PACKAGES, "pytorch-lightning", *TRITON_NAMES)):
        if (version := installed_version(name)) or name in _PACKAGES:
            facts.append((name, version or "not installed"))
    return facts


def _limits() -> Facts:
    with contextlib.closing(open_process(os.getpid())) as memory:
        scopes = [*find_scopes(), *ulimit_scopes(read_ulimits(), memory)]
        rooms = [max(0, scope.room(0)) for scope in scopes]
    facts = []
    for at, (scope, room) in enumerate(zip(scopes, rooms, strict=True)):
        mark = " (the tightest)" if at == rooms.index(min(rooms)) else ""
        text = f"{format_size(scope.capacity)}, {format_size(room)} free, from {scope.source}{mark}"
        facts.append(
            (scope.name, text if scope.is_enforced else f"{text}. No cgroup enforces it, so no job is stopped there")
        )
    allotted, source = slurm_allotment()
    if allotted and not any(scope.name == SLURM for scope in scopes):
        facts.append((SLURM, f"{format_size(allotted)}, from {source} (not used, since a cgroup enforces it)"))
    elif not allotted and (given := [f"{name}={os.environ[name]!r}" for name in SLURM_VARIABLES if name in os.environ]):
        needs = "whole MiB for the node, or for a CPU along with the count of CPUs"
        facts.append((SLURM, f"no limit follows from {', '.join(given)}. That takes {needs}"))
    used, size = shm_usage()
    descriptors = descriptor_limit()
    return [
        *facts,
        (SHM, f"{format_size(size)}, {format_size(used)} used" if size < math.inf else "no limit found"),
        ("file descriptors", f"{descriptors:,.0f} (ulimit -n)" if descriptors < math.inf else "no limit found"),
    ]


def _allocator() -> Facts:
    return [
        ("malloc", allocator_name()),
        *((name, os.environ[name]) for name in _ALLOCATOR_SETTINGS if name in os.environ),
    ]


def _compilers() -> Facts:
    try:
        facts: Facts = call_in_child(
            "guardtrain.cli.doctor.torch_facts:compilers", {}, timeout_seconds=_TIMEOUT_SECONDS
        )
    except ChildFailed as error:
        return [("usable backends", f"unknown: {error}")]
    return facts
