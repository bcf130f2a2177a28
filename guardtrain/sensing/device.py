"""An accelerator's memory. Nothing here synchronises, starts a context or resets a peak counter."""

import math
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from guardtrain.policy.observations import StepsThatFit
from guardtrain.sensing import pacing
from guardtrain.sensing.allocator.look_ahead import Card, LookAhead
from guardtrain.sensing.allocator.peaks import PeakKeeper
from guardtrain.sensing.allocator.private_pools import PrivatePools
from guardtrain.sensing.nvml import Nvml


class DeviceSensor:
    """Holds the latest readings of one CUDA or XPU device, in bytes.

    Attributes:
        peak: The highest `allocated`. A reset of torch's counter while the sensor is open does not lower it.
        other: What lies outside torch's allocator: the context, NCCL, other libraries. Without NVML, other
            processes on the card too.
        pooled: What is free in private pools, where only their CUDA graphs can use it.
        requested: `allocated`, less the allocator's rounding.
        limit: The most that `allocated`, `pooled` and `other` could be together.
        stranded: Free bytes in blocks that are partly in use, which the allocator cannot give back.
        stats: Torch's counters, as they were last read.
        look_ahead: What counts the steps that still fit, if the allocator is torch's native one for CUDA.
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
        self.stats: Mapping[str, Any] = {}
        is_cuda = device.type == "cuda"
        is_native = is_cuda and torch.cuda.get_allocator_backend() == "native"
        self.look_ahead = LookAhead(device.index) if is_native else None
        self._pools = PrivatePools(device) if is_native else None
        self._nvml = Nvml() if is_cuda else None
        self._peaks = PeakKeeper(device) if device.type != "mps" else None

    @property
    def steps_that_fit(self) -> StepsThatFit | None:
        """The steps for which the allocator still has room, if its memory is known to climb."""
        return self.look_ahead.fit if self.look_ahead else None

    def read(self, *, exact: bool = False) -> None:
        """Read torch's counters, and ask the driver too if that is due or the reading has to be `exact`."""
        stats = self._backend.memory_stats_as_nested_dict(self.device.index)  # a number takes torch less time
        if not stats:
            return
        self.stats = stats
        allocated = stats["allocated_bytes"]["all"]
        self.allocated = allocated["current"]
        self.peak = max(allocated["peak"], self._peaks.highest if self._peaks else 0)
        self.reserved = stats["reserved_bytes"]["all"]["current"]
        self.retries = stats.get("num_alloc_retries", 0)
        self.stranded = stats["inactive_split_bytes"]["all"]["current"] if "inactive_split_bytes" in stats else 0
        requested = stats["requested_bytes"]["all"]["current"] if "requested_bytes" in stats else 0
        self.requested = requested or self.allocated  # cudaMallocAsync leaves that counter at 0
        self.pooled = self._pools.read(stats, exact=exact) if self._pools else 0
        # Asking the driver would start a context; reserved memory proves that there is one.
        if self.reserved and (exact or pacing.now() >= self._pacer.due_at):
            self._pacer.begin()
            self._read_card()
            self._pacer.end(moved=self.other > self._highest_other)
            self._highest_other = max(self._highest_other, self.other)

    def read_what_graphs_take(self) -> int:
        """Return the size of the private pools and what lies outside the allocator, where CUDA graphs are kept."""
        self.read(exact=True)
        return self.other + (self._pools.size if self._pools else 0)

    def end_step(self, steps_run: int, *, swing: float, host_room: float) -> None:
        """Take the latest reading for that of a step's end, and look ahead in the allocator if that is due."""
        if self.look_ahead is None or math.isinf(self.limit):
            return
        if self.look_ahead.recorder.is_on:
            self.read(exact=True)
        capacity = self.limit - self.other
        room = capacity - self.allocated - self.pooled
        self.look_ahead.end_step(steps_run, Card(capacity, room, swing, self.stats, host_room))

    def stop_looking_ahead(self) -> None:
        """End any recording of allocations, and begin no other."""
        look_ahead = self.look_ahead
        self.look_ahead = None
        if look_ahead is not None:
            look_ahead.recorder.stop()

    def close(self) -> None:
        """Take off what was installed, and let go of NVML."""
        for part in (self._peaks, self._nvml):
            if part is not None:
                part.close()
        self.stop_looking_ahead()

    def _read_card(self) -> None:
        try:
            free, total = self._backend.mem_get_info(self.device)
        except (AttributeError, RuntimeError):
            if self.device.type == "cuda":
                raise
            self.limit = self._backend.get_device_properties(self.device).total_memory  # some XPUs tell no more
            return
        is_unified = self.device.type == "cuda" and bool(torch.cuda.get_device_properties(self.device).is_integrated)
        if is_unified:  # the driver calls the file cache used, though the kernel gives it up when asked
            free = min(psutil.virtual_memory().available, total - self.reserved)
        outside = total - free - self.reserved
        if outside != self._outside:  # NVML is slow, and is needed only to tell whose change it is
            self._outside = outside
            self.other = self._own_share_of(outside, is_unified=is_unified)
        get_fraction = getattr(self._backend, "get_per_process_memory_fraction", None)
        fraction = get_fraction(self.device) if get_fraction else 1.0
        self.limit = self.other + min(self.reserved + free, fraction * total)

    def _own_share_of(self, outside: int, *, is_unified: bool) -> int:
        ours = self._nvml.used_by_this_process(self.device) if self._nvml else None
        if ours is not None:
            return max(0, ours - self.reserved)
        return 0 if is_unified else max(0, outside)  # unified memory holds the host's own too


class MpsSensor(DeviceSensor):
    """Holds the latest readings of an Apple GPU. MPS has no peak counter, so `peak` is the highest reading."""

    def read(self, *, exact: bool = False) -> None:
        """Read the two totals that MPS has."""
        self.allocated = torch.mps.current_allocated_memory()
        self.requested = self.allocated
        self.reserved = torch.mps.driver_allocated_memory()
        self.peak = max(self.peak, self.allocated)
        self.limit = torch.mps.recommended_max_memory()


def open_device(device: torch.device | None) -> DeviceSensor | None:
    """Return a sensor for the model's device, or else for the CUDA device that the process already uses."""
    if device is not None and device.type == "mps":
        return MpsSensor(device)
    if device is not None and device.type in ("cuda", "xpu") and device.index is not None:
        return DeviceSensor(device)
    if torch.cuda.is_initialized():
        return DeviceSensor(torch.device("cuda", torch.cuda.current_device()))
    return None
