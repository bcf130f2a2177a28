"""This process's share of a card, where the optional NVML bindings can see it."""

import contextlib
import os
from typing import Any

import torch


class Nvml:
    """Asks NVML, and has no answer if anything goes wrong. Several packages install as `pynvml`, and they differ."""

    def __init__(self) -> None:
        self._library: Any = None
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._library = pynvml

    def used_by_this_process(self, device: torch.device) -> int | None:
        """Return the bytes that this process has on the card, or None if that is not known."""
        if self._library is None:
            return None
        try:
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            card = self._library.nvmlDeviceGetHandleByUUID(uuid.encode())  # the older bindings take only bytes
            processes = self._library.nvmlDeviceGetComputeRunningProcesses(card)
            # In a container NVML lists the host's process ids, and none matches.
            return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)
        except Exception:  # a MIG slice, no permission, or bindings that are older than the driver
            return None

    def close(self) -> None:
        """Let go of NVML."""
        if self._library is not None:
            with contextlib.suppress(Exception):
                self._library.nvmlShutdown()
            self._library = None
