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

FEWEST_STEPS, MOST_STEPS, PASS_SECONDS = 20, 200, 2.0
WINDOWS = 5
_SETTLING_STEPS = 3  # backward compiles on its first call, and CUDA graphs are recorded on a later one
_LEAST_RATE, _LEAST_GROWTH = KIB, 64 * KIB


@dataclass(frozen=True)
class Measurement:
    compile_seconds: float
    step_seconds: float
    peak_bytes: int
    growth_bytes_per_step: float
    leaks: bool


def judge_growth(readings: list[int], steps_between: int) -> tuple[float, bool]:
    """The growth a step, and whether it is a leak. The median ignores a one-off jump."""
    rises = [after - before for before, after in itertools.pairwise(readings)]
    rate = statistics.median(rises) / steps_between
    if min(rises) > -_LEAST_GROWTH and 2 <= sum(rise >= MIB for rise in rises) <= len(rises) - 2:
        return statistics.mean(rises) / steps_between, True  # it leaks in lumps
    is_steady = sum(rise > 0 for rise in rises) >= len(rises) - 1
    return rate, is_steady and rate >= _LEAST_RATE and readings[-1] - readings[0] >= _LEAST_GROWTH


class Meter:
    """Follows a warm-up pass and then a measured one. Put each step between `begin` and `end`, until `is_done`.

    It resets the process's peak counters and freezes its garbage collector, so it needs a process of its own.

    Args:
        cycle: The number of batches that take turns. Memory is compared at the same one.
    """

    def __init__(self, device: torch.device, cycle: int = 1) -> None:
        self.is_done = False
        self._device, self._cycle = device, cycle
        self._host, self._card = HostSensor(), None if device.type == "cpu" else open_device(device)
        self._compiling: list[float] = []
        self._warming: list[float] = []
        self._measured: list[float] = []
        self._readings: list[tuple[int, int]] = []
        self._graphs = internals.graphs_compiled()
        self._settling = _SETTLING_STEPS
        self._window = 0
        self._began = 0.0
        self._ceiling = math.inf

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
        step = statistics.median(self._measured)
        verdicts = [judge_growth(list(series), self._window) for series in zip(*self._readings, strict=True)]
        return Measurement(
            compile_seconds=max(0.0, sum(self._compiling) - step * len(self._compiling)),
            step_seconds=step,
            peak_bytes=self._peak(),
            growth_bytes_per_step=sum(rate for rate, _ in verdicts),
            leaks=any(leaks for _, leaks in verdicts),
        )

    def _warm_up(self, seconds: float) -> None:
        if (graphs := internals.graphs_compiled()) != self._graphs:
            self._graphs, self._settling = graphs, _SETTLING_STEPS
        (self._compiling if self._settling else self._warming).append(seconds)
        self._settling = max(0, self._settling - 1)
        count = len(self._warming)
        self._host.read()
        if count == 1 and self._ceiling == math.inf:
            self._ceiling = self._host.used + min(GIB, (self._host.limit - self._host.used) / 8)
        # A large leak shortens the passes, so that measuring it does not exhaust the machine.
        is_long_enough = count >= FEWEST_STEPS and sum(self._warming) >= PASS_SECONDS
        if is_long_enough or count + len(self._compiling) >= MOST_STEPS or self._host.used > self._ceiling:
            self._window = self._cycle * math.ceil(max(1, count) / WINDOWS / self._cycle)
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
        if self._card is not None:
            self._card.read()
        self._readings.append((self._host.allocated(), self._card.allocated if self._card else 0))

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
            # Reserved, since a CUDA graph replays in a pool of its own without allocating.
            return int(getattr(torch, self._device.type).max_memory_reserved(self._device))
        return self._card.reserved if self._card else max(self._host.peak_rss, self._host.rss)
