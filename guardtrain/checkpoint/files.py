"""The files of the guard's checkpoints: writing one with next to no memory, marking it meanwhile, and removing it."""

import contextlib
import os
import posixpath
from pathlib import Path
from typing import Any

import fsspec
import psutil
import torch

from guardtrain.checkpoint import formats
from guardtrain.checkpoint.formats import OWN_NAME, UNFINISHED
from guardtrain.file_tree import list_folder
from guardtrain.sizes import MIB

_BLOCK = 5 * MIB  # the least part that S3 takes
_MOST_BLOCKS = 8_000  # it takes 10,000, and the size is an estimate
_CHUNK = MIB


def checkpoint_path(folder: str, step: int, token: str) -> str:
    return posixpath.join(folder, f"guard-step={step:08d}-{token}.ckpt")


def begin_save(path: str, job: str = "") -> None:
    """Mark `path` as unfinished. If the process is killed, the mark stays, and the checkpoint is passed over."""
    system, inner = fsspec.core.url_to_fs(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner + UNFINISHED, job.encode())


def left_unfinished(folder: str, job: str) -> list[str]:
    """What the job was writing when it was killed."""
    system, root = fsspec.core.url_to_fs(folder)
    names = map(posixpath.basename, list_folder(system, root))
    marks = (name for name in names if name.endswith(UNFINISHED))
    own = (name for name in marks if system.cat_file(posixpath.join(root, name)) == job.encode())
    return [posixpath.join(folder, name.removesuffix(UNFINISHED)) for name in own]


def end_save(path: str) -> None:
    system, inner = fsspec.core.url_to_fs(path)
    if not system.exists(inner):
        raise FileNotFoundError(f"nothing was written to {path}")
    if system.isdir(inner) and (missing := formats.missing_part(system, inner)):
        raise FileNotFoundError(f"{path} lacks all or part of {missing}. Do all nodes share that folder?")
    system.rm_file(inner + UNFINISHED)


def is_whole_archive(path: str) -> bool:
    return formats.is_whole_archive(*fsspec.core.url_to_fs(path))


def remove(path: str) -> None:
    """Delete one of the guard's own checkpoints. Any other name is left alone."""
    system, inner = fsspec.core.url_to_fs(path)
    if OWN_NAME.fullmatch(posixpath.basename(inner)):
        for each in (inner, inner + UNFINISHED):
            with contextlib.suppress(OSError):
                # rm() would read brackets in the folder's name as a pattern.
                for file in system.find(each) if system.isdir(each) else ():
                    system.rm_file(file)
                (system.rmdir if system.isdir(each) else system.rm_file)(each)


def stream(checkpoint: object, path: str, size: float) -> None:
    """`torch.save` to a path or a URL, of something of about `size` bytes."""
    system, inner = fsspec.core.url_to_fs(path)
    with system.open(inner, "wb", block_size=max(_BLOCK, int(size / _MOST_BLOCKS))) as file:
        chunks = _InChunks(file)
        try:
            torch.save(checkpoint, chunks)  # type: ignore[arg-type]
        except RuntimeError as error:  # torch's own words for a full disk are "unexpected pos"
            raise chunks.error or error from None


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
