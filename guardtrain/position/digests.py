"""Telling whether two batches, or two lists of indices, are the same, from a small part of each."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

_MOST_ITEMS, _MOST_VALUES, _DEPTH = 64, 256, 3


def digest(value: object) -> str:
    """It runs none of the user's code. What is of an unknown kind counts as equal."""
    return hashlib.sha256(ascii(list(islice(_parts(value, _DEPTH), _MOST_VALUES))).encode()).hexdigest()[:12]


def _parts(value: Any, depth: int) -> Iterator[object]:
    kind = type(value)
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
        if value.is_contiguous() and not value.is_quantized:
            yield value.detach().view(-1)[:: value.numel() // _MOST_ITEMS or 1].tolist()
    elif kind is np.ndarray and value.dtype.kind in "biufU":
        yield value.flat[:: value.size // _MOST_ITEMS or 1].tolist()
    elif kind in (str, bytes):
        yield value[:_MOST_VALUES]
    elif kind in (int, float, bool, range):
        yield value
    elif issubclass(kind, np.number):
        yield value.item()
    elif depth and kind in (list, tuple, dict):
        items = value.values() if kind is dict else value[:: len(value) // _MOST_ITEMS or 1]
        for item in islice(items, 2 * _MOST_ITEMS):
            yield from _parts(item, depth - 1)
