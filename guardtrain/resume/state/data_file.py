"""The section of a state file that has the bytes of tensors and arrays. Each record is found by its offset.

A pickler keeps all that it is given, in case it comes again, and that takes over 500 bytes for a tensor. A replay
buffer may have a million of them. So a tensor or an array that is no more than its bytes is a record by itself.

A record has two lengths, a pickled description, and the bytes. Without a description, it is only a `Buffer`.
"""

import functools
import gc
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from guardtrain import torch_internals
from guardtrain.common.sizes import MIB
from guardtrain.resume.state import tensors
from guardtrain.resume.state.buffers import Buffer

_LENGTHS = struct.Struct("<IQ")  # of a record's description, and of its bytes
_SPILLED_AT_ONCE = 16 * MIB  # which is in memory meanwhile

Spill = Callable[[list[Any]], None]  # moves the tensors and arrays in a list to disk


class _Plain(NamedTuple):
    """A tensor or an array that is no more than its bytes.

    Attributes:
        description: Its dtype, its shape, and its device, which is None for an array.
    """

    buffer: Buffer
    description: tuple[Any, ...]


class DataWriter:
    """Appends records to a file.

    Args:
        is_elsewhere: Tells by its id whether a storage is found elsewhere, and so must not be written.
    """

    def __init__(self, file: IO[bytes], is_elsewhere: Callable[[int], bool]) -> None:
        self._file = file
        self._is_elsewhere = is_elsewhere
        self._offsets: dict[int, int] = {}
        self._written: list[Any] = []  # so that no other value gets the id of one

    def add_bytes(self, buffer: Buffer, description: bytes = b"") -> int:
        """Write a record, and return its offset."""
        offset = self._file.tell()
        self._file.write(_LENGTHS.pack(len(description), buffer.size) + description)
        for chunk in buffer.chunks():
            self._file.write(chunk.data)
        return offset

    def add_plain(self, value: Any) -> int | None:
        """Write a tensor or an array once, and return its offset. Return None if it is more than its own bytes."""
        if id(value) not in self._offsets:
            plain = _plain_array(value) if type(value) is np.ndarray else _plain_tensor(value)
            if plain is None or self._is_elsewhere(id(plain.buffer.owner)):
                return None
            self._offsets[id(value)] = self.add_bytes(plain.buffer, _pickled(plain.description))
            self._written.append(value)
        return self._offsets[id(value)]


class DataReader:
    """Reads records from the bytes of a file that a `DataWriter` wrote.

    Args:
        spill: If given, it gets the new tensors and arrays, some at a time, before anything else refers to them.
    """

    def __init__(self, data: np.ndarray, spill: Spill | None = None) -> None:
        self._data = data
        self._spill = spill
        self._made: dict[int, Any] = {}

    def read(self, offset: int) -> Any:
        """Return a record's tensor or array, which is made only once, or else a `Buffer` of its bytes."""
        if offset not in self._made:
            description, buffer, _ = self._record(offset)
            if not description:
                return buffer
            if self._spill is None:
                self._made[offset] = _make(description, buffer)
            else:
                self._make_ahead(offset, self._spill)
        return self._made[offset]

    def _make_ahead(self, first: int, spill: Spill) -> None:
        offsets: list[int] = []
        values = []
        offset = first
        while offset < min(first + _SPILLED_AT_ONCE, len(self._data)):
            description, buffer, end = self._record(offset)
            if description and offset not in self._made:
                offsets.append(offset)
                values.append(_make(description, buffer))
            offset = end
        spill(values)
        self._made.update(zip(offsets, values, strict=True))

    def _record(self, offset: int) -> tuple[bytes, Buffer, int]:
        """Return a record's description, its bytes, and its end."""
        described, size = _LENGTHS.unpack_from(self._data.data, offset)
        start = offset + _LENGTHS.size + described
        return self._data[start - described : start].tobytes(), Buffer(self._data[start : start + size]), start + size


def _make(description: bytes, buffer: Buffer) -> Any:
    dtype, shape, device = _unpickled(description)
    if device is None:
        array = np.empty(shape, dtype)
        buffer.copy_into(array)
        return array
    tensor = torch.empty(shape, dtype=dtype, device=device)
    buffer.copy_into(tensor.untyped_storage())
    return tensor


def _plain_array(array: np.ndarray) -> _Plain | None:
    if isinstance(array.base, np.ndarray) or not array.flags.c_contiguous or array.dtype.hasobject:
        return None
    return _Plain(Buffer(array), (array.dtype, array.shape, None))


def _plain_tensor(tensor: torch.Tensor) -> _Plain | None:
    has_attributes = any(type(held) is dict and held for held in gc.get_referents(tensor))  # `vars` would make a dict.
    if tensor.requires_grad or has_attributes:
        return None
    data = tensors.data_of(tensor)
    if data is None or tensor.grad is not None:
        return None
    storage, layout = data
    if not tensor.is_contiguous() or layout.size != storage.nbytes():
        return None
    if tensor._is_view() or torch_internals.storage_users(tensor, storage) != 1:
        return None
    return _Plain(Buffer(storage), (layout.dtype, layout.shape, str(storage.device)))


@functools.lru_cache(maxsize=256)
def _pickled(description: tuple[Any, ...]) -> bytes:
    return pickle.dumps(description)


@functools.lru_cache(maxsize=256)
def _unpickled(description: bytes) -> Any:
    return pickle.loads(description)
