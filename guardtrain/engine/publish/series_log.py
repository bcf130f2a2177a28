"""What the log gets for the Memory tab: the memory's curves, phases, rungs, weighings, and what the forecast is of."""

import math
from functools import partial
from operator import attrgetter

from guardtrain.common.faults import Feature
from guardtrain.common.sizes import MIB
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.words import describe_rungs
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.publish.contents import ContentsMeter
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.curves import SPILLED, main_tag, size_tag
from guardtrain.log.format.stage_log import EPOCH_END, SANITY_CHECK, TRAINING, VALIDATING
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.arrangement import TOP, named_rungs
from guardtrain.policy.controller import Controller
from guardtrain.policy.leaks.states import State
from guardtrain.policy.reports import Account
from guardtrain.policy.settings import HOST
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.resources import BY_NAME


class SeriesLog:
    """Writes the series of the Memory tab. It writes nothing on a rank that has no log."""

    def __init__(self, loop: TrainingLoop, observer: Observer, controller: Controller, events: EventLog) -> None:
        self._observer = observer
        self._controller = controller
        self._events = events
        self._faults = events.faults
        self._has_phases = loop.stage == "fit" and loop.program.framework is not None  # a plain loop does not tell them
        self._contents = ContentsMeter(loop.program, observer)
        self._rung = ("eager", TOP)
        self._spilled = 0
        self._has_spilled = False
        self._forecast_on: str | None = None
        if events.log is not None and observer.host is not None:
            events.log.read_used = partial(_used_mib_now, observer.host)  # the sensor keeps no model alive

    def begin_training(self) -> None:
        """Log that steps come next."""
        self._enter(TRAINING)

    def begin_validation(self, *, is_sanity_check: bool) -> None:
        """Log that a validation run begins."""
        step = self._events.step
        self._events.write(RunLog.add_changed, step, self.slow_curves())  # no step may have come yet
        self._enter(SANITY_CHECK if is_sanity_check else VALIDATING, validates_after=step)

    def add_validation_batch(self) -> None:
        """Log the memory after a validation batch."""
        if self._events.log is None:
            return
        host = self._observer.host
        device = self._observer.device
        levels = {main_tag("host"): host.used / MIB} if host else {}
        if device is not None:
            levels[main_tag(device.device.type)] = device.allocated / MIB
        self._events.write(RunLog.add_validation_batch, levels | self._spilled_curve())

    def end_cycle(self, *, is_epoch: bool) -> None:
        """Log the end of an epoch, or of a validation run."""
        if is_epoch:
            self._events.write(RunLog.end_epoch, self._events.step)
        self._enter(EPOCH_END if is_epoch else TRAINING)

    def slow_curves(self) -> dict[str, float]:
        """Return the latest points of the memory's curves that seldom change."""
        host = self._observer.host
        device = self._observer.device
        memory = self._observer.device_memory
        sizes: dict[str, float] = {}
        if host is not None:
            sizes["memory/host/rss_mib"] = host.rss
            sizes["memory/host/workers_mib"] = host.workers
            sizes["memory/host/limit_mib"] = self._observer.readers[HOST].limit
        if device is not None and memory is not None:
            named = {"reserved": device.reserved, "peak": device.peak, "other": device.other, "limit": memory.limit}
            sizes |= {size_tag(device.device.type, name): size for name, size in named.items()}
        return {tag: size / MIB for tag, size in sizes.items() if math.isfinite(size)} | self._spilled_curve()

    def note_spilled(self) -> None:
        """Log the curves that seldom change at once, if what is spilled has changed."""
        host = self._observer.host
        if host is not None and host.spilled != self._spilled:
            self._spilled = host.spilled
            self._events.write(RunLog.add_changed, self._events.step, self.slow_curves())

    def note_rung(self, ladder: Ladder, label: str) -> None:
        """Log the rung, if it has changed."""
        rung = (label, ladder.arrangement)
        if rung == self._rung:
            return
        self._rung = rung
        if ladder.arrangement != TOP:
            labels = [listed.label for listed in ladder.rungs]
            label = describe_rungs(named_rungs(labels, ladder.arrangement, TOP))
        self._events.write(RunLog.add_to_series, self._events.step, "rung", label=label.replace("'", ""))

    def update(self) -> None:
        """Log what has changed about the growths, and the contents if they are due. Call it every few steps."""
        self.note_growth()
        if self._may_weigh():
            self._faults.isolate(Feature.CONTENTS, self._contents.weigh_if_due, self._events.log, self._events.step)

    def note_growth(self) -> None:
        """Follow the holders of the growths, and log whose limit the curve of the steps left is about."""
        self._faults.isolate(Feature.PUBLISHING, self._note_growth)

    def _note_growth(self) -> None:
        accounts = [] if self._controller.is_idle else self._controller.accounts()
        self._contents.follow(accounts)
        device = _device_nearest_its_limit(accounts) if accounts else None
        if device != self._forecast_on:
            self._forecast_on = device
            self._events.write(RunLog.add_to_series, self._events.step, "forecast", device=device)

    def _spilled_curve(self) -> dict[str, float]:
        """Return the point of the curve of what is spilled, which begins with the first spill."""
        spilled = self._observer.host.spilled if self._observer.host else 0
        self._has_spilled |= spilled > 0
        return {SPILLED: spilled / MIB} if self._has_spilled else {}

    def _enter(self, phase: str, validates_after: int | None = None) -> None:
        if not self._has_phases:
            return
        if phase != TRAINING and self._may_weigh():  # holders are often emptied between two phases
            self._faults.isolate(Feature.CONTENTS, self._contents.end_phase, self._events.log, self._events.step)
        self._events.write(RunLog.enter, phase, validates_after=validates_after)

    def _may_weigh(self) -> bool:
        """Tell whether there is a log, and no diagnosis whose measures a weighing would disturb."""
        return self._events.log is not None and State.DIAGNOSING not in self._controller.states().values()


def _device_nearest_its_limit(accounts: list[Account]) -> str | None:
    """Return the type of the device that runs out first, or None if that is no memory, or nothing runs out."""
    nearest = min(accounts, key=attrgetter("steps_left"))
    if not math.isfinite(nearest.steps_left) or not BY_NAME[nearest.resource].is_memory:
        return None
    return HOST if nearest.resource == HOST else nearest.reading.device.partition(":")[0]


def _used_mib_now(host: HostSensor) -> float | None:
    used = host.used_now()
    return used / MIB if used else None
