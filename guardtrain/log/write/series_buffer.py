"""Gathering a rank's curves and phases, until they are written or sent to rank 0.

A *dense* curve has a point for every step, and a *sparse* one only where it has changed.
"""

import abc
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from guardtrain.log.format.curves import SPILLED, UNSEEN_SHARE, VALIDATION, main_tag
from guardtrain.log.write.background_writer import ROUND_SECONDS
from guardtrain.log.write.point_buffer import DENSE_STEPS, WINDOW, PointBuffer
from guardtrain.log.write.progress import ProgressRecords, next_leap

_SPARSE_STEPS = 10  # between two looks at the sparse curves, until the dense ones are thinned out too
_SPARSE_REPEAT_STEPS = 1000  # an unchanged sparse curve gets a point this often, so that its line goes on


class SeriesBuffer(abc.ABC):
    """Takes the part of a log that grows with the length of a run. A subclass passes it on.

    Attributes:
        add_calm_point: Logs the dense point of a step, and does nothing else.
        validation_batch: The place of the latest batch on the validation's x-axis, while a validation run is under way.
    """

    def __init__(self) -> None:
        # Another thread may use these, under the lock.
        self._lock = threading.RLock()
        self._points = PointBuffer()
        self._progress = ProgressRecords()

        self.add_calm_point = self._points.add_step
        self.validation_batch: int | None = None
        self._written: dict[str, tuple[float, int]] = {}  # the last value and step of each sparse curve
        self._leaps_at: dict[str, float] = {}
        self._sparse_period = -1
        self._check_due_at = 0.0

    @property
    def validation_batches(self) -> int:
        """The number of validation batches that have been logged."""
        return self._progress.validation_batches

    def add_step(self, step: int, dense: Mapping[str, float], sparse: Callable[[], Mapping[str, float]]) -> None:
        """Log one step: `dense` each time, and `sparse` when it has changed."""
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
            self._check()
        if is_new_period or is_check_due or is_leap:
            self.add_changed(step, sparse())
        if is_leap:
            self._hurry()

    def add_changed(self, step: int, scalars: Mapping[str, float], *, always: bool = False) -> None:
        """Log those points of sparse curves that have changed, or with `always` all that this step has not had yet."""
        repeat_steps = 1 if always else _SPARSE_REPEAT_STEPS
        changed = {}
        for tag, value in scalars.items():
            last, last_step = self._written.get(tag, (math.nan, -_SPARSE_REPEAT_STEPS))
            # One spill may be a small share of all, yet readers add it to `used`, where it is a large one.
            least_change = 0.0 if tag == SPILLED else UNSEEN_SHARE * abs(last)
            if step - last_step >= repeat_steps or abs(value - last) > least_change:
                changed[tag] = value
                self._written[tag] = (value, step)
        if changed:
            with self._lock:
                self._points.add_sparse((time.time(), step, changed))

    def enter(self, phase: str, *, validates_after: int | None = None) -> None:
        """Log a new phase. A validation run has the step that it comes after."""
        with self._lock:
            self._points.close_window()  # or a window would span two phases
            is_prompt = self._progress.enter(phase, validates_after=validates_after)
        self.validation_batch = None
        self._check_due_at = 0.0  # the next step has a look at what else has changed
        if is_prompt:
            self._hurry()

    def add_validation_batch(self, levels: Mapping[str, float]) -> None:
        """Log a validation batch. Its x-axis is the count of such batches, since they lie between two steps."""
        dense = {VALIDATION + tag: level for tag, level in levels.items()}
        self.validation_batch = self._progress.validation_batches
        self.add_step(self.validation_batch, dense, sparse=dict)
        self._progress.validation_batches += 1

    def end_epoch(self, step: int) -> None:
        """Log the last step of an epoch."""
        with self._lock:
            self._progress.end_epoch(step)

    def add_resting(self, step: int, levels: Mapping[str, float]) -> None:
        """Log the memory that is left after an epoch's end or a validation run, by kind of device."""
        with self._lock:
            self._progress.note_resting(step, {main_tag(device): round(mib, 2) for device, mib in levels.items()})

    @abc.abstractmethod
    def add_to_series(self, step: int, kind: str, **fields: Any) -> None:
        """Log a record that can wait for the next points."""

    @abc.abstractmethod
    def _hurry(self) -> None:
        """Pass on what waits as soon as possible, since a kill may follow."""

    @abc.abstractmethod
    def _check(self) -> None:
        """Raise what has gone wrong in passing things on. It is called about once a second."""
