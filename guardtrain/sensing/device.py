"""An accelerator's memory. Nothing here synchronises, starts a context or resets a peak counter."""

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.sensing import pacing

_DEFAULT_POOL = (0, 0)


class DeviceSensor:
    """Holds the latest readings of one CUDA or XPU device, in bytes.

    Attributes:
        peak: The highest `allocated` since the user last reset torch's counter.
        other: What lies outside torch's allocator: the context, NCCL, other libraries. Without NVML, other
            processes on the card too.
        pooled: What is free in private pools, where only their CUDA graphs can use it.
        requested: `allocated`, less the allocator's rounding.
        limit: The most that `allocated`, `pooled` and `other` could be together.
        stranded: Free bytes in blocks that are partly in use, which the allocator cannot give back.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocated = 0
        self.reserved = 0
        self.peak = 0
        self.other = 0
        self.stranded = 0
        self.retries = 0
        self.pooled = 0
        self.requested = 0
        self.limit = math.inf
        self._backend: Any = getattr(torch, device.type)
        self._pacer = pacing.Pacer(pacing.CARD)
        self._highest_other = 0
        self._outside: int | None = None  # of every process on the card
        self._nvml = _Nvml() if device.type == "cuda" else None
        self._pools = _PrivatePools(device) if device.type == "cuda" else None

    def read(self, *, exact: bool = False) -> None:
        """Read torch's counters, and ask the driver too if that is due or the reading has to be `exact`."""
        stats = self._backend.memory_stats_as_nested_dict(self.device)
        if not stats:
            return
        allocated = stats["allocated_bytes"]["all"]
        self.allocated = allocated["current"]
        self.peak = allocated["peak"]
        self.reserved = stats["reserved_bytes"]["all"]["current"]
        self.retries = stats.get("num_alloc_retries", 0)
        self.stranded = stats["inactive_split_bytes"]["all"]["current"] if "inactive_split_bytes" in stats else 0
        self.requested = stats.get("requested_bytes", stats["allocated_bytes"])["all"]["current"]
        self.pooled = self._pools.read(stats, exact=exact) if self._pools else 0
        # Asking the driver would start a context; reserved memory proves that there is one.
        if self.reserved and (exact or pacing.now() >= self._pacer.due_at):
            self._pacer.begin()
            self._read_card()
            self._pacer.end(moved=self.other > self._highest_other)
            self._highest_other = max(self._highest_other, self.other)

    def close(self) -> None:
        """Let go of NVML."""
        if self._nvml is not None:
            self._nvml.close()

    def _read_card(self) -> None:
        try:
            free, total = self._backend.mem_get_info(self.device)
        except (AttributeError, RuntimeError):
            if self.device.type == "cuda":
                raise
            self.limit = self._backend.get_device_properties(self.device).total_memory  # some XPUs tell no more
            return
        outside = total - free - self.reserved
        if outside != self._outside:  # NVML is slow, and is needed only to tell whose change it is
            ours = self._nvml.used_by_this_process(self.device) if self._nvml else None
            self._outside = outside
            self.other = max(0, outside if ours is None else ours - self.reserved)
        get_fraction = getattr(self._backend, "get_per_process_memory_fraction", None)
        fraction = get_fraction(self.device) if get_fraction else 1.0
        self.limit = self.other + min(self.reserved + free, fraction * total)


class MpsSensor(DeviceSensor):
    """Holds the latest readings of an Apple GPU. MPS has no peak counter, so `peak` is the highest reading."""

    def read(self, *, exact: bool = False) -> None:
        """Read the two totals that MPS has."""
        self.allocated = torch.mps.current_allocated_memory()
        self.requested = self.allocated
        self.reserved = torch.mps.driver_allocated_memory()
        self.peak = max(self.peak, self.allocated)
        self.limit = torch.mps.recommended_max_memory()


class _PrivatePools:
    """Reads the CUDA allocator's private pools. What is free in one is of use only to the graphs recorded there.

    Torch 2.13 counts their size. What is in use there, and in older torch their size too, takes a snapshot.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._pacer = pacing.Pacer(pacing.PRIVATE_POOLS)
        self._size = 0
        self._in_use = 0

    def read(self, stats: Mapping[str, Any], *, exact: bool) -> int:
        """Return the bytes that are free in the pools. A replay moves no counter, so its tensors are among those."""
        counted = stats.get("reserved_bytes_by_private_pools")
        size = None if counted is None else sum(pool["all"]["current"] for pool in counted.values())
        if size == 0 or (size is None and not internals.may_have_cuda_graphs()):
            return 0
        if (exact and size is None) or pacing.now() >= self._pacer.due_at:
            self._take_snapshot()
        if size is None:
            size = self._size
        unused = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        return int(max(0, min(size - self._in_use, unused)))

    def _take_snapshot(self) -> None:
        self._pacer.begin()
        before = (self._size, self._in_use)
        segments = []
        with contextlib.suppress(Exception):  # cudaMallocAsync has no snapshots, and no such pools either
            segments = internals.allocator_snapshot()["segments"]
        own = (segment for segment in segments if segment.get("device") == self._index)
        private = [segment for segment in own if tuple(segment.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL]
        self._size = sum(segment["total_size"] for segment in private)
        self._in_use = sum(segment["allocated_size"] for segment in private)
        self._pacer.end(moved=(self._size, self._in_use) != before)


class _Nvml:
    """Reads this process's share of a card, where the optional NVML bindings can see it."""

    def __init__(self) -> None:
        self._library: Any = None
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return
        self._library = pynvml

    def used_by_this_process(self, device: torch.device) -> int | None:
        if self._library is None:
            return None
        try:
            card = self._library.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            processes = self._library.nvmlDeviceGetComputeRunningProcesses(card)
        except self._library.NVMLError:  # a MIG slice, or no permission
            return None
        # In a container NVML lists the host's process ids, and none matches.
        return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)

    def close(self) -> None:
        if self._library is not None:
            self._library.nvmlShutdown()
            self._library = None


def open_device(device: torch.device | None) -> DeviceSensor | None:
    """Return a sensor for the model's device, or else for the CUDA device that the process already uses."""
    if device is not None and device.type == "mps":
        return MpsSensor(device)
    if device is not None and device.type in ("cuda", "xpu") and device.index is not None:
        return DeviceSensor(device)
    if torch.cuda.is_initialized():
        return DeviceSensor(torch.device("cuda", torch.cuda.current_device()))
    return None
