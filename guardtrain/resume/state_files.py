"""The files that hold the program's state beside each checkpoint. docs/reference/formats.md describes the format."""

import contextlib
import json
import os
import posixpath
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from guardtrain.common.file_tree import exists, is_local, list_folder, locate, remove_file, replace_file
from guardtrain.common.sizes import MIB
from guardtrain.resume import refusals

STATE_FILE_FORMAT = 1

_KEPT = 3  # as many as the guard's two checkpoints and the user's latest need
_FINISHED = "finished"
_DRAFT = ".draft"
_CHECKSUM = struct.Struct("<I")
_STEP_DIGITS = 12  # at the start of a file's name, so that the names sort by step


class Header(NamedTuple):
    """A state file's first line. With a `flaw`, which says why no resume would be exact, nothing follows."""

    world_size: int
    flaw: str | None = None


def folder_of(folder: str, fit: str) -> str:
    """Name the folder that has a fit's state files."""
    return posixpath.join(folder, f"guard-{fit}.state")


def finished_path(folder: str, fit: str) -> str:
    """Name the checkpoint of a fit's end. It has no suffix, so that a script's search for its own passes over it."""
    return posixpath.join(folder_of(folder, fit), _FINISHED)


def is_finished(checkpoint: str) -> bool:
    """Tell whether the path is a `finished_path`."""
    return posixpath.basename(checkpoint) == _FINISHED and posixpath.dirname(checkpoint).endswith(".state")


def path_of(folder: str, fit: str, checkpoint: str, step: int, rank: int) -> str:
    """Name one rank's state file for a checkpoint."""
    name = zlib.crc32(os.fsencode(posixpath.basename(checkpoint)))
    return posixpath.join(folder_of(folder, fit), f"{step:0{_STEP_DIGITS}d}-{name:08x}.rank{rank}")


def find(folders: Iterable[str], fit: str, checkpoint: str, step: int, rank: int) -> str | None:
    """Return the path of one rank's state file in the first of the folders that has it, or None."""
    return next(filter(exists, (path_of(folder, fit, checkpoint, step, rank) for folder in folders)), None)


def flaw_of(folders: list[str], fit: str, checkpoint: str, step: int) -> str | None:
    """Say why a resume from that checkpoint would not be exact. Only rank 0's file is read to its end."""
    first = find(folders, fit, checkpoint, step, 0)
    header = read_header(first)
    if first is None or header.flaw:
        return header.flaw
    for rank in range(1, header.world_size):
        if flaw := read_header(find(folders, fit, checkpoint, step, rank)).flaw:
            return refusals.on_rank(rank, flaw)
    return None if is_undamaged(first) else refusals.STATE_DAMAGED


def read_header(path: str | None) -> Header:
    """Read a state file's header. A file that is missing or unreadable gives one with a flaw."""
    if path is None:
        return Header(0, refusals.STATE_MISSING)
    system, inner = locate(path)
    with system.open(inner) as file, contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(file.readline())
        if stored["format"] == STATE_FILE_FORMAT:
            return Header(int(stored["world_size"]), stored["flaw"])
    return Header(0, refusals.STATE_DAMAGED_OR_LATER)


def is_undamaged(path: str) -> bool:
    """Tell whether the file matches the checksum at its end."""
    system, inner = locate(path)
    left = system.size(inner) - _CHECKSUM.size
    checksum = 0
    with system.open(inner) as file:
        while left > 0 and (chunk := file.read(min(MIB, left))):
            checksum = zlib.crc32(chunk, checksum)
            left -= len(chunk)
        return bool(file.read() == _CHECKSUM.pack(checksum))


@contextlib.contextmanager
def writing(path: str, world_size: int) -> Iterator[IO[bytes]]:
    """Yield a file to write the body to. The state file appears under its name only when it is whole."""
    system, inner = locate(path)
    draft = inner + _DRAFT if is_local(system) else inner  # a bucket shows an object only once it is whole
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    try:
        with system.open(draft, "wb", block_size=32 * MIB) as file:
            summing = _Summing(file)
            summing.write(_line(Header(world_size)))
            yield summing  # type: ignore[misc]
            file.write(_CHECKSUM.pack(summing.checksum))
            if is_local(system):
                file.flush()
                os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            system.rm_file(draft)
        raise
    if is_local(system):
        os.replace(draft, inner)


def body_end(size: int) -> int:
    """Return where the body ends in a file of that size."""
    return size - _CHECKSUM.size


def write_flaw(path: str, world_size: int, flaw: str) -> None:
    """Write a state file that only says why no resume from its checkpoint would be exact."""
    replace_file(path, _line(Header(world_size, flaw)))


def prune(newest: str) -> None:
    """Remove the older state files of the newest one's rank. A file with only a flaw takes no whole one's place."""
    folder, name = posixpath.split(newest)
    rank = posixpath.splitext(name)[1]
    names = sorted(map(posixpath.basename, list_folder(*locate(folder))))
    others = [posixpath.join(folder, other) for other in names if other.endswith(rank) and other != name]
    whole = [path for path in others if read_header(path).flaw is None]
    # Files of later steps are left from a start that was rolled back or killed.
    earlier = [path for path in whole if posixpath.basename(path)[:_STEP_DIGITS] <= name[:_STEP_DIGITS]]
    flawed = [path for path in others if path not in whole]
    for path in set(others) - {*earlier[1 - _KEPT :], *flawed[-_KEPT:]}:
        remove_file(path)


def remove_all(folder: str, fit: str) -> None:
    """Remove a fit's state files, and their folder."""
    system, inner = locate(folder_of(folder, fit))
    for path in list_folder(system, inner):
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path)
    if is_local(system):
        with contextlib.suppress(OSError):
            os.rmdir(inner)


def _line(header: Header) -> bytes:
    return json.dumps({"format": STATE_FILE_FORMAT, **header._asdict()}).encode() + b"\n"


class _Summing:
    """A file that passes writes on, and keeps their checksum."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._written = 0
        self.checksum = 0

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        self._written += len(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self._written
