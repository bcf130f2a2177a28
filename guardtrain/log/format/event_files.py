"""The framing of TensorBoard's event files. TensorBoard's own reader and writer are ten times too slow for this.

A file is a row of records. A record is a head, its data, and the data's checksum. The head is the data's length and the
length's checksum, so a reader can tell a true head from other bytes, and find its way back in after a damaged stretch.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import fsspec
import google_crc32c
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from guardtrain.common.file_tree import list_files

HEAD = 12  # the bytes before a record's data
TAIL = 4  # the bytes after a record's data
_LENGTH_BYTES = 8
_CHUNK = 2**21
_SEARCH_CHUNK = 2**16  # small, since a running job searches its own log
_LONGEST_LEAD = 64  # the bytes from the start of a record to the tag of its first value
_LONGEST_DATA = 2**32
_POSSIBLE_LENGTH = re.compile(rb"(?=(?!\0{3}).{3}\0{5})", re.DOTALL)  # from 1 byte to 16 MiB, little-endian
_OUR_NAME = re.compile(r"\.guardtrain\.\d+$")


def frame(data: bytes) -> bytes:
    """Return the record that holds `data`."""
    return _head(len(data)) + data + _checksum(data)


def frame_all(records: Iterable[bytes]) -> bytes:
    """Return a row of records, one for each piece of data."""
    return b"".join(map(frame, records))


def _checksum(data: bytes) -> bytes:
    """Return the CRC32C of `data`, masked as TensorFlow's record format has it."""
    crc = google_crc32c.value(data)
    masked: int = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return masked.to_bytes(TAIL, "little")


@functools.lru_cache(maxsize=512)
def _head(length: int) -> bytes:
    packed = length.to_bytes(_LENGTH_BYTES, "little")
    return packed + _checksum(packed)


@functools.lru_cache(maxsize=512)
def _record_size(head: bytes) -> int:
    """Return the size of the whole record that begins with `head`, or 0 if those bytes are no head."""
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    return HEAD + length + TAIL if head == _head(length) else 0


def parse(data: bytes) -> Any:
    """Return the Event message in a record's data, or None if the data is damaged."""
    try:
        return event_pb2.Event.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def text_of(event: Any) -> bytes:
    """Return the content of the string tensor that is an Event's first value."""
    return b"".join(event.summary.value[0].tensor.string_val)


def locate(path: str) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the path within that system."""
    if "://" in path:
        system, inner = fsspec.core.url_to_fs(path, use_listings_cache=False)
        return system, inner
    local = fsspec.filesystem("file")
    return local, fsspec.implementations.local.make_path_posix(path)


def list_event_files(system: Any, folder: str, depth: int | None) -> dict[str, int]:
    """Return the size of each event file by path, down to `depth`. The folder's own files are at depth 1."""
    sizes = list_files(system, folder, depth=depth, named=lambda name: "tfevents" in name)
    return dict(sorted(sizes.items()))


def is_named_as_ours(path: str) -> bool:
    """Tell whether an event file has the name of one that the guard has written."""
    return _OUR_NAME.search(path) is not None


class Tagged(NamedTuple):
    """A record that was found by its tag.

    Attributes:
        offset: Where the record starts in its file.
        event: Its Event message, or None if the file ends within the record.
    """

    offset: int
    event: Any


def find_tagged(file: IO[bytes], tag: str, start: int, stop: int) -> Iterator[Tagged]:
    """Yield each sound record whose first value has `tag`, if that tag ends between the two offsets.

    Searching for the tag is faster by far than walking the records, and gets past a damaged stretch.
    """
    field = bytes([0x0A, len(tag)]) + tag.encode()  # as protobuf encodes a Value's tag
    for position in _occurrences(file, field, start, stop):
        found = _record_around(file, position, stop)
        if found is not None and (found.event is None or _first_tag(found.event) == tag):
            yield found


def _occurrences(file: IO[bytes], needle: bytes, start: int, stop: int) -> Iterator[int]:
    """Yield the offset of each `needle` that ends between the two offsets."""
    overlap = len(needle) - 1
    for base in range(max(0, start - overlap), stop, _SEARCH_CHUNK):
        file.seek(base)
        chunk = file.read(min(_SEARCH_CHUNK + overlap, stop - base))
        at = chunk.find(needle)
        while at >= 0:
            yield base + at
            at = chunk.find(needle, at + 1)


def _first_tag(event: Any) -> str | None:
    values = event.summary.value
    return str(values[0].tag) if values else None


def _record_around(file: IO[bytes], position: int, stop: int) -> Tagged | None:
    """Return the record that has a tag at `position`, or None if no sound record does."""
    head = _head_before(file, position)
    if head is None:
        return None
    offset, length = head
    if offset + HEAD + length + TAIL > stop:
        return Tagged(offset, None)
    file.seek(offset + HEAD)
    data = file.read(length)
    if file.read(TAIL) != _checksum(data):
        return None
    event = parse(data)
    return None if event is None else Tagged(offset, event)


def _head_before(file: IO[bytes], position: int) -> tuple[int, int] | None:
    """Return the offset and the data's length of the nearest record whose data reaches past `position`."""
    first = max(0, position - _LONGEST_LEAD)
    file.seek(first)
    lead = file.read(position - first)
    for at in range(len(lead) - HEAD, -1, -1):
        length = int.from_bytes(lead[at : at + _LENGTH_BYTES], "little")
        reaches_position = first + at + HEAD + length > position
        if reaches_position and length < _LONGEST_DATA and lead[at : at + HEAD] == _head(length):
            return first + at, length
    return None


class Chunk(NamedTuple):
    """Whole records that follow each other.

    Attributes:
        bounds: Where each record starts in `data`, and where the last one ends.
        next_offset: The offset in the file from which to read on.
    """

    data: bytes
    bounds: list[int]
    next_offset: int

    def record(self, index: int) -> bytes:
        """Return the data of one record."""
        return self.data[self.bounds[index] + HEAD : self.bounds[index + 1] - TAIL]


def read_chunks(file: IO[bytes], start: int, stop: int) -> Iterator[Chunk]:
    """Yield the records between two offsets, up to the first that is cut. A damaged stretch is passed over.

    The checksums of the records' data are not verified, since that would take longer than all the rest.
    """
    while start < stop:
        file.seek(start)
        data = file.read(min(_CHUNK, stop - start))
        bounds = _bounds_of_whole_records(data)
        passed = _bytes_to_pass(data, bounds[-1])
        if not passed:
            return
        start += passed
        yield Chunk(data, bounds, start)


def _bounds_of_whole_records(data: bytes) -> list[int]:
    bounds = [0]
    at = 0
    end = len(data)
    while size := _record_size(data[at : at + HEAD]):
        at += size
        if at > end:
            break
        bounds.append(at)
    return bounds


def _bytes_to_pass(data: bytes, whole: int) -> int:
    """Return how far on the next chunk starts, given that the first `whole` bytes of `data` are whole records."""
    cut_size = _record_size(data[whole : whole + HEAD])
    if cut_size > _CHUNK // 2:
        return whole + cut_size  # such a large record is an image or a graph, and is skipped
    if whole or cut_size:
        return whole  # the next chunk has the cut record whole
    return _next_head(data)


def _next_head(data: bytes) -> int:
    """Return the offset of the first head in `data`; or, if there is none, the first at which one may yet begin."""
    for match in _POSSIBLE_LENGTH.finditer(data):
        at = match.start()
        if _record_size(data[at : at + HEAD]):
            return at
    return max(0, len(data) - HEAD + 1)
