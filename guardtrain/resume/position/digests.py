"""Telling whether two batches, or two lists of indices, are the same, from a small sample of each.

Checkpoints store these digests, so the digest of a value must never change. None of the user's code is run, and no
value makes a digest fail. What is of an unknown kind, or cannot be read, counts as equal.
"""

import hashlib
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

BatchSample = list[list[object]]  # for each of a batch's one or two digests, the plain data that goes into it

_MOST_VALUES = 256  # in one digest, and also the characters that count of one text
_DEPTH = 3  # of containers within containers
_TOO_LONG_TO_PRINT = 10**4300  # Python refuses to write an integer of more digits
_LARGE_PRIME = 2**61 - 1
_SEPARATOR = "+"
_SAMPLED = 64  # About so many members of a container are read. Stored digests depend on it.


def digest(value: object) -> str:
    """Return a digest of the numbers and texts in a value, and in the plain lists, tuples and dicts within it."""
    return _hash(_collect([], value, _DEPTH, _plain_members))


def batch_digest(batch: object) -> str:
    """Return the batch's `digest`. A second one follows if there is more in other containers, such as a `UserDict`."""
    return digest_of_sample(sample_batch(batch))


def sample_batch(batch: object) -> BatchSample:
    """Copy what goes into the `batch_digest`. Hashing takes most of the time, and is needed only for a checkpoint."""
    plain = _collect([], batch, _DEPTH, _plain_members)
    if not _has_other_container(batch, _DEPTH):
        return [plain]
    return [plain, _collect([], batch, _DEPTH, members)]


def digest_of_sample(sample: BatchSample) -> str:
    """Return the `batch_digest` that the batch had when it was sampled."""
    return _SEPARATOR.join(map(_hash, sample))


def differ(now: str | None, stored: str | None) -> bool:
    """Tell whether two digests are known to be of different batches. A second digest counts only if both have one."""
    if now is None or stored is None:
        return False
    pairs = zip(now.split(_SEPARATOR), stored.split(_SEPARATOR), strict=False)
    return any(one != other for one, other in pairs)


def _hash(samples: list[object]) -> str:
    listed = ", ".join(filter(None, map(_text_of, samples)))
    return hashlib.sha256(f"[{listed}]".encode()).hexdigest()[:12]


def _text_of(sample: object) -> str | None:
    try:
        return ascii(sample)
    except ValueError:  # it holds an integer of more digits than Python will write
        return None


def _is_plain_container(value: object) -> bool:
    kind = type(value)
    return kind is list or kind is tuple or kind is dict


def _plain_members(value: object) -> list[Any]:
    return members(value) if _is_plain_container(value) else []


def _has_other_container(value: object, depth: int) -> bool:
    inner = members(value) if depth and type(value) is not torch.Tensor else []
    if not inner:
        return False
    if not _is_plain_container(value):
        return True
    return any(_has_other_container(member, depth - 1) for member in inner)


def _collect(
    samples: list[object], value: object, depth: int, members_of: Callable[[object], list[Any]]
) -> list[object]:
    """Add a sample of the value, or of each thing within it, to the list. Return that list."""
    try:
        sample = _sample_of(value)
    except Exception:  # torch, for one, has many tensors whose numbers it cannot list
        sample = None
    if sample is not None:
        samples.append(sample)
    elif depth:
        for member in members_of(value):
            if len(samples) < _MOST_VALUES:
                _collect(samples, member, depth - 1, members_of)
    return samples


def _sample_of(value: Any) -> object:
    """Return a small sample of the value as plain data, or None if it is of an unknown kind."""
    kind = type(value)
    if kind is torch.Tensor:
        is_dense = value.layout is torch.strided and not value.is_nested and not value.is_quantized
        if value.is_cpu and is_dense and value.is_contiguous():
            # This is `evenly_spread` in one operator, as it runs for each batch of a stream.
            length = value.numel()
            stride = length // _SAMPLED or 1
            return value.as_strided([(length + stride - 1) // stride], [stride]).tolist()
    elif kind is np.ndarray and value.dtype.kind in "biufU":
        return value.flat[evenly_spread(value.size)].tolist()
    elif kind is str or kind is bytes:
        return value[:_MOST_VALUES]
    elif kind is int:
        return value if abs(value) < _TOO_LONG_TO_PRINT else value % _LARGE_PRIME
    elif kind is float or kind is bool or kind is range:
        return value
    elif issubclass(kind, np.number):
        return np.number.item(value)
    return None


def members(value: Any) -> list[Any]:
    """Return a sample of what a list, a tuple or a mapping holds, subclasses included. Anything else gives nothing.

    A mapping that is no dict is read through the dicts among its attributes, which is where a `UserDict` has its items.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), 2 * _SAMPLED))
    if issubclass(kind, list):
        return list.__getitem__(value, evenly_spread(list.__len__(value)))
    if issubclass(kind, tuple):
        return list(tuple.__getitem__(value, evenly_spread(tuple.__len__(value))))
    try:
        if not issubclass(kind, Mapping):
            return []
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:  # It has slots alone, or a metaclass that `issubclass` cannot work with.
        return []
    dicts = [attribute for attribute in members(attributes) if issubclass(type(attribute), dict)]
    return [member for items in dicts for member in members(items)][: 2 * _SAMPLED]


def evenly_spread(length: int) -> slice:
    """Return the slice that takes a sample from the whole of a sequence of that length."""
    return slice(None, None, max(1, length // _SAMPLED))
