"""The facts that `doctor` asks of torch. They are read in a child process, since importing torch may be what fails."""

import contextlib
import os
import shutil
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch

from guardtrain.cli.errors import describe
from guardtrain.common.sizes import format_size
from guardtrain.patching import lookup
from guardtrain.patching.table import TABLE

Facts = list[tuple[str, str]]  # the label and the value of each row


def basics() -> dict[str, Facts]:
    """Return the facts that need no compiling, by the title of their section."""
    cudnn = torch.backends.cudnn
    return {
        "Versions": [
            ("torch build", f"{torch.__version__}, {_build()}"),
            *_unless_broken("missing private names", _missing_private_names),
        ],
        "Devices": [
            ("cpu", f"{os.cpu_count()} cores, {torch.get_num_threads()} torch threads"),
            *_unless_broken("accelerators", _accelerators),
        ],
        "Determinism": [
            *_unless_broken("cuDNN", lambda: [("cuDNN", str(cudnn.version() or "not available"))]),
            ("cudnn.benchmark", str(cudnn.benchmark)),
            ("cudnn.deterministic", str(cudnn.deterministic)),
            ("deterministic algorithms", str(torch.are_deterministic_algorithms_enabled())),
            ("CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "not set")),
        ],
    }


def compilers() -> Facts:
    """Return inductor's C++ compiler, the usable backends, and why each of the others is not usable."""
    # This needs torch's private names, and `basics` has to work without them.
    from guardtrain.cli.backends import cpp_compiler, default_device, other_backends, why_unusable

    device = default_device()
    compiler = cpp_compiler()
    reasons = {name: why_unusable(name, device) for name in other_backends()}
    # Compiling with inductor takes too long to try, so it is judged by what it needs.
    if device.type == "cuda":
        reasons["inductor"] = None if find_spec("triton") else "Triton is not installed"
    else:
        reasons["inductor"] = None if compiler else "no C++ compiler"
    if compiler:
        shown_compiler = shutil.which(compiler) or compiler
    else:
        shown_compiler = "none found: install g++ or clang++, or set CXX"
    usable = sorted(name for name, reason in reasons.items() if reason is None)
    facts = [("inductor's C++ compiler", shown_compiler), ("usable backends", ", ".join(usable) or "none")]
    facts += [(f"not {name}", reason) for name, reason in reasons.items() if reason is not None]
    return facts


def _build() -> str:
    if torch.version.cuda:
        return f"CUDA {torch.version.cuda}"
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return "without CUDA"


def _missing_private_names() -> Facts:
    """Return one row with the private names that a feature needs, and that the installed torch or Lightning lacks."""
    missing = set()
    for row in TABLE:
        if row.is_optional:
            continue
        module = row.owner.partition(":")[0]
        try:
            import_module(module)  # the lookup sees only into modules that are imported
        except ModuleNotFoundError as error:
            missing.add(error.name or module)
        else:
            missing.update(lookup.missing_in(row))
    return [("missing private names", ", ".join(sorted(missing)) or "none")]


def _unless_broken(label: str, read: Callable[[], Facts]) -> Facts:
    """Return what `read` gives, or one row with its error, which must not pass for a torch that does not import."""
    try:
        return read()
    except Exception as error:
        return [(label, f"cannot be read: {describe(error)}")]


def _accelerators() -> Facts:
    facts = []
    for kind in ("cuda", "xpu"):
        backend = getattr(torch, kind)
        if not backend.is_available():
            continue
        for index in range(backend.device_count()):
            card = backend.get_device_properties(index)
            facts.append((f"{kind}:{index}", f"{card.name}, {format_size(card.total_memory)}"))
    if torch.backends.mps.is_available():
        facts.append(("mps", f"{format_size(torch.mps.recommended_max_memory())} recommended"))
    if torch.cuda.is_available():
        facts.append(("CUDA context", _context_size()))
        facts.append(("CUDA allocator", torch.cuda.get_allocator_backend()))
    else:
        facts.append(("CUDA context", "none: no CUDA device"))
    return facts


def _context_size() -> str:
    from guardtrain.sensing.device import DeviceSensor

    device = torch.device("cuda", 0)
    try:
        torch.ones(1, device=device).add_(1).item()  # a context is complete only once a kernel has run
    except RuntimeError as error:
        return f"cannot be made: {describe(error)}"
    with contextlib.closing(DeviceSensor(device)) as sensor:
        sensor.read(exact=True)
        return f"{format_size(sensor.other)} on cuda:0 (with other processes' memory, if NVML cannot tell them apart)"
