"""Building events, and getting them into one of TensorBoard's writers."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from guardtrain.outputs import records
from guardtrain.outputs.event_files import frame_all

_CHECK_SECONDS = 0.5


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


def record_event(step: int, kind: str, fields: dict[str, Any], tag: str = records.RECORD_TAG) -> Any:
    event = string_event(tag, records.PLUGIN, step, records.encode(kind, fields))
    if kind == "start":  # by which TensorBoard knows that the Memory tab has data
        event.summary.value[0].metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    return event


def image_event(tag: str, step: int, png: bytes, size: tuple[int, int]) -> Any:
    event = event_pb2.Event(wall_time=time.time(), step=step)
    image = event.summary.value.add(tag=tag).image
    image.width, image.height, image.colorspace, image.encoded_image_string = *size, 3, png
    return event


def is_remote(writer: Writer) -> bool:
    return "://" in str(writer.get_logdir())


def write_events(writer: Writer, events: list[Any]) -> None:
    """Write events, and return once they are in the file.

    TensorBoard's writer opens the file anew for each event, and its `flush` holds up the user's own logging. So they
    go as one batch, by the only private names of TensorBoard's in use.
    """
    if (file := appending_file(writer)) is not None:
        file.write(_framed(events))
    elif (queue := writers_queue(writer)) is not None:
        _write_in_turn(queue, _Batch(_framed(events)))
    else:
        for event in events:
            writer.add_event(event)
        writer.flush()


def catch_up(writer: Writer) -> None:
    """Return once what the user has logged is in the file."""
    if appending_file(writer) is None:
        write_events(writer, [])
    else:
        writer.flush()


def appending_file(writer: Writer) -> Any:
    """The writer's file, if it appends atomically. TensorFlow's files and remote ones do not."""
    file = getattr(writer, "_general_file_writer", None)
    return file if "tensorflow_stub" in type(file).__module__ and not is_remote(writer) else None


def writers_queue(writer: Writer) -> Any:
    """What feeds the writer's own thread, if it is built as expected."""
    queue = getattr(writer, "_async_writer", None)
    return queue if hasattr(queue, "_worker") and hasattr(getattr(queue, "_writer", None), "_writer") else None


@dataclass(frozen=True)
class _Batch:
    """It is true even if it is empty: the writer's `flush` would wait for a false item for good."""

    framed: bytes
    is_written: threading.Event = field(default_factory=threading.Event)


def _framed(events: list[Any]) -> bytes:
    return frame_all([event.SerializeToString() for event in events])


def _write_in_turn(queue: Any, batch: _Batch) -> None:
    if "write" not in vars(records := queue._writer):
        records.write = partial(_write_record_or_batch, records._writer, records.write)
    queue.write(batch)
    while not batch.is_written.wait(_CHECK_SECONDS):
        if not queue._worker.is_alive() and not batch.is_written.is_set():
            raise OSError(f"TensorBoard's writer has ended: {getattr(queue._worker, 'exception', None)}")


def _write_record_or_batch(file: Any, write_record: Callable[[bytes], None], data: bytes | _Batch) -> None:
    if not isinstance(data, _Batch):
        write_record(data)
        return
    if data.framed:
        file.write(data.framed)
    file.flush()
    data.is_written.set()
