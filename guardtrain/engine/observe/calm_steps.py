"""The cheap path, which nearly every step of a healthy run takes."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from time import time

from guardtrain.common.faults import Feature
from guardtrain.compiling.fallback import Fallback
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.log.write.point_buffer import Point
from guardtrain.policy import thresholds
from guardtrain.policy.checkpoint.limits import CalmBand
from guardtrain.policy.settings import HOST
from guardtrain.sensing import pace, process
from guardtrain.sensing.readers import ResourceReader

MOST_UNREAD_STEPS = 128  # between two full readings, once nothing has reached a new height for that long
MOST_CALM_SECONDS = 2.0  # between two readings of workers and limits, since other jobs take memory by the clock

_NO_BAND = CalmBand(math.inf, -math.inf)
_DISCARD: Callable[[Point], None] = deque[Point](maxlen=0).append


class CalmSteps:
    """Between two full readings, a batch reads only this process's own memory and the device's.

    Such a stretch of steps is the longer, the longer no resource has reached a new height. It ends early at any sign
    of a change, and that batch gets a full reading. A step leaves the processor's caches cold, so that each call and
    each object that this path touches costs a microsecond or two.
    """

    def __init__(self, observer: Observer, fallback: Fallback, events: EventLog) -> None:
        self._observer, self._fallback, self._events = observer, fallback, events
        self._host = observer.readers[HOST]
        self._host_band = self._device_band = _NO_BAND
        self._heights: dict[str, float] = {}
        self._risen_at = 0
        self._last_full = (0, pace.now())
        self._add_point = _DISCARD
        self._usage, self._ladder = process.own_usage, fallback.ladder
        self._faults = -1  # the count of page faults at the last reading, if that reading may stand for the next
        self._logged = math.nan  # the last step's `used`, if another step with the same needs no more than its point

    def allow(self, bands: Mapping[str, CalmBand], most_steps: float) -> None:
        """Begin a stretch, after a step that had a full reading and left nothing to follow."""
        observer, events, readers = self._observer, self._events, self._observer.readers.values()
        steps, now = observer.steps_run, pace.now()
        seconds_a_step = (now - self._last_full[1]) / max(1, steps - self._last_full[0])
        self._last_full = (steps, now)
        for reader in readers:
            if reader.level > self._heights.get(reader.name, -math.inf) + reader.spec.rules.unit:
                self._heights[reader.name], self._risen_at = reader.level, steps
        if steps < thresholds.FIRST_STEPS or not observer.can_read_less:
            return
        is_settled = steps - self._risen_at >= MOST_UNREAD_STEPS
        routine = MOST_UNREAD_STEPS if is_settled else thresholds.MOST_CALM_STEPS
        most_steps = min(
            most_steps,
            steps - self._risen_at,
            routine - 1 - steps % routine,
            MOST_CALM_SECONDS / seconds_a_step if seconds_a_step else math.inf,
            *map(_steps_of_room, readers),
        )
        self._host_band = self._band(self._host, bands, is_settled)
        if observer.device_memory is not None:
            self._device_band = self._band(observer.device_memory, bands, is_settled)
        self._add_point = (
            events.log.add_calm_point if events.log and not events.faults.is_off(Feature.LOG) else _DISCARD
        )
        self._faults, self._logged = -1, math.nan
        observer.calm_steps_left = max(0, int(most_steps))

    def end_step(self, step: int) -> bool:
        """Counts and logs the step, if it was calm. Returns whether it was."""
        observer = self._observer
        if not observer.calm_steps_left:
            return False
        usage, used = self._usage(), self._logged
        if usage.ru_minflt != self._faults:
            try:
                used = self._host.sensor.read_own(usage)
            except Exception:
                return False  # the full reading meets the fault too, and tells of it
            if not self._ladder.is_unchanged:
                return False
        if used == self._logged:
            observer.steps_run += 1
        elif self._take_in(used):
            self._count_step()
        else:
            return False
        # With no page fault the process cannot have grown, so the next step need not read. A sandbox may count none.
        self._faults = usage.ru_minflt if used == self._logged and usage.ru_minflt else -1
        observer.calm_steps_left -= 1
        self._events.step = step
        self._add_point((time(), step, observer.dense))
        return True

    def end_batch(self) -> bool:
        """For one that ends no step. Returns whether it was calm."""
        self._faults, self._logged = -1, math.nan
        try:
            return self._observer.calm_steps_left > 0 and self._take_in(self._host.sensor.read_own(self._usage()))
        except Exception:
            return False

    def _take_in(self, used: float) -> bool:
        observer, host, device = self._observer, self._host, self._observer.device_memory
        if used > self._host_band.level or not (device is None or self._is_calm(device)):
            return False
        host.level = host.swing.level = used
        observer.most_used = max(observer.most_used, int(used))
        return True

    def _count_step(self) -> None:
        observer, times = self._observer, self._fallback.times
        may_repeat = observer.device is None and observer.most_used == self._host.level
        self._logged = self._host.level if may_repeat and not self._ladder.is_in_use else math.nan
        observer.count_step()
        if times is not None:
            times.end_step(is_slowed=False)

    def _is_calm(self, device: ResourceReader) -> bool:
        peak = (sensor := device.sensor).peak
        try:
            sensor.read()
        except Exception:
            return False
        level, limit = device.read(sensor)
        if level > self._device_band.level or limit < self._device_band.limit or sensor.peak != peak:
            return False
        device.level = device.swing.level = level
        self._observer.most_allocated = max(self._observer.most_allocated, sensor.allocated)
        return True

    def _band(self, reader: ResourceReader, bands: Mapping[str, CalmBand], is_settled: bool) -> CalmBand:
        level, limit = bands.get(reader.name, _NO_BAND)
        may_gain = reader.spec.rules.unit if is_settled else reader.spec.rules.least_growth
        return CalmBand(min(level, self._heights[reader.name] + may_gain), limit)


def _steps_of_room(reader: ResourceReader) -> float:
    """How long it may go unread, if it began to leak fast right now."""
    rules = reader.spec.rules
    return (reader.limit - reader.level) / (thresholds.GAPS_OF_ROOM * (rules.sudden_gain or rules.least_growth))
