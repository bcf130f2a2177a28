"""The part of a state file that has bytes. Each record is found by its offset.

A pickler keeps all that it is given, in case it comes again, and that takes over 500 bytes for a tensor. A replay
buffer may have a million of them. So a tensor or an array that is no more than its bytes is a record by itself.
"""

import functools
import gc
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.resume.state import tensors
from guardtrain.resume.state.buffers import Buffer

_LENGTHS = struct.Struct("<IQ")  # of a record's description, and of its bytes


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
        offset = self._file.tell()
        self._file.write(_LENGTHS.pack(len(description), buffer.size) + description)
        for chunk in buffer.chunks():
            self._file.write(chunk.data)
        return offset

    def add_plain(self, value: Any) -> int | None:
        """Write a tensor or an array once. Return None if it is more than its own bytes."""
        if id(value) not in self._offsets:
            plain = _as_plain(value)
            if plain is None or self._is_elsewhere(id(plain[0].owner)):
                return None
            self._offsets[id(value)] = self.add_bytes(plain[0], _pickled(plain[1]))
            self._written.append(value)
        return self._offsets[id(value)]


class DataReader:
    """Reads records from all the bytes of such a file."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data
        self._made: dict[int, Any] = {}

    def read(self, offset: int) -> Any:
        if offset in self._made:
            return self._made[offset]
        described, size = _LENGTHS.unpack_from(self._data.data, offset)
        start = offset + _LENGTHS.size + described
        buffer = Buffer(self._data[start : start + size])
        if not described:
            return buffer
        dtype, shape, device = _unpickled(self._data[start - described : start].tobytes())
        made: Any = np.empty(shape, dtype) if device is None else torch.empty(shape, dtype=dtype, device=device)
        buffer.copy_into(made if device is None else made.untyped_storage())
        self._made[offset] = made
        return made


def _as_plain(value: Any) -> tuple[Buffer, tuple[Any, ...]] | None:
    if type(value) is np.ndarray:
        is_plain = value.base is None and value.flags.c_contiguous and not value.dtype.hasobject
        return (Buffer(value), (value.dtype, value.shape, None)) if is_plain else None
    has_attributes = any(type(part) is dict and part for part in gc.get_referents(value))  # `vars` would make a dict
    data = None if value.requires_grad or has_attributes else tensors.data_of(value)
    if data is None or value.grad is not None:
        return None
    storage, layout = data
    if (
        not value.is_contiguous()
        or layout.size != storage.nbytes()
        or value._is_view()
        or internals.storage_users(value, storage) != 1
    ):
        return None
    return Buffer(storage), (layout.dtype, layout.shape, str(storage.device))


@functools.lru_cache(maxsize=256)
def _pickled(description: tuple[Any, ...]) -> bytes:
    return pickle.dumps(description)


@functools.lru_cache(maxsize=256)
def _unpickled(description: bytes) -> Any:
    return pickle.loads(description)
