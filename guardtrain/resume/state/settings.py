"""The settings of torch's that a fit may change for the whole process."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class TorchSettings:
    """A node whose attributes read and write torch's global settings, so that they are saved like any others."""

    NAMES = ("matmul_precision", "default_dtype", "is_deterministic", "cudnn_benchmark", "next_hook_id")

    @property
    def matmul_precision(self) -> str | None:
        try:
            return torch.get_float32_matmul_precision()
        except RuntimeError:  # The script has used the newer settings, one for each backend.
            return None

    @matmul_precision.setter
    def matmul_precision(self, value: str | None) -> None:
        if value is not None and value != self.matmul_precision:
            torch.set_float32_matmul_precision(value)

    @property
    def default_dtype(self) -> torch.dtype:
        return torch.get_default_dtype()

    @default_dtype.setter
    def default_dtype(self, value: torch.dtype) -> None:
        torch.set_default_dtype(value)

    @property
    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    @is_deterministic.setter
    def is_deterministic(self, value: bool) -> None:
        torch.use_deterministic_algorithms(value)

    @property
    def cudnn_benchmark(self) -> Any:
        return torch.backends.cudnn.benchmark

    @cudnn_benchmark.setter
    def cudnn_benchmark(self, value: bool) -> None:
        torch.backends.cudnn.benchmark = value

    @property
    def next_hook_id(self) -> int:
        """Return the next hook's key. A hook that is registered after a resume must not take a restored one's."""
        return RemovableHandle.next_id

    @next_hook_id.setter
    def next_hook_id(self, value: int) -> None:
        RemovableHandle.next_id = max(RemovableHandle.next_id, value)
