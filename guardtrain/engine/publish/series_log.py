"""What the log gets for the Memory tab: the memory's curves, phases, rungs, weighings, and what the forecast is of."""

import math
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from guardtrain.common.faults import Feature
from guardtrain.common.sizes import MIB
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.words import describe_rungs
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.publish.contents import ContentsMeter
from guardtrain.engine.publish.relay import sparseness_of
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.curves import SPILLED, STEPS_LEFT, main_tag, size_tag
from guardtrain.log.format.series import EPOCH_END, SANITY_CHECK, TRAINING, VALIDATING, ForecastTerms
from guardtrain.log.write.run_log import RunLog
from guardtrain.log.write.series_buffer import SeriesBuffer
from guardtrain.policy.arrangement import TOP, named_rungs
from guardtrain.policy.controller import Controller
from guardtrain.policy.leaks.states import State
from guardtrain.policy.reports import Account
from guardtrain.policy.settings import HOST
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.resources import BY_NAME

_PACE_CHANGE_SHARE = 0.1  # the time of a step is logged anew once it has changed by this much
_MOST_CALM_STEPS_WITH_HOLDERS = 9
_END_SLACK_STEPS = 2  # the run's last step is worked out from a count that may be rounded


class SeriesLog:
    """Gives one rank's series of the Memory tab to its log, or to the parcels for rank 0's log."""

    def __init__(self, loop: TrainingLoop, observer: Observer, controller: Controller, events: EventLog) -> None:
        self._observer = observer
        self._controller = controller
        self._events = events
        self._faults = events.faults
        self._has_phases = loop.stage == "fit" and loop.program.framework is not None  # a plain loop does not tell them
        self._contents = ContentsMeter(loop.program, observer, sparseness_of(loop))
        self._schedule = loop.schedule
        self._rung = ("eager", TOP)
        self._spilled = 0
        self._has_spilled = False
        self._forecast = ForecastTerms(device=None)
        self._scope: str | None = None
        if events.log is not None and observer.host is not None:
            events.log.read_used = partial(_used_mib_now, observer.host)  # the sensor keeps no model alive

    @property
    def most_calm_steps(self) -> float:
        """The longest stretch without a full reading. A calm step would not notice that a holder has been emptied."""
        return _MOST_CALM_STEPS_WITH_HOLDERS if self._contents.has_holders else math.inf

    def begin_training(self) -> None:
        """Log that steps come next."""
        self._enter(TRAINING)

    def begin_validation(self, *, is_sanity_check: bool) -> None:
        """Log that a validation run begins."""
        self._add_slow_curves()  # no step may have come yet
        self._enter(SANITY_CHECK if is_sanity_check else VALIDATING, validates_after=self._events.step)

    def add_validation_batch(self) -> None:
        """Log the memory after a validation batch."""
        if self._events.series is None:
            return
        levels = {main_tag(device): level for device, level in self._levels().items()} | self._spilled_curve()
        self._events.write_series(lambda series: series.add_validation_batch(levels))
        self._weigh(self._contents.weigh_if_moved)

    def end_cycle(self, *, is_epoch: bool) -> None:
        """Log the end of an epoch, or of a validation run."""
        step = self._events.step
        if is_epoch:
            self._events.write(RunLog.end_epoch, step)
        else:
            self._weigh(self._contents.end_phase)
        self._events.write_series(lambda series: series.add_resting(step, self._levels()))
        self._enter(EPOCH_END if is_epoch else TRAINING)

    def steps_left(self) -> dict[str, float]:
        """Return the latest point of the forecast's curve, if anything is on its way to a limit."""
        steps = math.inf if self._controller.is_idle else self._controller.steps_left()
        return {STEPS_LEFT: steps} if math.isfinite(steps) else {}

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
            self._add_slow_curves()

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
        self._weigh(self._contents.weigh_if_due)

    def end(self) -> None:
        """Weigh the holders that were named only as the run ended."""
        self.note_growth()
        if self._contents.has_unweighed_holders:
            self._weigh(self._contents.weigh_between_steps)

    def note_growth(self) -> None:
        """Follow the holders of the growths, and log what the limit and the curve of the steps left are about."""
        self._faults.isolate(Feature.PUBLISHING, self._note_growth)

    def _note_growth(self) -> None:
        accounts = [] if self._controller.is_idle else self._controller.accounts()
        self._contents.follow(accounts)
        forecast = self._forecast_terms(accounts)
        if _differs(forecast, self._forecast):
            self._forecast = forecast
            self._add_record("forecast", **forecast._asdict())
        scope = self._host_scope()
        if scope != self._scope:
            self._scope = scope
            self._add_record("scope", words=scope)

    def _forecast_terms(self, accounts: list[Account]) -> ForecastTerms:
        """Describe the resource that runs out first, if any does."""
        nearest = min(accounts, key=attrgetter("steps_left"), default=None)
        if nearest is None or not math.isfinite(nearest.steps_left):
            return ForecastTerms(device=None)
        to_go = self._schedule().steps_to_go
        last_step = None if to_go is None or math.isinf(to_go) else self._events.step + round(to_go)
        terms = ForecastTerms(device=None, seconds_a_step=self._observer.seconds_a_step(), last_step=last_step)
        spec = BY_NAME[nearest.resource]
        if not spec.is_memory:
            return terms._replace(limit=spec.describe_limit(nearest.reading))
        return terms._replace(device=HOST if nearest.resource == HOST else nearest.reading.device.partition(":")[0])

    def _host_scope(self) -> str | None:
        """Name the limit as the cards do, if that has another size than the curve of the limit."""
        reader = self._observer.readers[HOST]
        if self._observer.host is None or reader.explicit <= reader.detected:
            return None
        return reader.spec.describe_limit(reader.reading())

    def _levels(self) -> dict[str, float]:
        """Return the latest reading of the host and the device in MiB, by the kind of device."""
        host = self._observer.host
        device = self._observer.device
        levels = {HOST: host.used / MIB} if host else {}
        if device is not None:
            levels[device.device.type] = device.allocated / MIB
        return levels

    def _add_slow_curves(self) -> None:
        self._events.write_series(lambda series: series.add_changed(self._events.step, self.slow_curves()))

    def _add_record(self, kind: str, **fields: object) -> None:
        self._events.write_series(lambda series: series.add_to_series(self._events.step, kind, **fields))

    def _spilled_curve(self) -> dict[str, float]:
        """Return the point of the curve of what is spilled, which begins with the first spill."""
        spilled = self._observer.host.spilled if self._observer.host else 0
        self._has_spilled |= spilled > 0
        return {SPILLED: spilled / MIB} if self._has_spilled else {}

    def _enter(self, phase: str, validates_after: int | None = None) -> None:
        if not self._has_phases:
            return
        if phase != TRAINING:  # holders are often emptied between two phases
            self._weigh(self._contents.end_phase)
        self._events.write_series(lambda series: series.enter(phase, validates_after=validates_after))

    def _weigh(self, weigh: Callable[[SeriesBuffer, int], None]) -> None:
        """Let the contents be weighed, unless nothing takes them or that would disturb a diagnosis."""
        series = self._events.series
        if series is not None and not self._would_disturb_a_diagnosis():
            self._faults.isolate(Feature.CONTENTS, weigh, series, self._events.step)

    def _would_disturb_a_diagnosis(self) -> bool:
        """Tell whether to put weighings off. Once holders are named, only while lines are traced, as a lull is long."""
        if State.DIAGNOSING not in self._controller.states().values():
            return False
        return not self._contents.has_holders or sys.gettrace() is not None


def _differs(terms: ForecastTerms, logged: ForecastTerms) -> bool:
    """Tell whether the terms of the forecast have changed by enough to be logged."""
    if (terms.device, terms.limit) != (logged.device, logged.limit):
        return True
    if not math.isclose(terms.seconds_a_step or 0, logged.seconds_a_step or 0, rel_tol=_PACE_CHANGE_SHARE):
        return True
    return abs((terms.last_step or 0) - (logged.last_step or 0)) > _END_SLACK_STEPS


def _used_mib_now(host: HostSensor) -> float | None:
    used = host.used_now()
    return used / MIB if used else None
