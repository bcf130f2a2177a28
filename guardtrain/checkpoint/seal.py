"""Telling whether a checkpoint is still the very one that a job wrote.

A seal is a digest that is taken after a save, and kept apart from the checkpoint. It has to be cheap, since a
checkpoint may have many gigabytes. For an archive of torch's it covers the pickle, and the checksum that torch has
stored for each tensor. Only a load pays for reading the tensors against those checksums.
"""

import hashlib
from typing import IO, Any

from guardtrain.checkpoint import archive
from guardtrain.checkpoint.formats import SHARD
from guardtrain.common.file_tree import list_files, locate
from guardtrain.common.sizes import MIB

_SAMPLED_BYTES = 32 * MIB  # a seal covers this much at each end of a file that is no archive


def seal_of(path: str) -> str:
    """Return the seal of a file, or of a folder of shards.

    Raises:
        OSError: Or another of `archive.DAMAGE`, if it is missing or damaged.
    """
    system, files = _files_of(path)
    seal = hashlib.sha256()
    for name, size in sorted(files.items()):
        seal.update(b"%d" % size)
        with system.open(name) as file:
            if _is_one_archive(name, file):
                _add_archive(seal, file)
            else:
                _add_ends(seal, file, size)
    return seal.hexdigest()


def has_seal(path: str, seal: str) -> bool:
    """Tell whether a checkpoint is there, and still has this seal."""
    try:
        return seal_of(path) == seal
    except archive.DAMAGE:
        return False


def is_undamaged(path: str) -> bool:
    """Tell whether each archive in a checkpoint matches its checksums. This reads all of it."""
    try:
        system, files = _files_of(path)
        for name in files:
            with system.open(name) as file:
                if _is_one_archive(name, file):
                    archive.read_through(archive.open_archive(file))
    except archive.DAMAGE:
        return False
    return True


def _files_of(path: str) -> tuple[Any, dict[str, int]]:
    system, inner = locate(path)
    files = list_files(system, inner)
    if not files:
        raise FileNotFoundError(path)
    return system, files


def _is_one_archive(name: str, file: IO[bytes]) -> bool:
    # A shard of torch.distributed.checkpoint is many archives, one after the other.
    return not name.endswith(SHARD) and archive.begins_like_one(file)


def _add_archive(seal: "hashlib._Hash", file: IO[bytes]) -> None:
    opened = archive.open_archive(file)
    for entry in opened.infolist():
        seal.update(ascii((entry.filename, entry.file_size, getattr(entry, "CRC", None))).encode())
    seal.update(archive.pickle_in(opened) or b"")


def _add_ends(seal: "hashlib._Hash", file: IO[bytes], size: int) -> None:
    for offset in range(0, size, MIB):
        if offset < _SAMPLED_BYTES or offset >= size - _SAMPLED_BYTES:
            file.seek(offset)
            seal.update(file.read(MIB))
