"""What the log gets for the Memory tab, besides the curves: phases, rungs, weighings, and what the forecast is of."""

import math

from guardtrain.common.faults import Feature
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.words import describe_rungs
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.levels import interim_reader, main_curves, slow_curves
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.publish.contents import ContentsMeter
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.stage_log import EPOCH_END, SANITY_CHECK, TRAINING, VALIDATING
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.arrangement import TOP, named_rungs
from guardtrain.policy.controller import Controller
from guardtrain.policy.leaks.states import State
from guardtrain.policy.settings import HOST
from guardtrain.sensing.resources import BY_NAME


class SeriesLog:
    """It does nothing on a rank that has no log."""

    def __init__(self, loop: TrainingLoop, observer: Observer, controller: Controller, events: EventLog) -> None:
        self._observer, self._controller, self._events, self._faults = observer, controller, events, events.faults
        self._has_phases = loop.stage == "fit" and loop.program.framework is not None  # a plain loop does not tell them
        self._contents = ContentsMeter(loop.program, observer)
        self._rung = ("eager", TOP)
        self._forecast_on: str | None = None
        if events.log is not None:
            events.log.read_used = interim_reader(observer)

    def begin_training(self) -> None:
        self._enter(TRAINING)

    def begin_validation(self, *, is_sanity_check: bool) -> None:
        events = self._events
        events.write(RunLog.add_changed, events.step, slow_curves(self._observer))  # no step may have come yet
        self._enter(SANITY_CHECK if is_sanity_check else VALIDATING, validates_after=events.step)

    def add_validation_batch(self) -> None:
        if self._events.log is not None:
            self._events.write(RunLog.add_validation_batch, main_curves(self._observer))

    def end_cycle(self, *, is_epoch: bool) -> None:
        if is_epoch:
            self._events.write(RunLog.end_epoch, self._events.step)
        self._enter(EPOCH_END if is_epoch else TRAINING)

    def note_rung(self, ladder: Ladder, label: str) -> None:
        if (label, ladder.arrangement) != self._rung:
            self._rung = (label, ladder.arrangement)
            if ladder.arrangement != TOP:
                label = describe_rungs(named_rungs([each.label for each in ladder.rungs], ladder.arrangement, TOP))
            self._events.write(RunLog.add_to_series, self._events.step, "rung", label=label.replace("'", ""))

    def look(self) -> None:
        """Call every few steps."""
        self.note_growth()
        if self._may_weigh():
            self._faults.isolate(Feature.CONTENTS, self._contents.look, self._events.log, self._events.step)

    def note_growth(self) -> None:
        self._faults.isolate(Feature.PUBLISHING, self._note_growth)

    def _note_growth(self) -> None:
        """The curve of the steps left does not say whose limit it is about, and just ends when nothing grows."""
        accounts = [] if self._controller.is_idle else self._controller.accounts()
        self._contents.follow(accounts)
        nearest, device = min(accounts, key=lambda each: each.steps_left, default=None), None
        if nearest and math.isfinite(nearest.steps_left) and BY_NAME[nearest.resource].is_memory:
            device = HOST if nearest.resource == HOST else nearest.reading.device.partition(":")[0]
        if device != self._forecast_on:
            self._forecast_on = device
            self._events.write(RunLog.add_to_series, self._events.step, "forecast", device=device)

    def _enter(self, phase: str, validates_after: int | None = None) -> None:
        """Holders are often emptied between two phases, so they are weighed on both sides."""
        if self._has_phases:
            if phase != TRAINING and self._may_weigh():
                self._faults.isolate(Feature.CONTENTS, self._contents.end_phase, self._events.log, self._events.step)
            self._events.write(RunLog.enter, phase, validates_after=validates_after)

    def _may_weigh(self) -> bool:
        """Not during a diagnosis, whose measures it would disturb."""
        return self._events.log is not None and State.DIAGNOSING not in self._controller.states().values()
