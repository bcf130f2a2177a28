"""The indices, tensors or files that make a fold what it is. No sample is loaded."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

_NAMES = re.compile(r"(\w*_)?(?:(?P<indices>indices|idxs?)|ids|files|paths|samples)")
_DEPTH, _MOST_PARTS = 4, 8


class Selection(NamedTuple):
    """Indices pick from a dataset, which is a selection of its own if it is of a kind that is known."""

    items: Any
    is_indices: bool


def selections(value: Any, depth: int = _DEPTH) -> Iterator[Selection]:
    """Of loaders, a dataset, or a module that has some."""
    kind = type(value)
    if issubclass(kind, TensorDataset):
        yield from (Selection(each, False) for each in value.tensors[:1])
    elif depth and kind in (list, tuple, dict):
        for each in list(value.values() if kind is dict else value[:_MOST_PARTS])[:_MOST_PARTS]:
            yield from selections(each, depth - 1)
    elif depth:
        for name, each in getattr(value, "__dict__", {}).items():
            if issubclass(type(each), DataLoader | Dataset | SubsetRandomSampler):
                yield from selections(each, depth - 1)
            elif issubclass(kind, Dataset | SubsetRandomSampler) and (named := _NAMES.fullmatch(name)):
                yield from [Selection(each, bool(named["indices"]))] if _is_a_list(each) else ()


def _is_a_list(value: Any) -> bool:
    return type(value) in (list, tuple, range) or (type(value) in (np.ndarray, torch.Tensor) and value.ndim > 0)
