"""Writing a run's curves, events and records to a TensorBoard event file.

The training thread puts points and records into buffers, and the writer's thread takes them from there. A record, a new
phase and a leap to a new height are written at once, so that a kill costs none of them.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from guardtrain.log.format import records
from guardtrain.log.format.curves import VALIDATION
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.write.background_writer import BackgroundWriter, InlineWriter
from guardtrain.log.write.growing_file import UPLOAD_SECONDS
from guardtrain.log.write.layout import LAYOUT_TAG, layout_to_write
from guardtrain.log.write.point_buffer import Point
from guardtrain.log.write.series_buffer import SeriesBuffer
from guardtrain.log.write.writers import EventFile, image_event, point_events, record_event, string_event
from guardtrain.sensing.limits import is_address_space_limited

TEXT_TAG = "guard/events/text_summary"
SUMMARY_TAG = "guard/at_a_glance"  # the Text tab is in the order of the tags
CHART_TAG = "guard/chart"
_POINTS_KEPT = 1024  # the summary keeps this many points of each curve
_QUIET_SECONDS = 0.5  # after so long with no point, the thread reads the memory itself


class RunLog(SeriesBuffer):
    """Buffers points, which a thread writes once a second, or twice a minute to a URL. Records are written at once.

    Args:
        folder: The folder or URL in which it makes an event file of its own.
        prefix: Put before each tag that TensorBoard shows.
        is_beside_logger: Whether the folder is the run of a TensorBoardLogger.

    Attributes:
        read_used: Returns the host's memory in MiB, or None. The thread calls it when no step comes.
    """

    def __init__(self, folder: str, prefix: str = "", *, is_beside_logger: bool = False) -> None:
        super().__init__()
        self._is_beside_logger = is_beside_logger
        self._folder = folder if "://" in folder else os.path.abspath(folder)  # the job may change its directory
        self._prefix = prefix
        self.read_used: Callable[[], float | None] = lambda: None

        # Both threads use these, under the lock.
        self._queued: list[Any] = []  # TensorBoard's events, other than points
        self._for_the_summary: list[Point] = []
        self._stage = StageLog()

        # This is the training thread's.
        self._text_step = -1

        # These are the writer's.
        self._file: EventFile | None = None
        self._has_layout = False
        self._points_wait_until = 0.0
        self._is_asked_for = False
        writer = InlineWriter if is_address_space_limited() else BackgroundWriter
        self._writer = writer(self._deliver, self._finish)

    @property
    def has_heartbeat(self) -> bool:
        """Tell whether the log is written to however long a step takes."""
        return isinstance(self._writer, BackgroundWriter)

    def add_to_series(self, step: int, kind: str, **fields: Any) -> None:
        """Log a record that can wait for the next points."""
        self._queue(record_event(step, kind, fields, records.SERIES_TAG))

    def add_event(self, event: LoggedEvent) -> None:
        """Write the record of an event, at once."""
        self.add_record(event.step, "event", **event.record_fields())

    def add_card(self, step: int, markdown: str) -> None:
        """Show an event's card in TensorBoard's Text tab."""
        # TensorBoard keeps one text a step, so a second event goes one further. Its heading has the true step.
        self._text_step = max(step, self._text_step + 1)
        self._queue(string_event(self._prefix + TEXT_TAG, "text", self._text_step, markdown))

    def add_summary(self, step: int, markdown: str) -> None:
        """Show the stage's summary in TensorBoard's Text tab."""
        self._queue(string_event(self._prefix + SUMMARY_TAG, "text", step, markdown))
        self.flush()

    def add_chart(self, step: int, png: bytes, size: tuple[int, int]) -> None:
        """Show the summary's chart in TensorBoard's Images tab."""
        self._queue(image_event(self._prefix + CHART_TAG, step, png, size))
        self.flush()

    @property
    def world_size(self) -> int:
        """The number of ranks, as the stage's first record has it."""
        return self._stage.world_size

    @contextlib.contextmanager
    def stage_so_far(self) -> Iterator[StageLog]:
        """Give what has been logged of this stage, which stands still within the context."""
        with self._lock:
            self._add_to_the_summary()
            yield self._stage

    def add_record(self, step: int, kind: str, **fields: Any) -> None:
        """Write data for `guardtrain report` and the Memory tab, at once."""
        self._queue(record_event(step, kind, fields))
        self.flush()
        records.apply(self._stage, {"record": kind, **fields}, step, time.time())

    def flush(self) -> None:
        """Write what waits, and wait a short while for that."""
        self._is_asked_for = True
        self._writer.send()

    def close(self) -> None:
        """Write what waits, and end the thread."""
        self._is_asked_for = True
        self._writer.close()

    def _hurry(self) -> None:
        self._writer.wake()

    def _check(self) -> None:
        self._writer.check()

    def _queue(self, event: Any) -> None:
        with self._lock:
            self._queued.append(event)

    def _add_to_the_summary(self) -> None:
        points = self._for_the_summary
        self._for_the_summary = []
        by_tag: dict[str, list[tuple[int, float]]] = {}
        for _, step, scalars in points:
            for tag, value in scalars.items():
                by_tag.setdefault(tag, []).append((step, value))
        for tag, added in by_tag.items():
            steps, values = zip(*added, strict=True)
            self._stage.series.add_points(tag, list(steps), list(values), _POINTS_KEPT)

    # On the background writer's thread

    def _deliver(self) -> None:
        if not self._is_asked_for and time.monotonic() < self._points_wait_until:
            return
        self._is_asked_for = False
        with self._lock:
            self._points.sort_in()
        is_quiet = time.time() - self._points.last_time > _QUIET_SECONDS
        used = self.read_used() if is_quiet else None
        with self._lock:
            points = self._points.take()
            queued = self._queued
            self._queued = []
            self._for_the_summary += points
            if len(self._for_the_summary) > _POINTS_KEPT:
                self._add_to_the_summary()
            progress = self._take_progress(used, writes_anyway=bool(points or queued))
        if not (points or progress or queued):
            return
        self._write(chain(point_events(points, self._prefix), progress, queued))
        has_steps = any(not tag.startswith(VALIDATION) for _, _, scalars in points for tag in scalars)
        if has_steps and not self._has_layout:
            self._keep_layout()

    def _take_progress(self, used: float | None, *, writes_anyway: bool) -> list[Any]:
        is_under_way = self._stage.job and self._stage.ended == "unfinished"  # another rank's log has no start
        fields = self._progress.take(writes_anyway=writes_anyway, used=used) if is_under_way else None
        if fields is None:
            return []
        series = self._stage.series
        series.phase = fields["phase"]
        series.validations = fields["validations"][-1:] or series.validations
        series.resting = fields.get("resting", series.resting)
        return [record_event(self._stage.last_step, "progress", fields, records.SERIES_TAG)]

    def _write(self, events: Iterable[Any]) -> None:
        if self._file is not None and self._file.is_full:
            self._file = None
            events = chain([record_event(self._stage.last_step, "continued", {"job": self._stage.job})], events)
        if self._file is None:  # opening touches the disk, so it too is left to this thread
            self._file = EventFile(self._folder, is_beside_logger=self._is_beside_logger)
        self._file.write(events)
        if self._file.is_remote:
            self._points_wait_until = time.monotonic() + UPLOAD_SECONDS

    def _keep_layout(self) -> None:
        if self._prefix:
            return  # the fit has written it
        is_first = not self._has_layout
        self._has_layout = True
        with self._lock:
            self._add_to_the_summary()
        layout = layout_to_write(self._folder, self._stage.series.curves, is_first=is_first)
        if layout:
            self._write([string_event(LAYOUT_TAG, "custom_scalars", 0, layout)])

    def _finish(self) -> None:
        if self._has_layout:
            self._keep_layout()  # a device's curves may have begun since
