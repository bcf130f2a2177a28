"""The CUDA allocator's segments, history and peak counter, and the pools of CUDA graphs."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from guardtrain.patching.patches import Patches

# Each public way to reset a peak counter, or to record the allocator's history, ends in one of these.
_PEAK_RESETS = ("_cuda_resetPeakMemoryStats", "_xpu_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_RECORDING_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
# The allocator's error, the runtime's and Triton's. A C++ compiler that runs out of host memory says none of these.
_FULL_DEVICE_SIGNS = ("OutOfMemoryError", "CUDA error: out of memory", "[CUDA]: out of memory")


def tells_of_full_device(error: object) -> bool:
    """Tell whether a compiler's error, or the text of one, comes of a device that had no room."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _FULL_DEVICE_SIGNS)


def may_have_cuda_graphs() -> bool:
    """Tell whether inductor or `torch.cuda.graph`, on its own stream, may have recorded a CUDA graph."""
    return "torch._inductor.cudagraph_trees" in sys.modules or torch.cuda.graph.default_capture_stream is not None


def give_graph_outputs_their_memory() -> None:
    """Make the live outputs of replayed CUDA graphs own their blocks, so that they outlast the graphs.

    A replay allocates nothing, so the allocator takes those blocks for free. This is what torch itself does before it
    records another graph in the same pool.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None:
        return
    for index in range(torch.cuda.device_count()):
        manager = trees.get_manager(index, create_if_none_exists=False)
        if manager is not None and manager.path_state is trees.ExecutionState.EXECUTION:
            manager.apply_checkpoint_execution_state_in_allocator()


def allocator_snapshot() -> dict[str, Any]:
    """Return the CUDA allocator's segments and blocks, with all of the history that is being recorded."""
    return dict(torch.cuda.memory._snapshot())


def allocator_segments() -> list[dict[str, Any]]:
    """Return the segments alone. A user's history may take seconds to read, and would get an entry for that."""
    if "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters:
        return list(torch.cuda.memory_snapshot(include_traces=False))
    return list(torch.cuda.memory_snapshot())


def around_peak_resets(patches: Patches, around: Callable[..., Any]) -> None:
    """Have each reset of a device's peak counter call `around`, with the usual function as its first argument."""
    for name in _PEAK_RESETS:
        if hasattr(torch._C, name):
            patches.wrap(torch._C, name, around)


def is_recording_allocations() -> bool:
    """Tell whether the CUDA allocator records its history. Where torch does not tell, a recording is assumed.

    That is the safe answer, since a recording of the user's must not be ended.
    """
    is_enabled = getattr(torch._C, "_cuda_isHistoryEnabled", None)
    return is_enabled is None or bool(is_enabled())


class AllocationRecording:
    """The guard's own recording of the allocator's history. A process has only one, so it gives way to the user's.

    Attributes:
        is_on: False once it has ended, or given way.
    """

    _current: ClassVar["AllocationRecording | None"] = None

    def __init__(self, max_entries: int, *, with_stacks: bool) -> None:
        if with_stacks:
            torch.cuda.memory._record_memory_history("state", context="state", stacks="python", max_entries=max_entries)
        else:
            torch.cuda.memory._record_memory_history("all", context=None, stacks="python", max_entries=max_entries)
        self.is_on = True
        self._has_stacks = with_stacks
        self._patches = Patches()
        for name in _RECORDING_SWITCHES:
            self._patches.wrap(torch._C, name, self._give_way)

    @classmethod
    def begin(cls, max_entries: int, *, with_stacks: bool = False) -> "AllocationRecording | None":
        """Start a recording, or return None if there is one already. One with stacks displaces one without.

        Args:
            with_stacks: Whether to note the Python stack of each block that is in use, in place of each event.
        """
        if with_stacks and cls._current is not None and not cls._current._has_stacks:
            cls._current.end()
        if is_recording_allocations():
            return None
        cls._current = cls(max_entries, with_stacks=with_stacks)
        return cls._current

    def end(self) -> None:
        """Stop recording, and drop the history."""
        if self.is_on:
            self.is_on = False
            AllocationRecording._current = None
            self._patches.remove()
            torch.cuda.memory._record_memory_history(enabled=None)

    def _give_way(self, switch: Callable[..., Any], *args: Any) -> Any:
        self.end()
        return switch(*args)
