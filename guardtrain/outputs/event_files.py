"""The framing of TensorBoard's event files. TensorBoard's own reader and writer are ten times too slow for this."""

import functools
import posixpath
import struct
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

# A record is its length, the length's checksum, its data, and the data's checksum.
_HEAD, _TAIL = 12, 4
_CHUNK = 2**20
_SEARCH_CHUNK = 2**16  # small, since a running job searches its own log
_LONGEST_LEAD = 64  # from the start of a record to the tag of its first value


def _checksum_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_checksum_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    crc, table = 0xFFFFFFFF, _CRC32C
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


@functools.lru_cache(maxsize=512)
def _head(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def frame(data: bytes) -> bytes:
    return _head(len(data)) + data + _checksum(data)


def locate(path: str) -> tuple[Any, str]:
    """The file system of a path or URL, and the path within it."""
    if "://" in path:
        system, inner = fsspec.core.url_to_fs(path, use_listings_cache=False)
        return system, inner
    local = fsspec.filesystem("file")
    return local, fsspec.implementations.local.make_path_posix(path)


def list_event_files(system: Any, folder: str, depth: int | None) -> dict[str, int]:
    """The size of each event file down to `depth`, where 1 is the folder's own, by path."""
    found = system.find(folder, maxdepth=depth, detail=True)
    return {
        path: details["size"]
        for path, details in sorted(found.items())
        if "tfevents" in posixpath.basename(path) and system.isfile(path)
    }


def find_tagged(file: IO[bytes], tag: str, stop: int) -> Iterator[tuple[int, Any]]:
    """Each intact event before offset `stop` whose first value has `tag`, with its offset.

    It searches instead of walking the records, which is faster by far and gets past a damaged stretch.
    """
    needle = bytes([0x0A, len(tag)]) + tag.encode()
    for base in range(0, stop, _SEARCH_CHUNK):
        file.seek(base)
        chunk, at = file.read(_SEARCH_CHUNK + len(needle) - 1), -1
        while (at := chunk.find(needle, at + 1)) >= 0:
            offset, event = _event_around(file, base + at, stop)
            if event is not None and event.summary.value and event.summary.value[0].tag == tag:
                yield offset, event


def _event_around(file: IO[bytes], position: int, stop: int) -> tuple[int, Any]:
    first = max(0, position - _LONGEST_LEAD)
    file.seek(first)
    lead = file.read(position - first)
    for at in range(len(lead) - _HEAD, -1, -1):
        length = int.from_bytes(lead[at : at + 8], "little")
        if 0 < length < stop - first and lead[at : at + _HEAD] == _head(length):
            file.seek(first + at + _HEAD)
            data = file.read(length)
            return first + at, parse(data) if file.read(_TAIL) == _checksum(data) else None
    return position, None


def read_records(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    """The data of each whole record between two offsets, up to the first cut or damaged frame.

    The data's own checksum is not checked: in Python that would take longer than all the rest.
    """
    length_at = struct.Struct("<Q").unpack_from
    while start < stop:
        file.seek(start)
        chunk, at = file.read(min(_CHUNK, stop - start)), 0
        size = len(chunk)
        while at + _HEAD <= size:
            (length,) = length_at(chunk, at)
            if not chunk.startswith(_head(length), at):
                return
            end = at + _HEAD + length
            if end + _TAIL <= size:
                yield chunk[at + _HEAD : end]
            elif length < _CHUNK // 2:
                break  # the next chunk has it whole; a larger one is an image or a graph, and is skipped
            at = end + _TAIL
        if not at:
            return
        start += at


def parse(data: bytes) -> Any:
    """An Event message, or None if the data is damaged."""
    try:
        return event_pb2.Event.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
