"""The indices, tensors or files that make a fold what it is. No sample is loaded."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

_DEPTH, _MOST_PARTS = 4, 8


def sample_lists(value: Any) -> Iterator[Any]:
    """Give each list, array or tensor that the datasets have, in loaders, a dataset, or a module that has some."""
    for owner, _, attribute in _attributes(value, _DEPTH):
        if isinstance(owner, TensorDataset) and type(attribute) is tuple:
            yield from filter(_is_a_list, attribute)
        elif _is_a_list(attribute):
            yield attribute


def index_lists(value: Any) -> Iterator[Any]:
    """Give those that pick samples out of another dataset, as a `Subset`'s do. A position stores their digest."""
    for owner, name, attribute in _attributes(value, _DEPTH):
        is_indices = name.rpartition("_")[2] in ("indices", "idx", "idxs")
        if is_indices and _is_a_list(attribute) and not isinstance(owner, TensorDataset):
            yield attribute


def _attributes(value: Any, depth: int) -> Iterator[tuple[object, str, object]]:
    """Give each dataset or sampler that is found, with the name and the value of each of its attributes."""
    kind = type(value)
    if not depth:
        return
    if kind in (list, tuple, dict):
        for part in list(value.values() if kind is dict else value[:_MOST_PARTS])[:_MOST_PARTS]:
            yield from _attributes(part, depth - 1)
        return
    for name, attribute in getattr(value, "__dict__", {}).items():
        if issubclass(type(attribute), DataLoader | Dataset | SubsetRandomSampler):
            yield from _attributes(attribute, depth - 1)
        elif issubclass(kind, Dataset | SubsetRandomSampler):
            yield value, name, attribute


def _is_a_list(value: Any) -> bool:
    return type(value) in (list, tuple, range) or (type(value) in (np.ndarray, torch.Tensor) and value.ndim > 0)
