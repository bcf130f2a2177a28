"""What `doctor` asks of torch. It runs in a child process, since importing torch may be what is broken."""

import contextlib
import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec

import torch

from guardtrain.cli.errors import describe
from guardtrain.common.sizes import format_size


def basics() -> dict[str, list[tuple[str, str]]]:
    """Labelled facts, by section."""
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    build = next((f"{name} {version}" for name, version in builds.items() if version), "without CUDA")
    cudnn = torch.backends.cudnn
    return {
        "Versions": [("torch build", f"{torch.__version__}, {build}")],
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


def compilers() -> list[tuple[str, str]]:
    from guardtrain.cli.backends import cpp_compiler, default_device, other_backends, why_unusable

    device, compiler = default_device(), cpp_compiler()
    reasons = {name: why_unusable(name, device) for name in other_backends()}
    # Compiling with inductor takes too long to try, so it is judged by what it needs.
    if device.type == "cuda":
        reasons["inductor"] = None if find_spec("triton") else "Triton is not installed"
    else:
        reasons["inductor"] = None if compiler else "no C++ compiler"
    found = (shutil.which(compiler) or compiler) if compiler else "none found: install g++ or clang++, or set CXX"
    return [
        ("inductor's C++ compiler", found),
        ("usable backends", ", ".join(sorted(name for name, reason in reasons.items() if reason is None)) or "none"),
        *((f"not {name}", reason) for name, reason in reasons.items() if reason is not None),
    ]


def _unless_broken(label: str, read: Callable[[], list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """A driver or a cuDNN of the wrong version raises, which must not pass for a torch that does not import."""
    try:
        return read()
    except Exception as error:
        return [(label, f"cannot be read: {describe(error)}")]


def _accelerators() -> list[tuple[str, str]]:
    facts = []
    for kind in ("cuda", "xpu"):
        backend = getattr(torch, kind)
        for index in range(backend.device_count() if backend.is_available() else 0):
            card = backend.get_device_properties(index)
            facts.append((f"{kind}:{index}", f"{card.name}, {format_size(card.total_memory)}"))
    if torch.backends.mps.is_available():
        facts.append(("mps", f"{format_size(torch.mps.recommended_max_memory())} recommended"))
    if not torch.cuda.is_available():
        return [*facts, ("CUDA context", "none: no CUDA device")]
    return [*facts, ("CUDA context", _context_size()), ("CUDA allocator", torch.cuda.get_allocator_backend())]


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
