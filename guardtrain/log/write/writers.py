"""Building TensorBoard's events, and writing them to a file of the guard's own."""

import os
import posixpath
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from guardtrain.common.sizes import MIB
from guardtrain.log.format import records
from guardtrain.log.format.event_files import frame_all
from guardtrain.log.write.growing_file import GrowingFile
from guardtrain.log.write.point_buffer import Point

_LARGEST_UPLOAD = 2 * MIB  # each write to a URL sends the whole file


class EventFile:
    """A new event file in a folder or at a URL. Unlike TensorBoard's writer, it has no thread and takes batches.

    Args:
        is_beside_logger: Whether the user's logger writes to that folder too. TensorBoard's Python loader follows only
            the last file of a folder as it grows, so this one is then named to come first.
    """

    def __init__(self, folder: str, suffix: str = "", *, is_beside_logger: bool = False) -> None:
        # TensorBoard reads a folder's files in the order of their names, so those of one second need an order too.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        start = "by-guardtrain" if is_beside_logger else "events.out"
        name = f"{start}.tfevents.{seconds:010d}.{socket.gethostname()}.{os.getpid()}.guardtrain.{nanoseconds:09d}"
        self._file = GrowingFile(posixpath.join(folder, name + suffix))

    @property
    def is_remote(self) -> bool:
        """Tell whether the file is at a URL."""
        return self._file.is_remote

    @property
    def is_full(self) -> bool:
        """Tell whether the log should continue in a new file, because each write uploads all of this one."""
        return self.is_remote and self._file.size > _LARGEST_UPLOAD

    def write(self, events: Iterable[Any]) -> None:
        """Return once the events are in the file. Each is serialised before the next is taken."""
        if not self._file.size:
            events = chain([event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")], events)
        self._file.append(frame_all(event.SerializeToString() for event in events))


def scalars_event(wall_time: float, step: int, scalars: Mapping[str, float], prefix: str = "") -> Any:
    """Build the event for one point of several curves."""
    event = event_pb2.Event(wall_time=wall_time, step=step)
    add = event.summary.value.add
    for tag, value in scalars.items():
        add(tag=prefix + tag, simple_value=value)
    return event


def point_events(points: Iterable[Point], prefix: str) -> Iterator[Any]:
    """Yield the event for each point. Points with the same values share one, so use each before taking the next."""
    values = None
    for wall_time, step, scalars in points:
        if scalars is not values:
            event = scalars_event(wall_time, step, scalars, prefix)
            values = scalars
        event.wall_time = wall_time
        event.step = step
        yield event


def string_event(tag: str, plugin: str, step: int, content: str | bytes) -> Any:
    """Build an event that holds a text, or any bytes, for one of TensorBoard's plugins."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    event = event_pb2.Event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content)
    return event


def record_event(step: int, kind: str, fields: dict[str, Any], tag: str = records.RECORD_TAG) -> Any:
    """Build the event for one of the guard's own records."""
    event = string_event(tag, records.PLUGIN, step, records.encode(kind, fields))
    if kind == "start":  # by which TensorBoard knows that the Memory tab has data
        event.summary.value[0].metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    return event


def image_event(tag: str, step: int, png: bytes, size: tuple[int, int]) -> Any:
    """Build the event for an RGB picture of this width and height."""
    event = event_pb2.Event(wall_time=time.time(), step=step)
    image = event.summary.value.add(tag=tag).image
    image.width, image.height = size
    image.colorspace = 3
    image.encoded_image_string = png
    return event
