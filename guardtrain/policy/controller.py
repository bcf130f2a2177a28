"""The way into the decisions, and their order within a step.

The engine passes `Controller.decide` an `Observation`, and carries out the actions that it returns. An action such as
`Measure` or `Release` has a `Result`, which the engine passes to `decide` within the same step. After a training step,
the order is:

1. The new samples go on each resource's curve (history.py).
2. The job leaves a rung that has failed to compile (compiling/rungs.py).
3. A new rise on a curve opens a growth (tracker.py).
4. The releases that are due are repeated (remedies/cures.py). The next point then waits for their results.
5. Each resource is compared with its limit. That may replace the workers (remedies/recycling.py), move what is kept to
   disk (remedies/spilling.py), stop the job (checkpoint/limits.py) or save it (checkpoint/safety.py).
6. Each open growth moves on towards a diagnosis, a trial or a verdict (tracker.py).

The limits wait for no diagnosis, and are still checked after a fault has switched off points 3 and 6.
"""

import math
from collections.abc import Iterator, Mapping

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Action, CancelStop, Recycle, SetRung, Spill, Stop, StopReason, WarnOfLimit
from guardtrain.policy.checkpoint.limits import LimitCheck
from guardtrain.policy.checkpoint.out_of_memory import explain_failure, fragmentation
from guardtrain.policy.checkpoint.risk import steps_of_room
from guardtrain.policy.checkpoint.safety import SafetyCheckpoints
from guardtrain.policy.checkpoint.validation import ValidationWatch
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.history import CycleEnd, ResourceHistory
from guardtrain.policy.leaks.epochs import Epochs
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import (
    GarbageCounted,
    Measured,
    Observation,
    Recounted,
    Recycled,
    Released,
    Result,
    Spilled,
)
from guardtrain.policy.remedies.cures import Cures
from guardtrain.policy.remedies.recycling import Recycling
from guardtrain.policy.remedies.spilling import Pace, Spilling
from guardtrain.policy.reports import Account, WorkersRecycled
from guardtrain.policy.settings import HOST, ResourceRules, Settings
from guardtrain.policy.tracker import GrowthTracker
from guardtrain.policy.trend.detector import Detector


