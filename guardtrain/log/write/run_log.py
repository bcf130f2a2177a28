"""Writing a run's curves, events and records to a TensorBoard event file.

A *dense* curve has a point for every step, and a *sparse* one only where it has changed. The training thread puts
points and records into buffers, and the writer's thread takes them from there. A record, a new phase and a leap to a
new height are written at once, so that a kill costs none of them.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from guardtrain.log.format import records
from guardtrain.log.format.curves import SPILLED, VALIDATION
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.write.background_writer import ROUND_SECONDS, BackgroundWriter, InlineWriter
from guardtrain.log.write.growing_file import UPLOAD_SECONDS
from guardtrain.log.write.layout import LAYOUT_TAG, layout_to_write
from guardtrain.log.write.point_buffer import DENSE_STEPS, WINDOW, Point, PointBuffer
from guardtrain.log.write.progress import ProgressRecords, next_leap
from guardtrain.log.write.writers import EventFile, image_event, record_event, scalars_event, string_event
from guardtrain.sensing.limits import is_address_space_limited

TEXT_TAG = "guard/events/text_summary"
SUMMARY_TAG = "guard/at_a_glance"  # the Text tab is in the order of the tags
CHART_TAG = "guard/chart"
_SPARSE_STEPS = 10  # between two looks at the sparse curves, until the dense ones are thinned out too
_SPARSE_CHANGE_SHARE = 0.005  # a smaller change of a sparse curve would not show on a chart
_SPARSE_REPEAT_STEPS = 1000  # an unchanged sparse curve gets a point this often, so that its line goes on
_POINTS_KEPT = 1024  # the summary keeps this many points of each curve
_QUIET_SECONDS = 0.5  # after so long with no point, the thread reads the memory itself


class RunLog:
    """Buffers points, which a thread writes once a second, or twice a minute to a URL. Records are written at once.

    Args:
        folder: The folder or URL in which it makes an event file of its own.
        prefix: Put before each tag that TensorBoard shows.
        is_beside_logger: Whether the folder is the run of a TensorBoardLogger.

    Attributes:
        read_used: Returns the host's memory in MiB, or None. The thread calls it when no step comes.
        add_calm_point: Logs the dense point of a step, and does nothing else.
    """

    def __init__(self, folder: str, prefix: str = "", *, is_beside_logger: bool = False) -> None:
        self._is_beside_logger = is_beside_logger
        self._folder = folder if "://" in folder else os.path.abspath(folder)  # the job may change its directory
        self._prefix = prefix
        self.read_used: Callable[[], float | None] = lambda: None

        # Both threads use these, under the lock.
        self._lock = threading.RLock()
        self._points = PointBuffer()
        self._queued: list[Any] = []  # TensorBoard's events, other than points
        self._for_the_summary: list[Point] = []
        self._stage = StageLog()
        self._progress = ProgressRecords()

        # These are the training thread's.
        self.add_calm_point = self._points.add_step
        self._written: dict[str, tuple[float, int]] = {}  # the last value and step of each sparse curve
        self._leaps_at: dict[str, float] = {}
        self._sparse_period = -1
        self._check_due_at = 0.0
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

    def add_step(self, step: int, dense: Mapping[str, float], sparse: Callable[[], Mapping[str, float]]) -> None:
        """Log one step: `dense` each time, or as window maxima in a long run, and `sparse` when it has changed."""
        now = time.time()
        with self._lock:
            self._points.add_step((now, step, dense))
            self._points.sort_in()
        is_leap = False
        for tag, value in dense.items():
            if value > self._leaps_at.get(tag, 0.0):
                self._leaps_at[tag] = next_leap(value)
                is_leap = True
        period = step // (_SPARSE_STEPS if step < DENSE_STEPS else WINDOW)
        is_new_period = period != self._sparse_period
        self._sparse_period = period
        is_check_due = not self._check_due_at - ROUND_SECONDS <= now < self._check_due_at  # the clock may be set back
        if is_check_due:
            self._check_due_at = now + ROUND_SECONDS
            self._writer.check()
        if is_new_period or is_check_due or is_leap:
            self.add_changed(step, sparse())
        if is_leap:
            self._writer.wake()

    def enter(self, phase: str, *, validates_after: int | None = None) -> None:
        """Log a new phase. A validation run has the step that it comes after."""
        with self._lock:
            self._points.close_window()  # or a window would span two phases
            is_prompt = self._progress.enter(phase, validates_after=validates_after)
        self._check_due_at = 0.0  # the next step has a look at what else has changed
        if is_prompt:
            self._writer.wake()

    def add_validation_batch(self, levels: Mapping[str, float]) -> None:
        """Log a validation batch. Its x-axis is the count of such batches, since they lie between two steps."""
        dense = {VALIDATION + tag: level for tag, level in levels.items()}
        self.add_step(self._progress.validation_batches, dense, sparse=dict)
        self._progress.validation_batches += 1

    def end_epoch(self, step: int) -> None:
        """Log the last step of an epoch."""
        with self._lock:
            self._progress.end_epoch(step)

    def add_to_series(self, step: int, kind: str, **fields: Any) -> None:
        """Log a record that can wait for the next points."""
        self._queue(record_event(step, kind, fields, records.SERIES_TAG))

    def add_changed(self, step: int, scalars: Mapping[str, float], *, always: bool = False) -> None:
        """Log those points of sparse curves that have changed, or with `always` all that this step has not had yet."""
        repeat_steps = 1 if always else _SPARSE_REPEAT_STEPS
        changed = {}
        for tag, value in scalars.items():
            last, last_step = self._written.get(tag, (math.nan, -_SPARSE_REPEAT_STEPS))
            # One spill may be a small share of all, yet readers add it to `used`, where it is a large one.
            least_change = 0.0 if tag == SPILLED else _SPARSE_CHANGE_SHARE * abs(last)
            if step - last_step >= repeat_steps or abs(value - last) > least_change:
                changed[tag] = value
                self._written[tag] = (value, step)
        if changed:
            with self._lock:
                self._points.add_sparse((time.time(), step, changed))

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
        events = [scalars_event(*point, self._prefix) for point in points] + progress + queued
        if not events:
            return
        self._write(events)
        has_steps = any(not tag.startswith(VALIDATION) for _, _, scalars in points for tag in scalars)
        if has_steps and not self._has_layout:
            self._keep_layout()

    def _take_progress(self, used: float | None, *, writes_anyway: bool) -> list[Any]:
        is_under_way = self._stage.job and self._stage.ended == "unfinished"  # another rank's log has no start
        fields = self._progress.take(writes_anyway=writes_anyway, used=used) if is_under_way else None
        if fields is None:
            return []
        self._stage.series.phase = fields["phase"]
        if fields["validations"]:
            self._stage.series.validations = fields["validations"][-1:]
        return [record_event(self._stage.last_step, "progress", fields, records.SERIES_TAG)]

    def _write(self, events: list[Any]) -> None:
        if self._file is not None and self._file.is_full:
            self._file = None
            events = [record_event(self._stage.last_step, "continued", {"job": self._stage.job}), *events]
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
