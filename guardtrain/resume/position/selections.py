"""Finding the indices, tensors or file names that tell one fold of the data from another. No sample is loaded."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

# These keep the search short. A position stores a digest of what is found, so they must not change.
_MOST_DEPTH = 4
_MOST_MEMBERS = 8


def sample_lists(value: Any) -> Iterator[Any]:
    """Yield each list, array or tensor of the datasets in `value`, which may be loaders, a dataset or a module."""
    for owner, _, attribute in _dataset_attributes(value, _MOST_DEPTH):
        if isinstance(owner, TensorDataset) and type(attribute) is tuple:
            yield from filter(_is_sequence, attribute)
        elif _is_sequence(attribute):
            yield attribute


def index_lists(value: Any) -> Iterator[Any]:
    """Yield the lists in `value` that pick samples out of another dataset, as the indices of a `Subset` do."""
    for owner, name, attribute in _dataset_attributes(value, _MOST_DEPTH):
        is_named_indices = name.rpartition("_")[2] in ("indices", "idx", "idxs")
        if is_named_indices and _is_sequence(attribute) and not isinstance(owner, TensorDataset):
            yield attribute


def _dataset_attributes(value: Any, depth: int) -> Iterator[tuple[object, str, object]]:
    """Yield the owner, the name and the value of each attribute of the datasets and samplers that are found."""
    if not depth:
        return
    kind = type(value)
    if kind in (list, tuple, dict):
        members = value.values() if kind is dict else value
        for member in list(islice(members, _MOST_MEMBERS)):
            yield from _dataset_attributes(member, depth - 1)
        return
    for name, attribute in getattr(value, "__dict__", {}).items():
        if issubclass(type(attribute), DataLoader | Dataset | SubsetRandomSampler):
            yield from _dataset_attributes(attribute, depth - 1)
        elif issubclass(kind, Dataset | SubsetRandomSampler):
            yield value, name, attribute


def _is_sequence(value: Any) -> bool:
    if type(value) in (np.ndarray, torch.Tensor):
        return bool(value.ndim > 0)
    return type(value) in (list, tuple, range)
