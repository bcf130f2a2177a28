"""The bytes of a tensor's storage or of an array, read and written without a copy of all of them."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from guardtrain.common.sizes import MIB

_CHUNK = 4 * MIB  # No more is copied at once, since a save may come when memory is nearly full.
_LEAST_SAMPLED = 64 * MIB  # A smaller buffer is always read whole.
_SAMPLES = 64
_SAMPLE_BYTES = 4096

AFTER_SAMPLE = "+"  # ends the checksum of a sample, in a digest


class Buffer:
    """The bytes of a storage, of a contiguous array, or of another object that has the buffer protocol."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @property
    def size(self) -> int:
        return self.owner.nbytes() if type(self.owner) is torch.UntypedStorage else len(self._view())

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield the bytes piece by piece, in host memory."""
        view = self._view()
        for start in range(0, len(view), _CHUNK):
            chunk = view[start : start + _CHUNK]
            yield chunk.cpu().numpy() if isinstance(chunk, torch.Tensor) else chunk

    def digest(self) -> str:
        """Return the size and a checksum.

        For a large buffer, the checksum of a sample comes first. Nothing follows it if the buffer is a mapped file that
        is only read.
        """
        view = self._view()
        if len(view) < _LEAST_SAMPLED or isinstance(view, torch.Tensor):
            return f"{len(view)}:{_checksum(self.chunks())}"
        starts = range(0, len(view), len(view) // _SAMPLES)
        samples = (view[start : start + _SAMPLE_BYTES] for start in starts)
        sampled = f"{len(view)}:{_checksum(samples)}{AFTER_SAMPLE}"
        if _is_an_input_file(view.ctypes.data):
            return sampled
        return sampled + _checksum(self.chunks())

    def copy(self) -> "Buffer":
        return Buffer(self.owner.clone() if type(self.owner) is torch.UntypedStorage else self._view().copy())

    def copy_into(self, owner: Any) -> None:
        """Overwrite the bytes of another owner with these. A storage is resized to fit."""
        if type(owner) is torch.UntypedStorage and owner.nbytes() != self.size:
            owner.resize_(self.size)
        target = Buffer(owner)._view()
        start = 0
        for chunk in self.chunks():
            place = slice(start, start + len(chunk))
            target[place] = torch.from_numpy(chunk.copy()) if isinstance(target, torch.Tensor) else chunk
            start = place.stop

    def _view(self) -> Any:
        """Return the bytes as a flat array, or as a flat tensor if they are on a device."""
        owner = self.owner
        if issubclass(type(owner), np.ndarray):
            return np.asarray(owner).ravel(order="K").view(np.uint8)
        if type(owner) is not torch.UntypedStorage:
            return np.frombuffer(owner, np.uint8)
        if owner.device.type != "cpu":
            return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
        # `Tensor.numpy` is avoided, since the storage could never be resized after it.
        return np.asarray(_Memory(owner)) if owner.nbytes() else np.empty(0, np.uint8)


class _Memory:
    """Shows a storage in host memory to NumPy, and keeps it alive meanwhile."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 3}
        self.__array_interface__ = {"data": (storage.data_ptr(), False), **layout}


def _checksum(chunks: Iterable[Any]) -> str:
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _is_an_input_file(address: int) -> bool:
    """Tell whether a file is mapped at the address that this process does not write. It may outsize the memory."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, access, _, _, _, *path = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end and path and os.path.isfile(path[0]):
                return "w" not in access or os.path.getmtime(path[0]) < psutil.Process().create_time()
    return False
