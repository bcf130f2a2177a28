"""Finding which of torch's compile backends work here. Only child processes import this, since it needs torch."""

import torch

from guardtrain import torch_internals as internals
from guardtrain.cli.errors import describe


def default_device() -> torch.device:
    """Return the first CUDA device if there is one, and else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("cpu")


def other_backends() -> list[str]:
    """List the backends besides inductor that are meant for use, and not for debugging torch."""
    return sorted({"aot_eager", *torch.compiler.list_backends()} - {"inductor"})


def why_unusable(backend: str, device: torch.device) -> str | None:
    """Try a backend on a tiny function, forward and backward. Return why it fails, or None if it works."""
    if backend == "cudagraphs" and device.type != "cuda":
        return "needs a CUDA device"  # elsewhere it quietly does nothing
    torch.compiler.reset()
    try:
        inputs = torch.ones(4, device=device, requires_grad=True)
        torch.compile(lambda x: (x * 2).sin(), backend=backend)(inputs).sum().backward()
    except Exception as error:
        return describe(error)
    return None


def cpp_compiler() -> str | None:
    """Return the compiler that inductor would use for CPU kernels, or None if there is none."""
    try:
        return internals.cpp_compiler()
    except RuntimeError:
        return None
