"""The framing of TensorBoard's event files. TensorBoard's own reader and writer are ten times too slow for this."""

import functools
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2

from guardtrain.common.file_tree import list_files

# A record is its length, the length's checksum, its data, and the data's checksum.
HEAD, TAIL = 12, 4
_FEWEST_ALIKE, _LONGEST_ALIKE = 16, 128
_CHUNK = 2**21
_SEARCH_CHUNK = 2**16  # small, since a running job searches its own log
_LENGTH = re.compile(rb"(?=(?!\0{3}).{3}\0{5})", re.DOTALL)  # what may be a record's length
_LONGEST_LEAD = 64  # from the start of a record to the tag of its first value


def _checksum_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_checksum_of_byte(byte) for byte in range(256)]


def _crc(data: bytes) -> int:
    crc, table = 0xFFFFFFFF, _CRC32C
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def _masked(crc: Any) -> Any:
    """Of one, or of an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return int.to_bytes(_masked(_crc(data)), 4, "little")


@functools.cache
def _crc_terms() -> NDArray[np.int64]:
    """A CRC is linear. This is what each byte adds to it, by its place in data of the longest length, and its value."""
    rows = [np.array(_CRC32C, np.int64)]
    while len(rows) < _LONGEST_ALIKE:
        rows.append(rows[0][rows[-1] & 0xFF] ^ rows[-1] >> 8)
    return np.array(rows[::-1])


@functools.lru_cache(maxsize=512)
def _head(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def frame(data: bytes) -> bytes:
    return _head(len(data)) + data + _checksum(data)


def frame_all(records: Iterable[bytes]) -> bytes:
    """Those of one step after another have the same length, and get their checksums all at once."""
    framed: list[bytes] = []
    for length, alike in groupby(records, len):
        if len(run := list(alike)) < _FEWEST_ALIKE or not 0 < length <= _LONGEST_ALIKE:
            framed += map(frame, run)
            continue
        head = _head(length)
        joined = bytearray(head + (bytes(TAIL) + head).join(run) + bytes(TAIL))
        rows = np.frombuffer(joined, np.uint8).reshape(len(run), -1)
        terms = _crc_terms()[np.arange(-length, 0), rows[:, HEAD:-TAIL]]
        checksums = _masked(np.bitwise_xor.reduce(terms, axis=1) ^ _crc(bytes(length)))
        rows[:, -TAIL:] = checksums.astype("<u4")[:, None].view(np.uint8)
        framed.append(rows.tobytes())
    return b"".join(framed)


def locate(path: str) -> tuple[Any, str]:
    """The file system of a path or URL, and the path within it."""
    if "://" in path:
        system, inner = fsspec.core.url_to_fs(path, use_listings_cache=False)
        return system, inner
    local = fsspec.filesystem("file")
    return local, fsspec.implementations.local.make_path_posix(path)


def list_event_files(system: Any, folder: str, depth: int | None) -> dict[str, int]:
    """The size of each event file down to `depth`, where 1 is the folder's own, by path."""
    return dict(sorted(list_files(system, folder, depth=depth, named=lambda name: "tfevents" in name).items()))


class Tagged(NamedTuple):
    """`event` is None if the file ends within it."""

    offset: int
    event: Any


def find_tagged(file: IO[bytes], tag: str, start: int, stop: int) -> Iterator[Tagged]:
    """Each event whose first value has `tag`, if that tag ends between the two offsets. Damaged ones are left out.

    It searches instead of walking the records, which is faster by far and gets past a damaged stretch.
    """
    needle = bytes([0x0A, len(tag)]) + tag.encode()
    for base in range(max(0, start - len(needle) + 1), stop, _SEARCH_CHUNK):
        file.seek(base)
        chunk, at = file.read(min(_SEARCH_CHUNK + len(needle) - 1, stop - base)), -1
        while (at := chunk.find(needle, at + 1)) >= 0:
            found = _event_around(file, base + at, stop)
            if found and (found.event is None or [each.tag for each in found.event.summary.value[:1]] == [tag]):
                yield found


def _event_around(file: IO[bytes], position: int, stop: int) -> Tagged | None:
    first = max(0, position - _LONGEST_LEAD)
    file.seek(first)
    lead = file.read(position - first)
    for at in range(len(lead) - HEAD, -1, -1):
        length = int.from_bytes(lead[at : at + 8], "little")
        if position - first - at - HEAD < length < 2**32 and lead[at : at + HEAD] == _head(length):
            if first + at + HEAD + length + TAIL > stop:
                return Tagged(first + at, None)
            file.seek(first + at + HEAD)
            data = file.read(length)
            event = parse(data) if file.read(TAIL) == _checksum(data) else None
            return None if event is None else Tagged(first + at, event)
    return None


class Chunk(NamedTuple):
    """Whole records that follow each other.

    Attributes:
        bounds: Where each starts in `data`, and where the last one ends.
        resume_at: The offset in the file from which to read on.
    """

    data: bytes
    bounds: list[int]
    resume_at: int

    def record(self, index: int) -> bytes:
        return self.data[self.bounds[index] + HEAD : self.bounds[index + 1] - TAIL]


def read_chunks(file: IO[bytes], start: int, stop: int) -> Iterator[Chunk]:
    """The records between two offsets, up to the first that is cut. A damaged stretch is passed over.

    The data's own checksum is not checked: in Python that would take longer than all the rest.
    """
    while start < stop:
        file.seek(start)
        data, bounds, at = file.read(min(_CHUNK, stop - start)), [0], 0
        end, add = len(data), bounds.append
        while (size := _size_of(data[at : at + HEAD])) and (at := at + size) <= end:
            add(at)
        # The next chunk has a cut record whole. A large one is an image or a graph, and is skipped.
        passed = at if size > _CHUNK // 2 else bounds[-1]
        if not (passed := passed or (0 if size else _next_head(data))):
            return
        start += passed
        yield Chunk(data, bounds, start)


def _next_head(data: bytes) -> int:
    """Its offset; or, if there is none, the first at which one may yet begin."""
    heads = (each.start() for each in _LENGTH.finditer(data) if _size_of(data[each.start() : each.start() + HEAD]))
    return next(heads, max(0, len(data) - HEAD + 1))


@functools.lru_cache(maxsize=512)
def _size_of(head: bytes) -> int:
    """Of the whole record; 0 if this is no head of one."""
    length = int.from_bytes(head[:8], "little")
    return HEAD + length + TAIL if head == _head(length) else 0


def text_of(event: Any) -> bytes:
    return b"".join(event.summary.value[0].tensor.string_val)


def parse(data: bytes) -> Any:
    """An Event message, or None if the data is damaged."""
    try:
        return event_pb2.Event.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
