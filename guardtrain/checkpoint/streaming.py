"""Writing a checkpoint's file with next to no memory."""

import os
from pathlib import Path
from typing import Any

import fsspec
import psutil
import torch

from guardtrain.common.sizes import MIB

_BLOCK = 5 * MIB  # the least part that S3 takes
_MOST_BLOCKS = 8_000  # it takes 10,000, and the size is an estimate
_CHUNK = MIB


def stream(checkpoint: object, path: str, size: float) -> None:
    """`torch.save` to a path or a URL, of something of about `size` bytes."""
    system, inner = fsspec.core.url_to_fs(path)
    with system.open(inner, "wb", block_size=max(_BLOCK, int(size / _MOST_BLOCKS))) as file:
        chunks = _InChunks(file)
        try:
            torch.save(checkpoint, chunks)  # type: ignore[arg-type]
        except RuntimeError as error:  # torch's own words for a full disk are "unexpected pos"
            raise chunks.error or error from None
        if _is_local(path):
            # The older checkpoint is pruned next, so this one has to outlast a power cut.
            file.flush()
            os.fsync(file.fileno())


def buffer_bytes(folder: str) -> int:
    """What `stream` holds of a file there at once: a block of an upload, and a copy of it on its way."""
    return 0 if _is_local(folder) else 2 * _BLOCK


def is_in_memory(folder: str) -> bool:
    """Whether its files take host memory, as those in a tmpfs do."""
    if not _is_local(folder):
        return False
    path = Path(os.path.realpath(fsspec.core.strip_protocol(folder)))
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs")


def _is_local(folder: str) -> bool:
    return fsspec.utils.get_protocol(folder) in ("file", "local")


class _InChunks:
    """A remote file copies whatever it is given at once, and torch gives it whole tensors."""

    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush
        self.error: Exception | None = None

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _CHUNK):
                self._file.write(view[start : start + _CHUNK])
        except Exception as error:
            self.error = self.error or error
            raise
        return len(view)
