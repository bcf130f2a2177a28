"""Reading the sensors into the gauges."""

import math
import time
from collections.abc import Callable

from guardtrain.diagnosis.inquiry import Level
from guardtrain.options import Options
from guardtrain.sensors import heap
from guardtrain.sensors.device import DeviceSensor, open_device
from guardtrain.sensors.host import HostSensor
from guardtrain.sizes import MIB
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.journal import Journal
from guardtrain.watching.run import Run

_MOST_CALM_STEPS = 32


class Gauges:
    """Reads the sensors after every batch, and gives each gauge's detector one sample a step."""

    def __init__(self, run: Run, options: Options, journal: Journal) -> None:
        self._run, self._options, self._journal = run, options, journal
        self.host = Gauge("host", "host memory")
        self.shm = Gauge("shm", "/dev/shm")
        self.descriptors = Gauge("descriptors", "the number of open files")
        self.shm.limit_name, self.descriptors.limit_name = "/dev/shm", "open-file (ulimit -n)"
        self.workers = Gauge("host", "the workers' share")
        self.device: Gauge | None = None
        self.all = [self.host, self.descriptors, self.shm]
        self._judged = self.all if options.intervenes else []
        self.dense: dict[str, float] = {}  # the curves that have a point for every step
        self.device_sensor: DeviceSensor | None = None
        self._host_sensor: HostSensor | None = None
        if options.tracks:
            self._host_sensor = journal.attempt("reading host memory", HostSensor, run.local_ranks, journal.attempt)
        self._highs = [0.0, 0.0]  # of used and allocated, over the batches of this step
        self._first_step: tuple[int, float] | None = None
        self._steps = 0
        self.find_device()
        self.read()
        self.host.set_limits(options.host_limit, options.max_growth)
        self.host.resting = self.host.level
        self._highs = [0.0, 0.0]

    def find_device(self) -> None:
        if self.device is not None or not self._options.tracks:
            return
        self.device_sensor = sensor = self._journal.attempt("reading the device", open_device, self._run.device)
        if sensor is not None:
            self.device = Gauge("device", f"{sensor.device} memory", str(sensor.device))
            self.device.limit_name = "device"
            self.all.insert(1, self.device)

    def read(self, *, validating: bool = False) -> None:
        if self._host_sensor is not None:
            self._journal.attempt("reading host memory", self._read_host, self._host_sensor, validating)
        if self.device_sensor is not None:
            self._journal.attempt("reading the device", self._read_device, self.device_sensor, validating)

    def end_step(self) -> bool:
        """Take the step's last reading. Returns whether it is calm: too like the steps before to need a closer look."""
        self.read()
        self._steps = steps = self._steps + 1
        (used, allocated), self._highs = self._highs, [0.0, 0.0]
        self.dense = {"memory/host/used_mib": used / MIB} if used else {}
        if self.device_sensor is not None:
            self.dense[f"memory/{self.device_sensor.device.type}/allocated_mib"] = allocated / MIB
        is_calm = steps > 8 and steps % _MOST_CALM_STEPS > 0
        for gauge in self._judged:
            gauge.resting = level = gauge.level
            gauge.samples.append(level)
            if level > gauge.calm_level or gauge.limit < gauge.calm_limit:
                is_calm = False
        if self._judged and (sensor := self._host_sensor) is not None and (sensor.workers or self.workers.level):
            self.workers.level = sensor.workers
            self.workers.samples.append(sensor.workers)
        if not is_calm:
            self._catch_up()
        return is_calm

    def _catch_up(self) -> None:
        if self._steps == 3:  # the first steps compile and warm up, so they say little of the pace
            self._first_step = (self._steps, time.monotonic())
        self.find_device()
        for gauge in (*self._judged, self.workers):
            gauge.catch_up()

    def end_cycle(self, *, after_validation: bool) -> None:
        self.read(validating=after_validation)
        for gauge in self.all:
            if after_validation:
                gauge.swing.end_validation(kept=gauge.level - gauge.resting)
            gauge.rise = gauge.detector.end_cycle(gauge.threshold) or gauge.rise

    def slow_curves(self) -> dict[str, float]:
        sizes: dict[str, float] = {}
        if host := self._host_sensor:
            sizes |= {"host/rss": host.rss, "host/workers": host.workers, "host/limit": self.host.limit}
        if (sensor := self.device_sensor) and self.device:
            device = {
                "reserved": sensor.reserved,
                "peak": sensor.peak,
                "other": sensor.other,
                "limit": self.device.limit,
            }
            sizes |= {f"{sensor.device.type}/{name}": size for name, size in device.items()}
        return {f"memory/{name}_mib": size / MIB for name, size in sizes.items() if math.isfinite(size)}

    @property
    def seconds_a_step(self) -> float | None:
        if self._first_step is None or self._steps <= self._first_step[0]:
            return None
        return (time.monotonic() - self._first_step[1]) / (self._steps - self._first_step[0])

    def exact_level(self, gauge: Gauge) -> Level:
        """A reading with nothing left to a time budget. Slow."""
        if gauge.resource == "device" and (device := self.device_sensor):
            device.read(exact=True)
            return Level(device.allocated + device.other, device.allocated)
        host = self._host_sensor
        if host is None:
            return Level(0, 0)
        host.read(exact=True)
        if gauge.resource == "host":
            workers = (host.workers, host.children.resident)
            return Level(host.used, host.allocated(), *workers, host.address_space(), heap.is_visible())
        level = host.shm_used if gauge.resource == "shm" else host.descriptors
        return Level(level, level)

    def allocated(self, gauge: Gauge) -> Callable[[], float]:
        if gauge.resource == "host" and self._host_sensor is not None:
            return self._host_sensor.allocated
        return lambda: self.exact_level(gauge).allocated

    def close(self) -> None:
        for sensor in (self._host_sensor, self.device_sensor):
            if sensor is not None:
                sensor.close()

    def _read_host(self, sensor: HostSensor, validating: bool) -> None:
        sensor.read()
        host, shm, descriptors = self.host, self.shm, self.descriptors
        host.level = used = sensor.used
        host.detected, host.capacity, host.limit_name = sensor.limit, sensor.scope.capacity, sensor.scope.name
        host.limit = min(host.explicit, sensor.limit)
        host.sharers = 1 if host.explicit <= sensor.limit else self._run.local_ranks
        if host.swing.observe(
            sensor.peak_rss, sensor.peak_rss - sensor.rss, used - host.resting if validating else None
        ):
            host.calm_level = 0.0
        shm.level, descriptors.level = sensor.shm_used, sensor.descriptors
        shm.limit = shm.capacity = sensor.shm_limit
        descriptors.limit = descriptors.capacity = sensor.descriptor_limit
        if used > self._highs[0]:
            self._highs[0] = used

    def _read_device(self, sensor: DeviceSensor, validating: bool) -> None:
        sensor.read()
        gauge = self.device
        assert gauge is not None
        gauge.level = sensor.allocated + sensor.other
        is_first_limit = math.isinf(gauge.detected)
        gauge.detected = gauge.capacity = sensor.limit
        if is_first_limit:
            gauge.set_limits(self._options.device_limit, self._options.max_growth)
        gauge.limit = min(gauge.explicit, sensor.limit)
        if gauge.swing.observe(
            sensor.peak, sensor.peak - sensor.allocated, gauge.level - gauge.resting if validating else None
        ):
            gauge.calm_level = 0.0
        self._highs[1] = max(self._highs[1], sensor.allocated)
