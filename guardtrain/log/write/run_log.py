"""Writing a run's curves, events and records to a TensorBoard event file."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from guardtrain.log.format import records
from guardtrain.log.format.curves import VALIDATION
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.write.background_writer import ROUND_SECONDS, BackgroundWriter
from guardtrain.log.write.growing_file import UPLOAD_SECONDS
from guardtrain.log.write.layout import LAYOUT_TAG, layout_to_write
from guardtrain.log.write.point_buffer import DENSE_STEPS, WINDOW, Point, PointBuffer
from guardtrain.log.write.progress import Progress, next_leap
from guardtrain.log.write.threadless import InlineWriter
from guardtrain.log.write.writers import EventFile, image_event, record_event, scalars_event, string_event
from guardtrain.sensing.limits import is_address_space_limited

TEXT_TAG = "guard/events/text_summary"
SUMMARY_TAG = "guard/at_a_glance"  # the Text tab is in the order of the tags
CHART_TAG = "guard/chart"
_SPARSE_STEPS = 10
_REFRESH_STEPS = 1000
_POINTS_KEPT = 1024  # of each curve, for the summary
_QUIET_SECONDS = 0.5  # after so long with no point, the thread reads the memory itself


class RunLog:
    """Buffers points, which a thread writes once a second, or twice a minute to a URL. Records are written at once.

    Args:
        folder: The folder or URL in which it makes an event file of its own.
        prefix: Put before each tag that TensorBoard shows.
        is_beside_logger: Whether the folder is the run of a TensorBoardLogger.

    Attributes:
        read_used: Gives the host's memory in MiB, or None. The thread calls it when no step comes.
        add_calm_point: Logs a step for which nothing but its `dense` point has to be looked at.
    """

    def __init__(self, folder: str, prefix: str = "", *, is_beside_logger: bool = False) -> None:
        self._is_beside_logger = is_beside_logger
        self._folder = folder if "://" in folder else os.path.abspath(folder)  # the job may change its directory
        self._prefix = prefix
        self._lock = threading.RLock()  # of the buffers, and of the progress
        self._points, self._period = PointBuffer(), -1
        self.add_calm_point = self._points.add_step
        self._messages: list[Any] = []
        self._for_the_summary: list[Point] = []
        self._written: dict[str, tuple[float, int]] = {}
        self._leaps_at: dict[str, float] = {}
        self._part, self._progress = StageLog(), Progress()
        self.read_used: Callable[[], float | None] = lambda: None
        self._text_step = -1
        self._due_at = self._points_wait_until = 0.0
        self._is_asked_for = False
        self._has_layout = False
        self._file: EventFile | None = None
        self._background = (InlineWriter if is_address_space_limited() else BackgroundWriter)(
            self._deliver, self._finish
        )

    @property
    def pulses(self) -> bool:
        """Whether it writes however long a step takes."""
        return isinstance(self._background, BackgroundWriter)

    def add_step(self, step: int, dense: Mapping[str, float], sparse: Callable[[], Mapping[str, float]]) -> None:
        """Log one step: `dense` each time, or as window maxima in a long run, and `sparse` when it has changed."""
        now, is_leap = time.time(), False
        with self._lock:
            self._points.add_step((now, step, dense))
            self._points.sort_in()
        period = step // (_SPARSE_STEPS if step < DENSE_STEPS else WINDOW)
        looks_at_sparse, self._period = period != self._period, period
        for tag, value in dense.items():
            if value > self._leaps_at.get(tag, 0.0):
                self._leaps_at[tag], is_leap = next_leap(value), True
        if not self._due_at - ROUND_SECONDS <= now < self._due_at:  # the clock may be set back
            self._due_at, looks_at_sparse = now + ROUND_SECONDS, True
            self._background.check()
        if looks_at_sparse or is_leap:
            self.add_changed(step, sparse())
        if is_leap:
            self._background.wake()

    def enter(self, phase: str, *, validates_after: int | None = None) -> None:
        with self._lock:
            self._points.close_window()  # or a window would span two phases
            is_prompt = self._progress.enter(phase, validates_after=validates_after)
        self._due_at = 0.0  # the next step has a look at what else has changed
        if is_prompt:
            self._background.wake()

    def add_validation_batch(self, levels: Mapping[str, float]) -> None:
        """Its x-axis is the count of such batches, since they all lie between the same two steps."""
        self.add_step(self._progress.validation_batches, {VALIDATION + tag: each for tag, each in levels.items()}, dict)
        self._progress.validation_batches += 1

    def end_epoch(self, step: int) -> None:
        with self._lock:
            self._progress.end_epoch(step)

    def add_to_series(self, step: int, kind: str, **fields: Any) -> None:
        """A record that can wait for the next points."""
        self._queue(record_event(step, kind, fields, records.SERIES_TAG))

    def add_changed(self, step: int, scalars: Mapping[str, float], *, always: bool = False) -> None:
        changed = {}
        for tag, value in scalars.items():
            last, last_step = self._written.get(tag, (math.nan, -_REFRESH_STEPS))
            is_stale = step - last_step >= (1 if always else _REFRESH_STEPS)
            if is_stale or abs(value - last) > 0.005 * abs(last):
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
        return self._part.world_size

    @contextlib.contextmanager
    def stage_so_far(self) -> Iterator[StageLog]:
        """Give what has been logged of this stage, which stands still within the context."""
        with self._lock:
            self._add_to_the_summary()
            yield self._part

    def add_record(self, step: int, kind: str, **fields: Any) -> None:
        """Write data for `guardtrain report` and the Memory tab, at once."""
        self._queue(record_event(step, kind, fields))
        self.flush()
        records.apply(self._part, {"record": kind, **fields}, step, time.time())

    def flush(self) -> None:
        self._is_asked_for = True
        self._background.send()

    def close(self) -> None:
        self._is_asked_for = True
        self._background.close()

    def _queue(self, message: Any) -> None:
        with self._lock:
            self._messages.append(message)

    def _add_to_the_summary(self) -> None:
        points, self._for_the_summary = self._for_the_summary, []
        by_tag: dict[str, list[tuple[int, float]]] = {}
        for _, step, scalars in points:
            for tag, value in scalars.items():
                by_tag.setdefault(tag, []).append((step, value))
        for tag, added in by_tag.items():
            self._part.series.add_points(tag, [each[0] for each in added], [each[1] for each in added], _POINTS_KEPT)

    # On the background writer's thread

    def _deliver(self) -> None:
        if not self._is_asked_for and time.monotonic() < self._points_wait_until:
            return
        self._is_asked_for = False
        with self._lock:
            self._points.sort_in()
        used = self.read_used() if time.time() - self._points.last_time > _QUIET_SECONDS else None
        with self._lock:
            points, messages, self._messages = self._points.take(), self._messages, []
            self._for_the_summary += points
            if len(self._for_the_summary) > _POINTS_KEPT:
                self._add_to_the_summary()
            messages[:0] = self._take_progress(used, writes_anyway=bool(points or messages))
        if not points and not messages:
            return
        self._write([*(scalars_event(*point, self._prefix) for point in points), *messages])
        has_steps = any(not tag.startswith(VALIDATION) for _, _, scalars in points for tag in scalars)
        if has_steps and not self._has_layout:
            self._keep_layout()

    def _take_progress(self, used: float | None, *, writes_anyway: bool) -> list[Any]:
        is_under_way = self._part.job and self._part.ended == "unfinished"  # another rank's log has no start
        if not is_under_way or (fields := self._progress.take(writes_anyway=writes_anyway, used=used)) is None:
            return []
        series = self._part.series
        series.phase, series.validations = fields["phase"], fields["validations"][-1:] or series.validations
        return [record_event(self._part.last_step, "progress", fields, records.SERIES_TAG)]

    def _write(self, events: list[Any]) -> None:
        if self._file is not None and self._file.is_full:
            self._file = None
            events = [record_event(self._part.last_step, "continued", {"job": self._part.job}), *events]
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
        if layout := layout_to_write(self._folder, self._part.series.curves, is_first=is_first):
            self._write([string_event(LAYOUT_TAG, "custom_scalars", 0, layout)])

    def _finish(self) -> None:
        if self._has_layout:
            self._keep_layout()  # a device's curves may have begun since
