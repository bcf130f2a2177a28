"""Reading the sensors after every batch, and turning the readings into an `Observation` for the controller.

A step ends in one of two ways. Nearly every healthy step is *calm*, and ends in `Observer.end_calm_step`, which reads
little and only adds a sample and a point of the log. Any other step gets a full reading in `Observer.end_step`, which
tells whether the controller needs a *look* at it. `guardtrain/sensing/pacing.py` says what is read when.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from time import monotonic, time
from typing import Any, NamedTuple, Protocol

from guardtrain import torch_internals as internals
from guardtrain.checkpoint.cost import SaveCost
from guardtrain.common.faults import Feature
from guardtrain.common.sizes import MIB
from guardtrain.compiling.ladder import Ladder
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.allocator_watch import AllocatorWatch
from guardtrain.engine.observe.calm_steps import NO_BAND, CalmSteps
from guardtrain.engine.options import Options
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.curves import main_tag
from guardtrain.log.write.point_buffer import Point
from guardtrain.policy import thresholds
from guardtrain.policy.checkpoint.limits import CalmBand
from guardtrain.policy.checkpoint.safety import has_room_for
from guardtrain.policy.observations import (
    AllocatorReading,
    Diagnosed,
    FailedAllocation,
    LadderReading,
    Moment,
    Observation,
    Reading,
    Saving,
    ValidationProgress,
)
from guardtrain.policy.settings import HOST
from guardtrain.sensing import pacing, process
from guardtrain.sensing.device import DeviceSensor, open_device
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.node import Peer
from guardtrain.sensing.readers import ResourceReader, Samples
from guardtrain.sensing.resources import RESOURCES

VALIDATION_ROOM_SHARE = 1 / 16  # a validation run gets a look once it has lost this share of the room
_FIRST_TIMED_STEP = 3  # the steps before it compile and warm up, so they say little of how long a step takes

_USED = main_tag("host")
_DISCARD: Callable[[Point], None] = deque[Point](maxlen=0).append


class StepTimer(Protocol):
    """What times the steps of compiled code."""

    def end_step(self, is_slowed: bool) -> None:
        """Note that a step has ended, and whether a diagnosis has slowed it."""


class _Source(NamedTuple):
    """A sensor that works, with the feature that its failure switches off and the readers that draw on it."""

    feature: Feature
    sensor: Any
    readers: list[ResourceReader]


class Observer:
    """Reads the sensors after every batch, and keeps a sample of each resource for every step.

    Attributes:
        readers: The reader of each resource, by its name.
        device_memory: The reader of the device's own memory, if there is a device.
        allocator: What follows that device's allocator.
        dense: The last step's point of the curves that have one for every step.
    """

    _ladder: Ladder  # it is set before the first calm step

    def __init__(self, loop: TrainingLoop, options: Options, events: EventLog) -> None:
        self._loop = loop
        self._options = options
        self._events = events
        self._faults = events.faults

        self.host: HostSensor | None = None
        if options.tracks:
            self.host = self._faults.isolate(Feature.HOST, HostSensor, loop.local_ranks, self._faults)
        always_read = [spec for spec in RESOURCES if not spec.on_device and spec.applies is None]
        self._on_host = [ResourceReader(spec, self.host) for spec in always_read]
        self._occasional = [spec for spec in RESOURCES if spec.applies is not None]
        self._has_occasional = False
        self._sources = [_Source(Feature.HOST, self.host, self._on_host)] if self.host else []
        self.readers = {reader.name: reader for reader in self._on_host}
        self._host_memory = self.readers[HOST]
        self._judged = list(self._on_host) if options.intervenes else []  # those that the controller is shown
        self._judged_each_step = [reader for reader in self._judged if reader.spec.is_memory]
        self._children = Samples()

        self.device: DeviceSensor | None = None
        self.device_memory: ResourceReader | None = None
        self._allocated_tag = ""
        self.allocator: AllocatorWatch | None = None

        self.steps_run = 0
        self.dense: dict[str, float] = {}
        self._most_used = 0  # over the batches of this step
        self._most_allocated = 0  # on the device, over the batches of this step
        self._timed_since: float | None = None

        self._calm_steps = CalmSteps()
        self._calm_steps_left = 0
        self._host_band = NO_BAND
        self._device_band = NO_BAND
        self._timer: StepTimer | None = None
        self._add_point = _DISCARD
        self._own_usage = process.own_usage
        self._most_page_faults = -1  # the last reading stands until there have been more than these
        self._peak_kib = 0  # the highest RSS at that reading
        self._used = 0.0  # that reading
        self._may_repeat = False  # whether the host's memory is all that a calm step has to note
        self._logged = math.nan  # the last step's `used`, if another step with the same needs no more than its point

        self._save_cost = _save_cost_of(loop) if options.intervenes else None

    def start(self) -> None:
        """Take the reading before the first step."""
        self._find_device()
        self.read()
        self._prepare_look()
        self._most_used = 0
        self._most_allocated = 0
        if self.allocator is not None:
            self.allocator.start()
        for reader in self.readers.values():
            reader.begin()

    def close(self) -> None:
        """Close the sensors."""
        for sensor in (self.host, self.device):
            if sensor is not None:
                sensor.close()

    # Calm steps. A step leaves the processor's caches cold, so each call and each object here costs a microsecond.

    def allow_calm_steps(
        self, bands: Mapping[str, CalmBand], most_steps: float, ladder: Ladder, timer: StepTimer | None
    ) -> None:
        """Begin a stretch of calm steps, after a step that had a full reading and left nothing to follow."""
        if self.steps_run < thresholds.FIRST_STEPS or not self._can_read_less():
            most_steps = 0
        self._calm_steps.allow(self.readers.values(), self.steps_run, most_steps)
        self._calm_steps_left = self._calm_steps.length
        if not self._calm_steps_left:
            return
        self._host_band = self._calm_steps.band(self._host_memory, bands)
        if self.device_memory is not None:
            self._device_band = self._calm_steps.band(self.device_memory, bands)
        series = None if self._faults.is_off(Feature.LOG) else self._events.series
        self._add_point = series.add_calm_point if series else _DISCARD
        self._ladder = ladder
        self._timer = timer
        self._may_repeat = self.device is None and not ladder.is_in_use
        self._most_page_faults = -1
        self._logged = math.nan

    def end_calm_step(self, step: int) -> bool:
        """Count and log the step if it was calm, and return whether it was."""
        if not self._calm_steps_left:
            return False
        usage = self._own_usage()
        # A process grows by page faults, or by what a device's driver maps, which shows in the peak.
        may_have_grown = usage.ru_minflt > self._most_page_faults or usage.ru_maxrss != self._peak_kib
        if may_have_grown:
            try:
                self._used = self._host_memory.sensor.read_own(usage)
            except Exception:
                return False  # the full reading meets the fault too, and tells of it
            counts_faults = usage.ru_minflt > 0  # a sandbox may count none
            self._most_page_faults = usage.ru_minflt + pacing.MOST_UNREAD_FAULTS if counts_faults else -1
            self._peak_kib = usage.ru_maxrss
        used = self._used
        is_repeat = used == self._logged
        if (may_have_grown or not is_repeat) and not self._ladder.is_unchanged:
            return False
        if is_repeat:
            self.steps_run += 1
        elif self._take_in_if_calm(used):
            self._logged = used if self._may_repeat and self._most_used == used else math.nan
            self._count_step()
            if self._timer is not None:
                self._timer.end_step(is_slowed=False)
        else:
            return False
        self._calm_steps_left -= 1
        self._events.step = step
        self._add_point((time(), step, self.dense))
        return True

    def end_batch(self) -> None:
        """Read after a training batch that ends no step."""
        self._most_page_faults = -1
        self._logged = math.nan
        try:
            if self._calm_steps_left and self._take_in_if_calm(self._host_memory.sensor.read_own(self._own_usage())):
                return
        except Exception:
            pass  # the full reading meets the fault too, and tells of it
        self.read()

    def _can_read_less(self) -> bool:
        """Tell whether calm steps would miss nothing. What a ulimit bounds, or what is spilled, moves unseen."""
        sensors = 1 if self.device is None else 2
        if self.host is None or len(self._sources) < sensors:
            return False
        if self.allocator is not None and self.allocator.is_recording:
            return False
        return self.host.children.is_calm and not self._has_occasional and not self.host.relief

    def _take_in_if_calm(self, used: float) -> bool:
        if used > self._host_band.level:
            return False
        if self.device_memory is not None and not self._read_device_if_calm(self.device_memory):
            return False
        self._host_memory.level = used
        self._host_memory.swing.level = used
        self._most_used = max(self._most_used, int(used))
        return True

    def _read_device_if_calm(self, reader: ResourceReader) -> bool:
        sensor = reader.sensor
        peak = sensor.peak
        try:
            sensor.read()
        except Exception:
            return False
        level, limit = reader.spec.read(sensor)
        if level > self._device_band.level or limit < self._device_band.limit or sensor.peak != peak:
            return False
        reader.level = level
        reader.swing.level = level
        self._most_allocated = max(self._most_allocated, sensor.allocated)
        return True

    def _count_step(self) -> None:
        """Sample what is read after every step. The rest is taken to stand still until its next reading."""
        self.steps_run += 1
        self.dense = {_USED: self._most_used / MIB} if self._most_used else {}
        if self.device is not None:
            self.dense[self._allocated_tag] = self._most_allocated / MIB
        self._most_used = 0
        self._most_allocated = 0
        for reader in self._judged_each_step:
            reader.add_sample(self.steps_run)

    # Full readings

    def read(self, *, validating: bool = False) -> None:
        """Take a full reading, which ends any stretch of calm steps."""
        self._calm_steps_left = 0
        if self.host is not None and self.host.spilled and self.host.spilled_and_freed():
            # Their pages were part of RSS from when they were read, so a new peak need not be one of memory in use.
            self._faults.isolate(Feature.HOST_DETAIL, self.host.read_peak)
            self._host_memory.swing.pass_over()
        for feature, sensor, readers in self._sources:
            try:
                sensor.read()
                for reader in readers:
                    reader.level, reader.detected = reader.spec.read(sensor)
                    if reader.spec.peak is not None:
                        peak, above_now = reader.spec.peak(sensor)
                        gain = reader.level - reader.resting if validating else None
                        reader.swing.observe(reader.level, peak, above_now, gain)
                        reader.has_validated |= validating
            except Exception as error:
                self._sources = [source for source in self._sources if source.feature is not feature]
                self._faults.fail(feature, error)
        if self.host is not None:
            self._host_memory.spilled = self.host.relief
            self._most_used = max(self._most_used, self.host.used)
        if self.device is not None and self.device.allocated > self._most_allocated:
            self._most_allocated = self.device.allocated

    def end_step(self, calm_bands: Mapping[str, CalmBand]) -> bool:
        """Take a full reading after a step, and return whether the step needs a look."""
        self.read()
        self._count_step()
        steps = self.steps_run
        has_new_forecast = self._look_ahead_on_device()
        for reader in self._judged:
            reader.add_sample(steps)
        if self._judged and self.host is not None:
            self._children.add(steps, max(0, self.host.workers - self.host.children.left_by_spills))
        is_routine = steps % thresholds.MOST_CALM_STEPS == 0
        needs_look = has_new_forecast or steps <= thresholds.FIRST_STEPS or (is_routine and not self._can_look_wait())
        for reader in self._judged:
            band = calm_bands.get(reader.name)
            if band and not reader.end_step(band):
                needs_look = True
        if needs_look:
            self._prepare_look()
        return needs_look

    def _look_ahead_on_device(self) -> bool:
        """Have the device count the steps that still fit in its allocator, and return whether it has looked."""
        if self.allocator is None or not self._judged:
            return False
        has_looked = self.allocator.is_recording
        self.allocator.end_step(self.steps_run, host_room=self._host_memory.room)
        return has_looked

    def end_validation_batch(self) -> bool:
        """Take a full reading after a validation batch, and return whether much of any room has gone since a look."""
        self.read(validating=True)
        if self.allocator is not None:
            self.allocator.end_validation_batch()
        needs_look = False
        for reader in self._judged:
            gain = reader.end_validation_batch()
            if gain > reader.spec.rules.unit and gain > VALIDATION_ROOM_SHARE * reader.room:
                needs_look = True
        return needs_look

    def end_cycle(self, *, after_validation: bool) -> None:
        """Take a full reading at the end of an epoch or of a validation run."""
        self.read(validating=after_validation)
        if not after_validation:
            return
        for reader in self.readers.values():
            reader.end_validation()
        if self.allocator is not None:
            self.allocator.end_validation()

    def read_again(self, resource: str) -> Reading:
        """Take a full reading, and return that of one resource."""
        self.read()
        return self.readers[resource].reading()

    def read_new_workers(self) -> Reading:
        """Return an exact reading of the host, after the workers have been replaced."""
        if self.host is not None:
            self._faults.isolate(Feature.HOST, self.host.read, exact=True)
        return self.read_again(HOST)

    @contextlib.contextmanager
    def spilling(self, *, is_validating: bool) -> Iterator[None]:
        """Measure the spill within the context, so that the host's level is afterwards what it was before."""
        assert self.host is not None
        on_disk = self.host.spilled
        with self.host.spilling():
            yield
        self._host_memory.has_spilled_in_validation |= is_validating and self.host.spilled > on_disk
        self._host_memory.swing.pass_over()  # the spill's peak is none of the job's

    def read_pools(self) -> tuple[float, float]:
        """Return what is free in the device's private pools, and the room beside them."""
        if self.device is None or self.device_memory is None:
            return 0.0, math.inf
        self._faults.isolate(Feature.DEVICE, self.device.read, exact=True)
        return self.device.pooled, self.read_again(self.device_memory.name).room

    # Looks

    def observe(
        self,
        moment: Moment,
        step: int,
        ladder: LadderReading,
        diagnosed: Diagnosed | None = None,
        exhausted: str | None = None,
        validation: ValidationProgress | None = None,
        failure: FailedAllocation | None = None,
    ) -> Observation:
        """Build the controller's view of the latest readings, and hand over the samples since the last look."""
        faults = self._faults
        cost = self._save_cost
        children = self._children.take(self.steps_run) if self._judged else ()
        has_children = any(children)
        if cost is not None:
            faults.isolate(Feature.CHECKPOINT_SIZE, cost.estimate, self.steps_run, self._host_memory.room)
        return Observation(
            moment,
            step,
            readings={reader.name: reader.observe(moment) for reader in self._judged},
            samples={reader.name: reader.samples.take(self.steps_run) for reader in self._judged},
            schedule=self._loop.schedule(),
            ladder=ladder,
            children=children if has_children else (),
            allocator=self._allocator_reading(ladder),
            checkpoint_bytes=cost.checkpoint_bytes if cost else 0.0,
            saving=self._next_save(),
            validation=validation,
            diagnosed=diagnosed,
            exhausted=exhausted,
            failure=failure,
            can_follow=not faults.is_off(Feature.GROWTH),
            can_diagnose=not faults.is_off(Feature.DIAGNOSIS),
            can_release=not faults.is_off(Feature.RELEASE),
            can_recycle=has_children and bool(faults.isolate(Feature.RECYCLING, self._loop.can_recycle)),
            can_spill=self._can_spill(),
            seconds_a_step=self.seconds_a_step(),
        )

    def stop_sampling(self) -> None:
        """Keep no more samples, since nothing will look at them."""
        self._judged = []
        self._judged_each_step = []

    def _can_spill(self) -> bool:
        if not self._options.spill or not process.USE_PROC or self._faults.is_off(Feature.SPILLING):
            return False
        # An optimizer may step within backward, while autograd works on the tensors that its graph has saved.
        return not (self._loop.is_only_watched and internals.in_backward())

    def _can_look_wait(self) -> bool:
        """Tell whether a routine look can wait, since no level has moved by more than its noise since the last."""
        self._find_device()
        if self.steps_run % pacing.MOST_STEPS_BETWEEN_LOOKS == 0:
            return False
        return all(reader.stands_still for reader in self._judged)

    def _prepare_look(self) -> None:
        if self.steps_run == _FIRST_TIMED_STEP:
            self._timed_since = monotonic()
        self._find_device()  # a plain loop may start to use one at any time
        self._find_occasional()
        for reader in self.readers.values():
            if reader.spec.option is not None:
                reader.set_limits(getattr(self._options, reader.spec.option), self._options.max_growth)
        if self.host is not None:
            self.host.children.note_room(self._host_memory.limit - self.host.used)

    def _find_occasional(self) -> None:
        """Begin to read each resource that has come to apply, such as the address space under a new ulimit."""
        if not self._judged or self.host is None:
            return
        for spec in self._occasional:
            if spec.name not in self.readers and spec.applies and spec.applies(self.host):
                reader = ResourceReader(spec, self.host)
                self.readers[spec.name] = reader
                self._on_host.append(reader)
                self._judged.append(reader)
                self._has_occasional = True
                self.read()
                reader.begin()

    def _find_device(self) -> None:
        if self.device is not None or not self._options.tracks:
            return
        sensor = self._faults.isolate(Feature.DEVICE, open_device, self._loop.device)
        if sensor is None:
            return
        readers = [ResourceReader(spec, sensor, str(sensor.device)) for spec in RESOURCES if spec.on_device]
        self.device = sensor
        self.device_memory = next(reader for reader in readers if reader.spec.is_memory)
        self.allocator = AllocatorWatch(sensor, self.device_memory, self._faults)
        self._sources.append(_Source(Feature.DEVICE, sensor, readers))
        self._allocated_tag = main_tag(sensor.device.type)
        self.readers |= {reader.name: reader for reader in readers}
        if self._judged:
            self._judged = [self.readers[spec.name] for spec in RESOURCES if spec.name in self.readers]
            self._judged_each_step.append(self.device_memory)

    def _allocator_reading(self, ladder: LadderReading) -> AllocatorReading | None:
        if self.allocator is None or not self._judged:
            return None
        return self.allocator.reading(self._loop.program.model, is_compiled=ladder.is_compiled)

    # Saves

    @contextlib.contextmanager
    def saving(self) -> Iterator[Callable[[], None]]:
        """Measure the save within the context, which gives a function to call if the save has worked."""
        cost = self._save_cost
        assert cost is not None
        has_worked = False

        def note_success() -> None:
            nonlocal has_worked
            has_worked = True

        self._read_peak()
        peak_before = self.host.peak_rss if self.host else 0
        anonymous_before = self.host.anonymous if self.host else 0
        with cost.timed():
            yield note_success
        self._host_memory.swing.pass_over()  # the save's peak is none of the job's
        self._read_peak()
        if has_worked:
            cost.note_saved(self.steps_run)
            if self.host is not None:
                cost.note_memory(self.host, peak_before=peak_before, anonymous_before=anonymous_before)

    def has_room_to_save(self) -> bool:
        """Tell whether a save fits just now. Another rank may have asked for it, or a validation run come between."""
        self.read()
        saving = self._next_save()
        if self._save_cost is None or saving is None:
            return False
        is_free = not self._save_cost.writers_among(self._host_memory.sharers) and not saving.needs
        return is_free or has_room_for(saving, self._host_memory.reading().enforced)

    def _next_save(self) -> Saving | None:
        if self._save_cost is None:
            return None
        host = self._host_memory
        return self._save_cost.reading(self.steps_run, host.sharers, counts_files=host.detected < host.explicit)

    def _read_peak(self) -> None:
        if self.host is not None:
            self._faults.isolate(Feature.HOST_DETAIL, self.host.read_peak)
        self.read()

    # For the log and the other ranks

    def levels_mib(self) -> tuple[int, int]:
        """Return what the host and the device use now."""
        used = self.host.used if self.host else 0
        allocated = self.device.allocated if self.device else 0
        return math.ceil(used / MIB), math.ceil(allocated / MIB)

    def seconds_a_step(self) -> float | None:
        """Return the mean time of the steps since the warm-up, once there have been any."""
        steps = self.steps_run - _FIRST_TIMED_STEP
        if self._timed_since is None or steps <= 0:
            return None
        return (monotonic() - self._timed_since) / steps

    def host_free_space(self, *, may_be_old: bool) -> int:
        """Return the part of `used` that malloc keeps and nothing uses. This is slow on a fragmented heap."""
        if self.host is None or self._faults.is_off(Feature.HOST):
            return 0
        return self.host.resident_free_space(may_be_old=may_be_old)

    def as_peer(self) -> Peer:
        """Describe this rank to the others on its node."""
        return self.host.as_peer(self._loop.rank) if self.host else Peer(self._loop.rank)

    def share_node_with(self, peers: list[Peer]) -> None:
        """Note the other ranks on this node."""
        if self.host is not None:
            self.host.share_node_with(peers)


def _save_cost_of(loop: TrainingLoop) -> SaveCost | None:
    backend = loop.checkpoints
    if backend.writer is None:
        return None
    weigh = loop.program.training_state
    return SaveCost(backend.folder, backend.writer, weigh, rank=loop.rank, world_size=loop.world_size)
