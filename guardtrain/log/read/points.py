"""Decoding the scalars of many events at once. One by one, with protobuf, a million steps take six seconds.

In protobuf's encoding, a field is a byte that names it, and then a fixed-size number, a varint, or a length and that
many bytes. The fields of a scalar's Event come in this order, and one that is zero is left out:

    wall_time, step, summary(value(tag, simple_value), value(...), ...)

The decoder keeps an array with one offset for each record of a chunk, and moves all of them past one field at a time.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guardtrain.log.format.curves import Floats, Steps
from guardtrain.log.format.event_files import HEAD, TAIL, Chunk

# The byte that begins each field of an Event, of its Summary, and of a Value in that Summary.
_WALL_TIME = 0x09
_STEP = 0x10
_SUMMARY = 0x2A
_VALUE = 0x0A
_TAG = 0x0A
_SIMPLE_VALUE = 0x15

_DOUBLE_BYTES = 8
_FLOAT_BYTES = 4
_LONGEST_TAG = 127  # the length of a longer tag takes two bytes
_PREFIX_BYTES = 7  # as long as "memory/", and short enough to be compared as one integer
_PADDING = bytes(64)  # so that a damaged record at the end cannot lead past the data

_Bytes = NDArray[np.uint8]
_Offsets = NDArray[np.int64]
_Mask = NDArray[np.bool_]


class Points(NamedTuple):
    """The values of a chunk that have one tag.

    Attributes:
        values: Each scalar, or NaN for a value that is no scalar.
        records: The index of each value's record in its chunk.
        last_time: The wall time of the last value.
    """

    tag: str
    steps: Steps
    values: Floats
    records: _Offsets
    last_time: float


def read_points(chunk: Chunk, prefixes: Collection[str]) -> Iterator[Points]:
    """Yield the points of each tag that shares its first seven bytes with a prefix, and has under 128 bytes."""
    padded = chunk.data + _PADDING
    data = np.frombuffer(padded, np.uint8)
    bounds = np.array(chunk.bounds)
    starts = bounds[:-1] + HEAD
    ends = bounds[1:] - TAIL

    has_time = data[starts] == _WALL_TIME
    at = np.where(has_time, starts + 1 + _DOUBLE_BYTES, starts)
    has_step = data[at] == _STEP
    steps, at = _varints(data, np.where(has_step, at + 1, at), has_step)
    has_summary = data[at] == _SUMMARY
    _, at = _varints(data, at + 1, has_summary)
    records, value_starts, value_ends = _find_values(data, at, np.where(has_summary, ends, 0))

    tag_starts = value_starts + 2
    tag_ends = tag_starts + data[value_starts + 1]
    has_tag = (data[value_starts] == _TAG) & (tag_ends <= value_ends)
    wanted = np.flatnonzero(has_tag & _has_prefix(padded, tag_starts, prefixes))

    for tag, with_tag in _by_tag(padded, tag_starts[wanted], tag_ends[wanted]):
        chosen = wanted[with_tag]
        values = _scalars(padded, tag_ends[chosen], value_ends[chosen])
        own_records = records[chosen]
        last = own_records[-1]
        last_time = _at_each_byte(padded, "<f8")[starts[last] + 1] if has_time[last] else 0.0
        yield Points(tag, steps[own_records], values, own_records, float(last_time))


def _find_values(data: _Bytes, at: _Offsets, ends: _Offsets) -> tuple[_Offsets, _Offsets, _Offsets]:
    """Return the record, the start and the end of every Value between `at` and `ends`, in the order of the file."""
    records = np.arange(len(at))
    found: list[_Offsets] = []
    while not found or len(at):  # each pass takes the next Value of every record that has one
        is_value = (at < ends) & (data[at] == _VALUE)
        sizes, starts = _varints(data, at + 1, is_value)
        is_value &= (sizes > 0) & (sizes <= ends - starts)
        records = records[is_value]
        starts = starts[is_value]
        ends = ends[is_value]
        at = starts + sizes[is_value]
        found.append(np.array([records, starts, at]))
    table = np.concatenate(found, axis=1)
    records, starts, stops = table[:, np.argsort(table[0], kind="stable")]
    return records, starts, stops


def _varints(data: _Bytes, at: _Offsets, is_there: _Mask) -> tuple[_Offsets, _Offsets]:
    """Return the varint at each offset, or 0 where there is none, and the offset after it."""
    numbers = np.zeros(len(at), np.int64)
    has_more = is_there
    for shift in range(0, 64, 7):
        byte = np.where(has_more, data[at], 0)
        numbers |= (byte & 0x7F).astype(np.int64) << shift
        at = np.where(has_more, at + 1, at)
        has_more = byte >= 0x80
        if not has_more.any():
            break
    return numbers, at


def _has_prefix(padded: bytes, tag_starts: _Offsets, prefixes: Collection[str]) -> _Mask:
    beginnings = _at_each_byte(padded, "<u8")[tag_starts] & np.uint64(256**_PREFIX_BYTES - 1)
    wanted = [int.from_bytes(prefix.encode()[:_PREFIX_BYTES], "little") for prefix in prefixes]
    matches: _Mask = beginnings == np.array(wanted, np.uint64)[:, None]
    return np.asarray(matches.any(axis=0))


def _by_tag(padded: bytes, starts: _Offsets, ends: _Offsets) -> Iterator[tuple[str, _Offsets]]:
    """Yield each distinct tag among those that lie between `starts` and `ends`, with the indices that have it."""
    lengths = ends - starts
    for length in np.flatnonzero(np.bincount(lengths)[1 : _LONGEST_TAG + 1]) + 1:
        left = np.flatnonzero(lengths == length)
        tags = _at_each_byte(padded, f"S{length}")[starts[left]]
        while len(left):
            is_same = tags == tags[0]
            yield tags[0].decode(errors="replace"), left[is_same]
            left = left[~is_same]
            tags = tags[~is_same]


def _scalars(padded: bytes, tag_ends: _Offsets, value_ends: _Offsets) -> Floats:
    """Return the scalar that follows each tag, or NaN where its Value holds something else."""
    is_scalar = _at_each_byte(padded, "u1")[tag_ends] == _SIMPLE_VALUE
    is_scalar &= tag_ends + 1 + _FLOAT_BYTES == value_ends
    return np.where(is_scalar, _at_each_byte(padded, "<f4")[value_ends - _FLOAT_BYTES], np.nan)


def _at_each_byte(padded: bytes, kind: str) -> NDArray[Any]:
    """Return a view whose item at each offset is what would be read from there as the NumPy type `kind`."""
    return np.ndarray(len(padded) - np.dtype(kind).itemsize + 1, kind, padded, strides=(1,))
