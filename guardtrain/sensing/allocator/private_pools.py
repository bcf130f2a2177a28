"""The CUDA allocator's private pools. What is free in one is of use only to the graphs that were recorded there."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.sensing import pacing

_DEFAULT_POOL = (0, 0)


def is_private(segment: Mapping[str, Any]) -> bool:
    """Tell whether a segment of a snapshot belongs to a private pool."""
    return tuple(segment.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL


class PrivatePools:
    """Reads one device's private pools.

    Torch 2.13 counts their size. What is in use there, and in older torch their size too, takes a snapshot.

    Attributes:
        size: Their bytes, as of the last reading.
    """

    def __init__(self, device: torch.device) -> None:
        self.size = 0
        self._index = device.index
        self._pacer = pacing.Pacer(pacing.PRIVATE_POOLS)
        self._size = 0
        self._in_use = 0

    def read(self, stats: Mapping[str, Any], *, exact: bool) -> int:
        """Return the bytes that are free in the pools. A replay moves no counter, so its tensors are among those."""
        counted = stats.get("reserved_bytes_by_private_pools")
        size = None if counted is None else sum(pool["all"]["current"] for pool in counted.values())
        if size == 0 or (size is None and not internals.may_have_cuda_graphs()):
            self.size = 0
            return 0
        if (exact and size is None) or pacing.now() >= self._pacer.due_at:
            self._take_snapshot()
        self.size = self._size if size is None else size
        unused = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        return int(max(0, min(self.size - self._in_use, unused)))

    def _take_snapshot(self) -> None:
        self._pacer.begin()
        before = (self._size, self._in_use)
        segments = []
        with contextlib.suppress(Exception):  # cudaMallocAsync has no snapshots, and no such pools either
            segments = internals.allocator_segments()
        own = (segment for segment in segments if segment.get("device") == self._index)
        private = list(filter(is_private, own))
        self._size = sum(segment["total_size"] for segment in private)
        self._in_use = sum(segment["allocated_size"] for segment in private)
        self._pacer.end(moved=(self._size, self._in_use) != before)
