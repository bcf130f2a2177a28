"""A device's highest allocation, whoever resets torch's counter of it.

Many callbacks log ``max_memory_allocated`` and then reset it. The guard would then never see what a step needs at its
peak, so it reads the counter just before each reset.
"""

from collections.abc import Callable
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.patching.patches import Patches


class PeakKeeper:
    """Keeps the highest value that one device's peak counter had when it was reset, until `close`."""

    def __init__(self, device: torch.device) -> None:
        self.highest = 0
        self._device = device
        self._patches = Patches()
        internals.around_peak_resets(self._patches, self._read_and_reset)

    def close(self) -> None:
        """Leave the resets as they were."""
        self._patches.remove()

    def _read_and_reset(self, reset: Callable[..., Any], *args: Any) -> Any:
        stats = getattr(torch, self._device.type).memory_stats_as_nested_dict(self._device)
        if stats:
            self.highest = max(self.highest, stats["allocated_bytes"]["all"]["peak"])
        return reset(*args)
