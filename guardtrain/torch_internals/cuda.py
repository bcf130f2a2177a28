"""The CUDA allocator, and the pools of CUDA graphs."""

import sys
from typing import Any

import torch


def may_have_cuda_graphs() -> bool:
    """Inductor's, or any that `torch.cuda.graph` has recorded on its own stream."""
    return "torch._inductor.cudagraph_trees" in sys.modules or torch.cuda.graph.default_capture_stream is not None


def allocator_snapshot() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot())


def is_recording_allocations() -> bool:
    """Taken to be so where torch does not tell, since a recording of the user's must not be ended."""
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)())


def record_allocations(max_entries: int | None) -> None:
    """Have the CUDA allocator note the Python stack of each block that it hands out; None ends it."""
    if max_entries is None:
        torch.cuda.memory._record_memory_history(enabled=None)
    else:
        torch.cuda.memory._record_memory_history("state", context="state", stacks="python", max_entries=max_entries)
