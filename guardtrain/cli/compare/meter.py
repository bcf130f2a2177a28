"""Timing a workload's steps, and telling whether its memory grows once it is warm."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from dataclasses import dataclass

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import GIB, KIB, MIB
from guardtrain.sensing.device import open_device
from guardtrain.sensing.host import HostSensor

WINDOWS = 5  # the measured pass has this many windows, with a reading of memory before and after each

_FEWEST_STEPS = 20  # a warm-up needs this many steps that compile nothing
_FEWEST_SECONDS = 2.0  # a warm-up of fast steps needs this long
_MOST_STEPS = 200  # a warm-up ends here even if it still compiles
_SETTLING_STEPS = 3  # backward compiles on its first call, and CUDA graphs are recorded on a later one
_LEAST_RATE = KIB  # a slower growth takes a million steps to reach a GiB
_LEAST_GROWTH = 64 * KIB  # a smaller change between readings is noise
_LEAST_LUMP = MIB  # two rises of this size are no noise, even with flat windows between them


@dataclass(frozen=True)
class Measurement:
    """The speed and the memory of a workload on one rung."""

    compile_seconds: float
    step_seconds: float
    peak_bytes: int
    growth_bytes_per_step: float
    leaks: bool


def judge_growth(readings: list[int], steps_between: int) -> tuple[float, bool]:
    """Return the growth a step, and whether it is a leak. The median ignores a one-off jump.

    Six readings are too few for the guard's detector. It needs nine to see past a dip or a jump, and with four it
    misses about half of the leaks whose windows are uneven.
    """
    rises = [after - before for before, after in itertools.pairwise(readings)]
    lumps = [rise for rise in rises if rise >= _LEAST_LUMP]
    never_falls = min(rises) > -_LEAST_GROWTH
    if never_falls and 2 <= len(lumps) <= len(rises) - 2:
        return statistics.mean(rises) / steps_between, True  # the median window of such a leak may be flat
    rate = statistics.median(rises) / steps_between
    is_steady = len([rise for rise in rises if rise <= 0]) <= 1
    is_large = rate >= _LEAST_RATE and readings[-1] - readings[0] >= _LEAST_GROWTH
    return rate, is_steady and is_large


class Meter:
    """A meter of a warm-up pass and then a measured one. Put each step between `begin` and `end`, until `is_done`.

    A meter resets the process's peak counters and freezes its garbage collector, so it needs a process of its own.

    Args:
        cycle: The number of batches that take turns. Memory is compared at the same one.
    """

    def __init__(self, device: torch.device, cycle: int = 1) -> None:
        self.is_done = False
        self._device = device
        self._cycle = cycle
        self._host = HostSensor()
        self._device_sensor = None if device.type == "cpu" else open_device(device)
        # Each step's seconds go into one of these three.
        self._compiling: list[float] = []
        self._warming: list[float] = []
        self._measured: list[float] = []
        self._readings: list[tuple[int, int]] = []  # the bytes allocated on the host and on the device
        self._graphs = internals.graphs_compiled()
        self._settling_left = _SETTLING_STEPS
        self._window = 0  # the steps between two readings, or 0 during the warm-up
        self._began = 0.0
        self._ceiling = math.inf  # the host memory at which the warm-up is cut short

    @property
    def readings_taken(self) -> int:
        return len(self._readings)

    def begin(self) -> None:
        self._synchronize()
        self._began = time.perf_counter()

    def end(self) -> None:
        self._synchronize()
        seconds = time.perf_counter() - self._began
        if self.is_done:
            return
        if self._window:
            self._measure(seconds)
        else:
            self._warm_up(seconds)

    def result(self) -> Measurement:
        """Return the figures of the measured pass, once the meter `is_done`."""
        step = statistics.median(self._measured)
        growths = [judge_growth(list(series), self._window) for series in zip(*self._readings, strict=True)]
        return Measurement(
            compile_seconds=max(0.0, sum(self._compiling) - step * len(self._compiling)),
            step_seconds=step,
            peak_bytes=self._peak(),
            growth_bytes_per_step=sum(rate for rate, _ in growths),
            leaks=any(leaks for _, leaks in growths),
        )

    def _warm_up(self, seconds: float) -> None:
        graphs = internals.graphs_compiled()
        if graphs != self._graphs:
            self._graphs = graphs
            self._settling_left = _SETTLING_STEPS
        if self._settling_left:
            self._settling_left -= 1
            self._compiling.append(seconds)
        else:
            self._warming.append(seconds)
        self._host.read()
        if self._warming and self._ceiling == math.inf:
            room = self._host.limit - self._host.used
            self._ceiling = self._host.used + min(GIB, room / 8)
        if self._is_warm_up_over():
            self._begin_measuring()

    def _is_warm_up_over(self) -> bool:
        is_warm = len(self._warming) >= _FEWEST_STEPS and sum(self._warming) >= _FEWEST_SECONDS
        is_too_long = len(self._warming) + len(self._compiling) >= _MOST_STEPS
        # A large leak shortens both passes, so that measuring it does not exhaust the machine.
        is_too_large = self._host.used > self._ceiling
        return is_warm or is_too_long or is_too_large

    def _begin_measuring(self) -> None:
        """Start a measured pass of about as many steps as the warm-up had."""
        cycles_a_window = math.ceil(max(1, len(self._warming)) / WINDOWS / self._cycle)
        self._window = self._cycle * cycles_a_window
        self._reset_peak()
        gc.collect()
        gc.freeze()  # so that the collection before each reading is quick
        self._read()

    def _measure(self, seconds: float) -> None:
        self._measured.append(seconds)
        if len(self._measured) % self._window == 0:
            self._read()
            self.is_done = len(self._readings) > WINDOWS

    def _read(self) -> None:
        gc.collect()
        self._host.read(exact=True)
        on_device = 0
        if self._device_sensor is not None:
            self._device_sensor.read()
            on_device = self._device_sensor.allocated
        self._readings.append((self._host.allocated(), on_device))

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()

    def _reset_peak(self) -> None:
        if self._device.type in ("cuda", "xpu"):
            backend = getattr(torch, self._device.type)
            backend.empty_cache()
            backend.reset_peak_memory_stats(self._device)
        # Where this is not allowed, the host's peak includes the warm-up's.
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")

    def _peak(self) -> int:
        if self._device.type in ("cuda", "xpu"):
            # The reserved memory counts, since a CUDA graph replays in a pool of its own without allocating.
            return int(getattr(torch, self._device.type).max_memory_reserved(self._device))
        if self._device_sensor is not None:
            return self._device_sensor.reserved
        return max(self._host.peak_rss, self._host.rss)
