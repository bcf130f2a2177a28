"""Writing a run's curves, events and records to a TensorBoard event file."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, Protocol

from tensorboard.compat.proto import event_pb2, types_pb2

from guardtrain.events import Event
from guardtrain.outputs.text import markdown_block

LOG_FORMAT = 1
RECORD_TAG = "guard/record"
TEXT_TAG = "guard/events/text_summary"
DENSE_STEPS = 10_000
_WINDOW = 100
_FLUSH_SECONDS = 1.0
_REFRESH_STEPS = 1000


class Writer(Protocol):
    def add_event(self, event: Any) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def open_event_file(folder: str, suffix: str = "") -> Writer:
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer: Writer = EventFileWriter(folder, max_queue_size=4096, filename_suffix=f".guardtrain{suffix}")
    return writer


def own_log(folder: str, prefix: str = "") -> "RunLog":
    """A log in an event file of its own."""
    writer = open_event_file(folder)
    return RunLog(lambda: writer, owns_writer=True, prefix=prefix)


class RunLog:
    """Buffers points and writes them once a second. Events and records are written at once.

    Args:
        writer: Gives the writer. It is asked each time, since a logger may close and reopen its own.
        owns_writer: Whether `close` closes it.
        prefix: Put before each curve's tag.
    """

    def __init__(self, writer: Callable[[], Writer], *, owns_writer: bool, prefix: str = "") -> None:
        self._writer, self._owns_writer, self._prefix = writer, owns_writer, prefix
        self._points: list[tuple[float, int, Mapping[str, float]]] = []
        self._window: dict[str, tuple[float, int]] = {}
        self._written: dict[str, tuple[float, int]] = {}
        self._text_step = -1
        self._flush_at = 0.0

    def add_step(self, step: int, dense: Mapping[str, float], sparse: Callable[[], Mapping[str, float]]) -> None:
        """Log one step: `dense` each time, or as window maxima in a long run, and `sparse` when it has changed."""
        now = time.time()
        is_due = not self._flush_at - _FLUSH_SECONDS <= now < self._flush_at  # the clock may be set back
        if step < DENSE_STEPS:
            self._points.append((now, step, dense))
            looks_at_sparse = step % 10 == 0
        else:
            for tag, value in dense.items():
                if value >= self._window.get(tag, (-math.inf,))[0]:
                    self._window[tag] = (value, step)
            looks_at_sparse = step % _WINDOW == _WINDOW - 1
            if looks_at_sparse:
                self._close_window()
        if looks_at_sparse or is_due:
            self.add_changed(step, sparse())
        if is_due:
            self.flush()

    def add_changed(self, step: int, scalars: Mapping[str, float], *, always: bool = False) -> None:
        changed = {}
        for tag, value in scalars.items():
            last, last_step = self._written.get(tag, (math.nan, -_REFRESH_STEPS))
            is_stale = step - last_step >= (1 if always else _REFRESH_STEPS)
            if is_stale or abs(value - last) > 0.005 * abs(last):
                changed[tag] = value
                self._written[tag] = (value, step)
        if changed:
            self._points.append((time.time(), step, changed))

    def add_event(self, event: Event) -> None:
        # TensorBoard keeps one text a step, so a second event goes one further. Its heading has the true step.
        self._text_step = max(event.step, self._text_step + 1)
        text = f"**{event.kind}** at step {event.step:,} on rank {event.rank}\n\n{markdown_block(event.message)}"
        self._write_string(TEXT_TAG, "text", self._text_step, text)
        self.add_record(event.step, "event", event=asdict(event))

    def add_record(self, step: int, kind: str, **fields: Any) -> None:
        """Write data for `guardtrain report`, under a plugin name that TensorBoard does not show."""
        record = json.dumps({"format": LOG_FORMAT, "record": kind, **fields})
        self._write_string(RECORD_TAG, "guardtrain", step, record)
        self.flush()

    def flush(self) -> None:
        self._close_window()
        points, self._points = self._points, []
        writer = self._writer()
        for wall_time, step, scalars in points:
            event = event_pb2.Event(wall_time=wall_time, step=step)
            for tag, value in scalars.items():
                event.summary.value.add(tag=self._prefix + tag, simple_value=value)
            writer.add_event(event)
        writer.flush()
        self._flush_at = time.time() + _FLUSH_SECONDS

    def close(self) -> None:
        if self._owns_writer:
            self._writer().close()

    def _close_window(self) -> None:
        self._points.extend((time.time(), step, {tag: value}) for tag, (value, step) in self._window.items())
        self._window.clear()

    def _write_string(self, tag: str, plugin: str, step: int, text: str) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = plugin
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(text.encode(errors="backslashreplace"))
        self._writer().add_event(event)
