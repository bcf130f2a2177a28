"""What can be told of a batch without running any of the user's code."""

from typing import Any

import torch

from guardtrain import torch_internals
from guardtrain.resume.position.digests import members

# The shapes are read for each batch of a diagnosis, so a large batch is only sampled.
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
    """Return the tensor's shape, or None if it has no plain one, as a nested tensor has not."""
    try:
        with torch_internals.without_torch_function():
            shape = tuple(torch.Tensor.size(tensor))
    except Exception:
        return None
    return shape if all(type(size) is int for size in shape) else None
