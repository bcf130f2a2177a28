"""Building events, and getting them into one of TensorBoard's writers."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

from tensorboard.compat.proto import event_pb2, types_pb2

from guardtrain.outputs.event_files import frame


class Writer(Protocol):
    def get_logdir(self) -> str: ...

    def add_event(self, event: Any) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def scalars_event(wall_time: float, step: int, scalars: Mapping[str, float], prefix: str = "") -> Any:
    event = event_pb2.Event(wall_time=wall_time, step=step)
    add = event.summary.value.add
    for tag, value in scalars.items():
        add(tag=prefix + tag, simple_value=value)
    return event


def string_event(tag: str, plugin: str, step: int, content: str | bytes) -> Any:
    event = event_pb2.Event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    return event


def image_event(tag: str, step: int, png: bytes, size: tuple[int, int]) -> Any:
    event = event_pb2.Event(wall_time=time.time(), step=step)
    image = event.summary.value.add(tag=tag).image
    image.width, image.height, image.colorspace, image.encoded_image_string = *size, 3, png
    return event


def write_events(writer: Writer, events: list[Any]) -> None:
    """Write events, and return once they are in the file."""
    if (file := appending_file(writer)) is not None:
        file.write(b"".join([frame(event.SerializeToString()) for event in events]))
        return
    for event in events:
        writer.add_event(event)
    writer.flush()


def appending_file(writer: Writer) -> Any:
    """The writer's file, if a whole batch can be appended to it in between the writer's own records.

    The writer opens the file anew for each event, at several times the cost. This is the one private name of
    TensorBoard's in use. TensorFlow's files and remote ones do not append atomically, and take the slow way.
    """
    file = getattr(writer, "_general_file_writer", None)
    is_plain = "tensorflow_stub" in type(file).__module__ and "://" not in str(writer.get_logdir())
    return file if is_plain else None
