"""What can be told of a batch without running any of the user's code."""

from typing import Any

import torch


def shapes_of(batch: Any, depth: int = 0) -> list[tuple[int, ...]]:
    if isinstance(batch, torch.Tensor):
        return [] if batch.is_nested else [tuple(batch.shape)]
    parts = list(dict.values(batch)) if isinstance(batch, dict) else batch if type(batch) in (list, tuple) else ()
    return [shape for part in parts[:8] for shape in shapes_of(part, depth + 1)] if depth < 3 else []