class Controller:
    """The decisions for one run on one rank. The same inputs in the same order always give the same actions.

    Attributes:
        is_idle: Whether nothing grows, is being released, is at risk or has to stop.
        calm_bands: Each resource's band. While `is_idle` and every reading is in its band, steps may go unobserved.

    Example::

        pending = [observation]
        while pending:
            pending += filter(None, map(perform, controller.decide(pending.pop(0))))
    """

    _now: Observation

    def __init__(self, settings: Settings, rules: Mapping[str, ResourceRules]) -> None:
        self._settings = settings
        self._rules = rules
        self._histories: dict[str, ResourceHistory] = {}
        self._validations: dict[str, ValidationWatch] = {}
        self._children = Detector()
        self._epochs = Epochs()
        self._cures = Cures()
        self._rungs = RungChoice(settings)
        self._tracker = GrowthTracker(settings.ignore, self._epochs, self._rungs, self._cures, self._children)
        self._limits = LimitCheck(settings, self._histories)
        self._safety = SafetyCheckpoints(settings, self._histories)
        self._recycling = Recycling()
        self._spilling = Spilling()
        self._fragmented: list[Account] = []
        self._warned: set[tuple[str, bool]] = set()  # a resource, and whether its limit is enforced
        self._stopping: StopReason | None = None
        self._follows_growths = True
        self.calm_bands = self._limits.calm_bands
        self.is_idle = True

    def decide(self, seen: Observation | Result) -> tuple[Action, ...]:
        """Return the actions for a new observation, or for the result of an action that the last one led to."""
        actions = tuple(self._decide(seen))
        is_near_a_limit = self._stopping is not None or self._safety.is_at_risk
        self.is_idle = not self._tracker.open and self._cures.is_idle and not is_near_a_limit
        return actions

    def states(self) -> dict[str, State]:
        """Return the state of each resource's open growth."""
        return {resource: growth.state for resource, growth in self._tracker.open.items()}

    def accounts(self) -> list[Account]:
        """Return the current best account of each thing that grows, or that a remedy has ended."""
        # One holder may fill several resources. The resource with the nearest limit comes last, and speaks for it.
        growths = sorted(self._tracker.counted.values(), key=lambda growth: -growth.forecast().steps_left)
        growing = {growth.key(finding): growth.account(finding) for growth in growths for finding in growth.findings}
        return [*growing.values(), *self._cures.accounts(), *self._fragmented]

    def main_account(self, resource: str) -> Account | None:
        """Return the account of the largest finding that fills a resource, if there is one."""
        growth = self._tracker.counted.get(self._diagnosed_as(resource))
        return growth.main_account() if growth else None

    def spilled_and_needed(self) -> list[HolderPath]:
        """List the holders that have been spilled and are no leak, such as gathered outputs or a full cache."""
        return [path for path in self._spilling.holders if path not in self._tracker.leaking_holders()]

    def steps_left(self) -> float:
        """Return the steps until the first explained growth reaches its limit."""
        explained = (growth for growth in self._tracker.counted.values() if growth.findings)
        return min((growth.steps_left() for growth in explained), default=math.inf)

    def steps_between_polls(self) -> float:
        """Return the longest gap between polls that this rank can afford. `Settings.lag` holds for a gap of 1."""
        if self._stopping is not None or self._safety.is_at_risk:
            return 1
        if not self.is_idle and self._tracker.may_change_rung(self._now):
            return 1
        return self._steps_of_room() / thresholds.GAPS_OF_ROOM

    def can_wait(self, steps: float) -> bool:
        """Tell whether a checkpoint can wait that long for all ranks. Only a sudden and fast leak prevents it."""
        return steps <= max(self._settings.lag, self._steps_of_room())

    def _steps_of_room(self) -> float:
        if not self._settings.may_stop:
            return math.inf
        rates = {name: growth.rate for name, growth in self._tracker.open.items()}
        steps = (steps_of_room(history, self._now, rates.get(name, 0.0)) for name, history in self._histories.items())
        return min(steps, default=math.inf)

    def _diagnosed_as(self, resource: str) -> str:
        return resource if self._rules[resource].is_diagnosed else HOST

    # Inputs

    def _decide(self, seen: Observation | Result) -> Iterator[Action]:
        match seen:
            case Observation():
                self._take_in(seen)
                return self._observe(seen)
            case Measured():
                return self._tracker.measured(seen, self._now)
            case Recounted():
                return self._tracker.recounted(seen, self._now)
            case GarbageCounted():
                return self._tracker.garbage_counted(seen, self._now)
            case Released():
                return self._after_release(seen)
            case Recycled():
                return self._after_recycling(seen)
            case Spilled():
                return self._after_spill(seen)

    def _take_in(self, now: Observation) -> None:
        self._now = now
        self._tracker.are_reviews_paused = False
        for name, reading in now.readings.items():
            if name not in self._histories:
                self._histories[name] = ResourceHistory(name, self._rules[name], reading)
                self._validations[name] = ValidationWatch(self._histories[name])
            self._histories[name].update(reading, now.samples[name])
        self._children.add(now.children)
        self._recycling.add(now.children)
        if HOST in now.readings:
            self._spilling.look(self._histories[HOST])

    def _observe(self, now: Observation) -> Iterator[Action]:
        if self._follows_growths and not now.can_follow:
            yield self._stop_following_growths()
        match now.moment:
            case "step" | "run_end":
                is_on_trial = self._tracker.growth_in(State.ON_TRIAL) is not None
                yield from self._rungs.check(now, is_on_trial=is_on_trial)
                if not now.is_last:
                    yield from self._end_step(now)
                if self._follows_growths:
                    yield from self._tracker.advance(now)
            case "validation_batch" | "sanity_batch":
                self._look_at_validation(now)
                yield from self._check_validation(now)
            case "before_stop":
                yield from self._reconsider_stop(now)
            case "validation_end":
                self._end_cycle(CycleEnd.VALIDATION)
            case "epoch_end":
                self._end_cycle(CycleEnd.EPOCH)
                self._epochs.end(now.step)
            case "out_of_memory":
                assert now.exhausted is not None
                yield explain_failure(self._histories[now.exhausted], self._tracker.counted.get(now.exhausted), now)

    def _after_release(self, released: Released) -> Iterator[Action]:
        self._histories[released.resource].update(released.reading)
        yield from self._tracker.released(released)
        yield from self._check_limits(self._now)

    def _after_recycling(self, recycled: Recycled) -> Iterator[Action]:
        host = self._histories[HOST]
        given_back = max(0.0, host.reading.level - recycled.reading.level)
        account, leaks = self._tracker.workers_recycled(host, self._recycling.rise_on(host), self._now)
        self._recycling.note_replaced(given_back)
        host.update(recycled.reading)
        yield from leaks
        is_first = self._recycling.count == 1
        yield WorkersRecycled(recycled.reading, given_back, account, recycled.keeps_streams, is_first=is_first)
        yield from self._check_limits(self._now)

    def _after_spill(self, spilled: Spilled) -> Iterator[Action]:
        now = self._now
        host = self._histories[HOST]
        host.update(spilled.reading)
        yield from self._spilling.note(spilled, host, self._tracker.open.get(HOST), now)
        yield from self._check_limits(now) if now.validation is None else self._check_validation(now)

    def _stop_following_growths(self) -> SetRung:
        """Recover from a fault. The failed decision's actions were lost, so the stop and the rung are decided anew."""
        self._follows_growths = False
        self._stopping = None
        self._tracker.abandon()
        self._limits.check_anew()
        return self._rungs.ask_for(self._rungs.settled)

    def _end_step(self, now: Observation) -> Iterator[Action]:
        for history in self._histories.values():
            history.end_step()
            if self._follows_growths:
                self._tracker.look_for_growth(history, now)
        if not self._fragmented and (fragmented := fragmentation(now)):
            self._fragmented.append(fragmented.account)
            yield fragmented
        if releases := list(self._cures.due_releases(now)):
            yield from releases  # the limits are checked once it is known what these gave back
        else:
            yield from self._check_limits(now)

    def _end_cycle(self, kind: CycleEnd) -> None:
        for name, history in self._histories.items():
            history.end_cycle(kind)
            self._validations[name].end()

    # Limits

    def _check_limits(self, now: Observation) -> Iterator[Action]:
        if now.is_last or self._stopping is not None:
            return
        # A ulimit bounds the host's room too. The resource that it is set on describes it better, and so comes first.
        for history in sorted(self._histories.values(), key=lambda history: history.rules.is_diagnosed):
            growth = self._tracker.counted.get(history.name)
            is_leak = self._tracker.is_leaking(self._diagnosed_as(history.name))
            reason, urgent_rise, rate = self._limits.check(history, growth, now, is_leak=is_leak)
            pace = Pace.of_steps(history, rate, now, is_leak=is_leak)
            is_spill_due = self._is_spill_due(history, pace, now, must_stop=reason is not None)
            if history.name == HOST and self._should_recycle(now, must_stop=reason is not None or is_spill_due):
                self._tracker.are_reviews_paused = True
                yield Recycle()  # the limits are checked again with its result
                return
            if urgent_rise is not None and self._follows_growths:
                self._tracker.take_up(history, urgent_rise, now)
            if is_spill_due:
                remedies = self._save_or_spill(pace, now, can_wait=reason is None)
                yield from remedies
                if isinstance(remedies[-1], Spill):
                    return
            elif early := self._early_spill(history, pace, now, is_leak=is_leak):
                yield early
                return
            reason = reason or self._limits.check_passed(history, now)
            if reason is not None:
                yield from self._stop_or_warn(reason, now)
            if self._stopping is not None:
                break
        yield from self._safety.after_step(now, is_stopping=self._stopping is not None)

    def _should_recycle(self, now: Observation, *, must_stop: bool) -> bool:
        if not self._settings.may_stop or self._tracker.growth_in(State.ON_TRIAL):
            return False
        return self._recycling.is_due(self._histories[HOST], now, must_stop=must_stop)

    def _is_spill_due(self, history: ResourceHistory, pace: Pace, now: Observation, *, must_stop: bool) -> bool:
        if history.name != HOST:
            return False
        return self._spilling.is_due(history, self._tracker.open.get(HOST), pace, now, must_stop=must_stop)

    def _early_spill(self, history: ResourceHistory, pace: Pace, now: Observation, *, is_leak: bool) -> Spill | None:
        if history.name != HOST:
            return None
        return self._spilling.early(history, self._tracker.open.get(HOST), pace, now, is_leak=is_leak)

    def _save_or_spill(self, pace: Pace, now: Observation, *, can_wait: bool) -> list[Action]:
        """Spill, after which the limits are checked again. Or save first, if the spill can wait for the next look."""
        saves: list[Action] = list(self._safety.before_spill(now))
        if saves and can_wait:
            return saves
        return [*saves, self._spilling.start(self._histories[HOST], self._tracker.open.get(HOST), pace, now)]

    def _look_at_validation(self, now: Observation) -> None:
        assert now.validation is not None
        for watch in self._validations.values():
            watch.look(now.validation)

    def _check_validation(self, now: Observation) -> Iterator[Action]:
        for name, history in self._histories.items():
            watch = self._validations[name]
            reason = self._limits.check_validation(history, watch, now)
            pace = Pace.of_validation(history, watch.rate, now)
            if self._is_spill_due(history, pace, now, must_stop=reason is not None):
                remedies = self._save_or_spill(pace, now, can_wait=reason is None)
                yield from remedies
                if isinstance(remedies[-1], Spill):
                    return
            elif early := self._early_spill(history, pace, now, is_leak=False):
                yield early
                return
            if now.moment == "sanity_batch":  # there is nothing to save yet
                continue
            if reason:
                yield from self._stop_or_warn(reason, now)
                if reason.reading.is_enforced:
                    return
            if watch.is_risky:
                yield from self._safety.in_validation(history, now)

    def _stop_or_warn(self, reason: StopReason, now: Observation) -> Iterator[Action]:
        """Stop at an enforced limit. A job may well fit beyond any other, so that gets a warning and a checkpoint."""
        is_enforced = reason.reading.is_enforced
        if is_enforced and self._settings.may_stop:
            self._stopping = reason
            yield Stop(reason)
        elif (reason.resource, is_enforced) not in self._warned:
            self._warned.add((reason.resource, is_enforced))
            yield WarnOfLimit(reason)
            yield from self._safety.in_place_of_stop(reason, now)

    def _reconsider_stop(self, now: Observation) -> Iterator[CancelStop]:
        """Cancel the stop if the hooks that it waited for have given the room back, as an epoch's end may."""
        reason = self._stopping
        if reason is None or reason.rate is None:
            return
        given_back = reason.reading.resident - now.readings[reason.resource].resident
        if given_back > max(self._rules[reason.resource].least_growth, reason.rate):
            self._stopping = None
            yield CancelStop()
