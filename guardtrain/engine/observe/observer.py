"""Sensors in, an `Observation` out."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from guardtrain.checkpoint.cost import SaveCost
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.sizes import MIB
from guardtrain.compiling.parts import uses_flex_attention
from guardtrain.engine.options import Options
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.curves import main_tag
from guardtrain.policy import thresholds
from guardtrain.policy.checkpoint.limits import CalmBand
from guardtrain.policy.observations import (
    AllocatorReading,
    Diagnosed,
    LadderReading,
    Moment,
    Observation,
    Reading,
    Saving,
    ValidationProgress,
)
from guardtrain.policy.settings import HOST
from guardtrain.sensing.device import DeviceSensor, open_device
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.node import Peer
from guardtrain.sensing.readers import ResourceReader
from guardtrain.sensing.resources import RESOURCES
from guardtrain.sensing.samples import Samples

VALIDATION_ROOM_SHARE = 1 / 16  # of the room may be lost in a validation run before the next look
MOST_STILL_STEPS = 256  # while no level moves, a rise would take thousands of steps to matter
PACE_FIRST_STEP = 3  # the steps before it compile and warm up, so they say little of the pace

_USED = main_tag("host")


class Observer:
    """Reads the sensors after every batch, and keeps a sample of each resource for every step.

    Attributes:
        dense: The curves that have a point for every step.
        highest_mib: The highest of those since `forget_highest`, on the host and the device. Not on rank 0.
        device_memory: The reader of the device's own memory, if there is a device.
        most_used: Over the batches of this step, as is `most_allocated`.
        calm_steps_left: For `CalmSteps`. A full reading ends them.
    """

    def __init__(self, loop: TrainingLoop, options: Options, faults: Faults) -> None:
        self._loop, self._options, self._faults = loop, options, faults
        self.host = faults.isolate(Feature.HOST, HostSensor, loop.local_ranks, faults) if options.tracks else None
        self.device: DeviceSensor | None = None
        always = (each for each in RESOURCES if not each.on_device and each.applies is None)
        self._on_host = on_host = [ResourceReader(each, self.host) for each in always]
        self._occasional = [each for each in RESOURCES if each.applies is not None]
        self._working: list[tuple[Feature, Any, list[ResourceReader]]] = (
            [(Feature.HOST, self.host, on_host)] if self.host else []
        )
        self.readers = {each.name: each for each in on_host}
        self.device_memory: ResourceReader | None = None
        self._judged = on_host[:] if options.intervenes else []
        self._judged_each_step = [each for each in self._judged if each.spec.is_memory]
        self._allocated_tag = ""
        self.calm_steps_left = 0
        self.dense: dict[str, float] = {}
        self.highest_mib: tuple[int, ...] = (0, 0)
        self._children = Samples()
        self.most_used = self.most_allocated = 0
        self.steps_run = self._retries_before = 0
        self._pace_began: float | None = None
        self._save_cost: SaveCost | None = None
        if loop.checkpoints.writer and options.intervenes:
            self._save_cost = SaveCost(
                loop.checkpoints.folder,
                loop.checkpoints.writer,
                loop.program.training_state,
                rank=loop.rank,
                world_size=loop.world_size,
            )
        self._has_searched_model = self._has_flex_attention = False

    def start(self) -> None:
        self._find_device()
        self.read()
        self._prepare_look()
        self.most_used = self.most_allocated = 0
        self._retries_before = self.device.retries if self.device else 0
        for reader in self.readers.values():
            reader.resting = reader.last_seen = reader.level

    def close(self) -> None:
        for sensor in (self.host, self.device):
            if sensor is not None:
                sensor.close()

    def read(self, validating: bool = False) -> None:
        self.calm_steps_left = 0
        for feature, sensor, readers in self._working:
            try:
                sensor.read()
                for reader in readers:
                    reader.level, reader.detected = reader.read(sensor)
                    if reader.peak is not None:
                        peak, above_now = reader.peak(sensor)
                        gain = reader.level - reader.resting if validating else None
                        reader.swing.observe(reader.level, peak, above_now, gain)
                        reader.has_validated |= validating
            except Exception as error:
                self._working = [each for each in self._working if each[0] is not feature]
                self._faults.fail(feature, error)
        if (host := self.host) is not None and host.used > self.most_used:
            self.most_used = host.used
        if (device := self.device) is not None and device.allocated > self.most_allocated:
            self.most_allocated = device.allocated

    def read_again(self, resource: str) -> Reading:
        self.read()
        return self.readers[resource].reading()

    def read_new_workers(self) -> Reading:
        if self.host is not None:
            self._faults.isolate(Feature.HOST, self.host.read, exact=True)
        return self.read_again(HOST)

    def read_pools(self) -> tuple[float, float]:
        """What is free in the device's private pools, and the room beside them."""
        if self.device is None or self.device_memory is None:
            return 0.0, math.inf
        self._faults.isolate(Feature.DEVICE, self.device.read, exact=True)
        return self.device.pooled, self.read_again(self.device_memory.name).room

    def end_step(self, calm_bands: Mapping[str, CalmBand]) -> bool:
        """Take the step's last reading. Returns whether it is calm: too like the steps before to need a closer look."""
        self.read()
        self.count_step()
        steps = self.steps_run
        for reader in self._judged:
            reader.add_sample(steps)
        if self._judged and self.host is not None:
            self._children.add(steps, self.host.workers)
        is_calm = steps > thresholds.FIRST_STEPS and (steps % thresholds.MOST_CALM_STEPS > 0 or self._stands_still())
        for reader in self._judged:
            if (band := calm_bands.get(reader.name)) and not reader.end_step(band):
                is_calm = False
        if not is_calm:
            self._prepare_look()
        return is_calm

    def count_step(self) -> None:
        """Sample what is read after every step. The rest is taken to stand still until its next reading."""
        self.steps_run += 1
        self.dense = {_USED: self.most_used / MIB} if self.most_used else {}
        if self.device is not None:
            self.dense[self._allocated_tag] = self.most_allocated / MIB
        if self._loop.rank:
            self.highest_mib = tuple(map(max, self.highest_mib, (self.most_used >> 20, self.most_allocated >> 20)))
        self.most_used = self.most_allocated = 0
        for reader in self._judged_each_step:
            reader.add_sample(self.steps_run)

    @property
    def can_read_less(self) -> bool:
        """Whether the next steps may do with `CalmSteps`. What is read only where it applies moves with each step."""
        has_sensors = self.host is not None and len(self._working) == 1 + (self.device is not None)
        is_usual = not any(each.name in self.readers for each in self._occasional)
        return has_sensors and is_usual and self.host is not None and self.host.children.is_calm

    def end_validation_batch(self) -> bool:
        """Returns whether it is calm: whether little of any room was lost since the last look."""
        self.read(validating=True)
        is_calm = True
        for reader in self._judged:
            if math.isnan(reader.after_first_batch):
                reader.after_first_batch = reader.level
            gain, reader.gathered = reader.level - reader.last_seen, reader.level - reader.after_first_batch
            if gain > reader.spec.rules.unit and gain > VALIDATION_ROOM_SHARE * (reader.limit - reader.level):
                is_calm = False
        return is_calm

    @contextlib.contextmanager
    def saving(self) -> Iterator[Callable[[], None]]:
        """Measures a save, whose peak is none of the job's. It gives a function to call if that has worked."""
        cost, host, outcomes = self._save_cost, self.host, []
        assert cost is not None
        self._read_peak()
        before = (host.peak_rss, host.anonymous) if host else (0, 0)
        with cost.timed():
            yield lambda: outcomes.append(True)
        self.readers[HOST].swing.pass_over()
        self._read_peak()
        if outcomes:
            cost.saved_at = self.steps_run
        if outcomes and host is not None:
            cost.note_memory(host, *before)

    def has_room_to_save(self) -> bool:
        """Another rank may have asked for it, or a validation run may have come between."""
        self.read()
        host, cost, saving = self.readers[HOST], self._save_cost, self._saving()
        if cost is None or saving is None:
            return False
        return not (cost.writers_among(host.sharers) or saving.needs) or saving.fits(host.reading().enforced)

    def end_cycle(self, *, after_validation: bool) -> None:
        self.read(validating=after_validation)
        for reader in self.readers.values() if after_validation else ():
            reader.swing.end_validation(kept=reader.level - reader.resting)
            reader.gathered, reader.after_first_batch = 0.0, math.nan

    def observe(
        self,
        moment: Moment,
        step: int,
        ladder: LadderReading,
        diagnosed: Diagnosed | None = None,
        exhausted: str | None = None,
        validation: ValidationProgress | None = None,
    ) -> Observation:
        faults, host, cost = self._faults, self.readers[HOST], self._save_cost
        children = self._children.take(self.steps_run) if self._judged else ()
        if cost is not None:
            faults.isolate(Feature.CHECKPOINT_SIZE, cost.estimate, self.steps_run, host.limit - host.level)
        return Observation(
            moment,
            step,
            readings={each.name: each.observe(moment) for each in self._judged},
            samples={each.name: each.samples.take(self.steps_run) for each in self._judged},
            schedule=self._loop.schedule(),
            ladder=ladder,
            children=children if any(children) else (),
            allocator=self._allocator(ladder),
            checkpoint_bytes=cost.checkpoint_bytes if cost else 0.0,
            saving=self._saving(),
            validation=validation,
            diagnosed=diagnosed,
            exhausted=exhausted,
            can_follow=not faults.is_off(Feature.GROWTH),
            can_diagnose=not faults.is_off(Feature.DIAGNOSIS),
            can_release=not faults.is_off(Feature.RELEASE),
            can_recycle=any(children) and bool(faults.isolate(Feature.RECYCLING, self._loop.can_recycle)),
            seconds_a_step=self._seconds_a_step(),
        )

    def levels_mib(self) -> tuple[int, int]:
        """Return what the host and the device use now."""
        used = self.host.used if self.host else 0
        allocated = self.device.allocated if self.device else 0
        return math.ceil(used / MIB), math.ceil(allocated / MIB)

    def as_peer(self) -> Peer:
        return self.host.as_peer(self._loop.rank) if self.host else Peer(self._loop.rank)

    def share_node_with(self, peers: list[Peer]) -> None:
        if self.host is not None:
            self.host.share_node_with(peers)

    def forget_highest(self) -> None:
        self.highest_mib = (0, 0)

    def host_free_space(self, *, may_be_old: bool) -> int:
        """Slow with a fragmented heap."""
        host = None if self._faults.is_off(Feature.HOST) else self.host
        return host.resident_free_space(may_be_old=may_be_old) if host else 0

    def stop_sampling(self) -> None:
        self._judged, self._judged_each_step = [], []

    def _saving(self) -> Saving | None:
        cost, host = self._save_cost, self.readers[HOST]
        return cost.reading(self.steps_run, host.sharers, counts_files=host.detected < host.explicit) if cost else None

    def _read_peak(self) -> None:
        if self.host is not None:
            self._faults.isolate(Feature.HOST_DETAIL, self.host.read_peak)
        self.read()

    def _stands_still(self) -> bool:
        """Whether a routine look can wait, since no level has moved by more than its noise since the last."""
        self._find_device()
        if self.steps_run % MOST_STILL_STEPS == 0:
            return False
        return all(each.stands_still for each in self._judged)

    def _prepare_look(self) -> None:
        if self.steps_run == PACE_FIRST_STEP:
            self._pace_began = time.monotonic()
        self._find_device()  # a plain loop may start to use one at any time
        self._find_occasional()
        for reader in self.readers.values():
            if reader.spec.option is not None:
                reader.set_limits(getattr(self._options, reader.spec.option), self._options.max_growth)
        if self.host is not None:
            self.host.children.unseen.room = self.readers[HOST].limit - self.host.used

    def _find_occasional(self) -> None:
        for spec in self._occasional if self._judged and self.host else ():
            if spec.name not in self.readers and spec.applies and spec.applies(self.host):
                self.readers[spec.name] = reader = ResourceReader(spec, self.host)
                self._on_host.append(reader)
                self._judged.append(reader)
                self.read()
                reader.resting = reader.last_seen = reader.level

    def _find_device(self) -> None:
        if self.device is not None or not self._options.tracks:
            return
        self.device = sensor = self._faults.isolate(Feature.DEVICE, open_device, self._loop.device)
        if sensor is None:
            return
        on_device = [ResourceReader(each, sensor, str(sensor.device)) for each in RESOURCES if each.on_device]
        self._working.append((Feature.DEVICE, sensor, on_device))
        self.device_memory = next(each for each in on_device if each.spec.is_memory)
        self._allocated_tag = main_tag(sensor.device.type)
        self.readers |= {each.name: each for each in on_device}
        if self._judged:
            self._judged = [self.readers[each.name] for each in RESOURCES if each.name in self.readers]
            self._judged_each_step.append(self.device_memory)

    def _allocator(self, ladder: LadderReading) -> AllocatorReading | None:
        if (device := self.device) is None or self.device_memory is None or not self._judged:
            return None
        if ladder.is_compiled and not self._has_searched_model:
            self._has_searched_model, self._has_flex_attention = True, uses_flex_attention(self._loop.program.model)
        sizes = (device.allocated, device.reserved, device.peak, device.other, device.stranded)
        retries = device.retries - self._retries_before
        return AllocatorReading(self.device_memory.name, *sizes, retries, self._has_flex_attention, device.pooled)

    def _seconds_a_step(self) -> float | None:
        steps = self.steps_run - PACE_FIRST_STEP
        return (time.monotonic() - self._pace_began) / steps if self._pace_began and steps > 0 else None
