"""Decoding the scalars of many events at once. One by one, with protobuf, a million steps take six seconds."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guardtrain.log.format.curves import Steps, Values
from guardtrain.log.format.event_files import HEAD, TAIL, Chunk

# The byte that begins each field: of an Event, of its Summary, and of a Value in that.
_WALL_TIME, _STEP, _SUMMARY = 0x09, 0x10, 0x2A
_VALUE = 0x0A
_TAG, _SIMPLE_VALUE = 0x0A, 0x15
_PREFIX_BYTES = 7
_PADDING = bytes(64)  # so that a damaged record at the end cannot lead past it

Offsets = NDArray[np.int64]


class Points(NamedTuple):
    """The values with one tag.

    Attributes:
        values: NaN where it is no scalar.
        records: The index of each one's record in its chunk.
        last_time: The wall time of the last.
    """

    tag: str
    steps: Steps
    values: Values
    records: Offsets
    last_time: float


def read_points(chunk: Chunk, prefixes: Collection[str]) -> Iterator[Points]:
    """For each tag under 128 bytes that has the first seven of a prefix. Fields are taken in protobuf's own order."""
    padded, bounds = chunk.data + _PADDING, np.array(chunk.bounds)
    data, starts, ends = np.frombuffer(padded, np.uint8), bounds[:-1] + HEAD, bounds[1:] - TAIL
    has_time = data[starts] == _WALL_TIME
    at = starts + 9 * has_time
    has_step = data[at] == _STEP
    steps, at = _varints(data, at + has_step, has_step)
    has_summary = data[at] == _SUMMARY
    records, at, value_ends = _values(data, _varints(data, at + 1, has_summary)[1], ends * has_summary)

    beginnings = _at_each_byte(padded, "<u8")[at + 2] & np.uint64(256**_PREFIX_BYTES - 1)
    wanted = np.array([int.from_bytes(each.encode()[:_PREFIX_BYTES], "little") for each in prefixes], np.uint64)
    lengths = data[at + 1].astype(np.int64)
    is_wanted = (beginnings == wanted[:, None]).any(axis=0) & (data[at] == _TAG) & (at + 2 + lengths <= value_ends)
    records, at, value_ends, lengths = (each[is_wanted] for each in (records, at + 2, value_ends, lengths))
    is_scalar = (data[at + lengths] == _SIMPLE_VALUE) & (at + lengths + 5 == value_ends)
    values = np.where(is_scalar, _at_each_byte(padded, "<f4")[value_ends - 4], np.nan)

    for tag, chosen in _by_tag(padded, at, lengths):
        own = records[chosen]
        last_time = _at_each_byte(padded, "<f8")[starts[own[-1]] + 1] if has_time[own[-1]] else 0.0
        yield Points(tag, steps[own], values[chosen], own, float(last_time))


def _values(data: NDArray[np.uint8], at: Offsets, ends: Offsets) -> tuple[Offsets, Offsets, Offsets]:
    """The record, start and end of every Value, in the order of the file."""
    records = np.arange(len(at))
    found: list[Offsets] = []
    while not found or len(at):
        is_value = (at < ends) & (data[at] == _VALUE)
        sizes, at = _varints(data, at + 1, is_value)
        is_value &= (sizes > 0) & (sizes <= ends - at)
        records, at, sizes, ends = records[is_value], at[is_value], sizes[is_value], ends[is_value]
        found.append(np.array([records, at, at := at + sizes]))
    table = np.concatenate(found, axis=1)
    records, starts, stops = table[:, np.argsort(table[0], kind="stable")]
    return records, starts, stops


def _varints(data: NDArray[np.uint8], at: Offsets, is_there: NDArray[np.bool_]) -> tuple[Offsets, Offsets]:
    """The numbers at those offsets, 0 where there is none, and the offsets after them."""
    numbers, goes_on = np.zeros(len(at), np.int64), is_there
    for shift in range(0, 64, 7):
        byte = data[at] * goes_on
        numbers |= (byte & 0x7F).astype(np.int64) << shift
        at, goes_on = at + goes_on, byte >= 0x80
        if not goes_on.any():
            break
    return numbers, at


def _by_tag(padded: bytes, at: Offsets, lengths: Offsets) -> Iterator[tuple[str, Offsets]]:
    for length in np.flatnonzero(np.bincount(lengths)[1:128]) + 1:
        left = np.flatnonzero(lengths == length)
        tags = _at_each_byte(padded, f"S{length}")[at[left]]
        while len(left):
            is_same = tags == tags[0]
            yield tags[0].decode(errors="replace"), left[is_same]
            left, tags = left[~is_same], tags[~is_same]


def _at_each_byte(padded: bytes, kind: str) -> NDArray[Any]:
    """What would be read as that type from each offset. Nothing is copied."""
    return np.ndarray(len(padded) - np.dtype(kind).itemsize + 1, kind, padded, strides=(1,))
