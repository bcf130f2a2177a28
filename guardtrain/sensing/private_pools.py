"""The CUDA allocator's private pools. What is free in one is of use only to the graphs that were recorded there."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.sensing import pace

_DEFAULT_POOL = (0, 0)


class PrivatePools:
    """Torch 2.13 counts their size. What is in use there, and in older torch their size too, takes a snapshot."""

    def __init__(self, device: torch.device) -> None:
        self._index, self._pace = device.index, pace.Pace(share=0.001, busy_share=0.02)
        self._size = self._in_use = 0

    def read(self, stats: Mapping[str, Any], *, exact: bool) -> int:
        """The bytes that are free in them. A replay does not move the counters, so its tensors are among those."""
        counted = stats.get("reserved_bytes_by_private_pools")
        size = None if counted is None else sum(each["all"]["current"] for each in counted.values())
        if size == 0 or (size is None and not internals.may_have_cuda_graphs()):
            return 0
        if (exact and size is None) or pace.now() >= self._pace.due_at:
            self._take_snapshot()
        unused = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        return int(max(0, min((self._size if size is None else size) - self._in_use, unused)))

    def _take_snapshot(self) -> None:
        self._pace.begin()
        before, segments = (self._size, self._in_use), []
        with contextlib.suppress(Exception):  # cudaMallocAsync has no snapshots, and no such pools either
            segments = internals.allocator_snapshot()["segments"]
        own = (each for each in segments if each.get("device") == self._index)
        private = [each for each in own if tuple(each.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL]
        self._size = sum(each["total_size"] for each in private)
        self._in_use = sum(each["allocated_size"] for each in private)
        self._pace.end(moved=(self._size, self._in_use) != before)
