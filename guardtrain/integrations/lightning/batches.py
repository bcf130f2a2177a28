"""What can be told of a batch without running any of the user's code."""

from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.resume.position.containers import members

_DEPTH = 3
_MOST_MEMBERS = 8


def shapes_of(batch: Any, depth: int = _DEPTH) -> list[tuple[int, ...]]:
    """Return the shapes of the first few tensors in each of the batch's containers. No batch makes it raise."""
    if issubclass(type(batch), torch.Tensor):
        shape = _shape_of(batch)
        return [] if shape is None else [shape]
    if not depth:
        return []
    return [shape for member in members(batch)[:_MOST_MEMBERS] for shape in shapes_of(member, depth - 1)]


def _shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return None for a tensor that has no plain shape, as a nested one has not."""
    try:
        with internals.without_torch_function():
            shape = tuple(torch.Tensor.size(tensor))
    except Exception:
        return None
    return shape if all(type(size) is int for size in shape) else None
