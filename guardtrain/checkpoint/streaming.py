"""Writing a checkpoint's file with next to no memory."""

import os
from pathlib import Path
from typing import Any

import fsspec
import psutil
import torch

from guardtrain.common.sizes import MIB

_LEAST_BLOCK_BYTES = 5 * MIB  # S3 takes no smaller block of an upload
_MOST_BLOCKS = 8_000  # S3 takes 10,000 blocks, and a checkpoint's size is only an estimate
_CHUNK_BYTES = MIB  # the most that a file is handed at once


def stream(checkpoint: object, path: str, size: float) -> None:
    """Write a checkpoint of about `size` bytes to a path or a URL, with `torch.save`."""
    system, inner = fsspec.core.url_to_fs(path)
    block_size = max(_LEAST_BLOCK_BYTES, int(size / _MOST_BLOCKS))
    with system.open(inner, "wb", block_size=block_size) as file:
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
    """Return what `stream` holds of a file in this folder: a block of an upload, and a copy of it on its way."""
    return 0 if _is_local(folder) else 2 * _LEAST_BLOCK_BYTES


def is_in_memory(folder: str) -> bool:
    """Tell whether a folder's files take host memory, as those in a tmpfs do."""
    if not _is_local(folder):
        return False
    path = Path(os.path.realpath(fsspec.core.strip_protocol(folder)))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts at the same place, the later one is in force.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _is_local(folder: str) -> bool:
    return fsspec.utils.get_protocol(folder) in ("file", "local")


class _InChunks:
    """Hands a file small chunks. A remote file copies whatever it is given at once, and torch gives it whole tensors.

    Attributes:
        error: The file's first error, which torch would hide behind one of its own.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self.flush = file.flush
        self.error: Exception | None = None

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _CHUNK_BYTES):
                self._file.write(view[start : start + _CHUNK_BYTES])
        except Exception as error:
            self.error = self.error or error
            raise
        return len(view)
