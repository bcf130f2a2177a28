"""The way into the decisions, and their order within a step."""

import math
from collections.abc import Iterator, Mapping

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Action, CancelStop, Recycle, SetRung, Stop, StopReason, WarnOfLimit
from guardtrain.policy.checkpoint.limits import LimitCheck
from guardtrain.policy.checkpoint.out_of_memory import explain_failure, fragmentation
from guardtrain.policy.checkpoint.risk import steps_of_room
from guardtrain.policy.checkpoint.safety import SafetyCheckpoints
from guardtrain.policy.checkpoint.validation import ValidationWatch
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.epochs import Epochs
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import GarbageCounted, Measured, Observation, Recounted, Recycled, Released, Result
from guardtrain.policy.remedies.cures import Cures
from guardtrain.policy.remedies.recycling import Recycling
from guardtrain.policy.reports import Account, WorkersRecycled
from guardtrain.policy.settings import HOST, ResourceRules, Settings
from guardtrain.policy.tracker import GrowthTracker
from guardtrain.policy.trend.detector import Detector


class Controller:
    """Decides for one run on one rank. The same inputs in the same order always give the same actions.

    Attributes:
        is_idle: Whether nothing grows, is being released, is at risk or has to stop.
        calm_bands: By resource. While every reading is within its band and `is_idle`, steps may go unobserved.

    Example::

        pending = [observation]
        while pending:
            pending += filter(None, map(perform, controller.decide(pending.pop(0))))
    """

    _now: Observation

    def __init__(self, settings: Settings, rules: Mapping[str, ResourceRules]) -> None:
        self._settings, self._rules = settings, rules
        self._histories: dict[str, ResourceHistory] = {}
        self._children, self._epochs, self._cures = Detector(), Epochs(), Cures()
        self._rungs = RungChoice(settings)
        self._tracker = GrowthTracker(settings.ignore, self._epochs, self._rungs, self._cures, self._children)
        self._limits = LimitCheck(settings, self._histories)
        self._safety = SafetyCheckpoints(settings, self._histories)
        self._recycling = Recycling()
        self._validations: dict[str, ValidationWatch] = {}
        self.calm_bands = self._limits.calm_bands
        self.is_idle = True
        self._fragmented: list[Account] = []
        self._warned: set[tuple[str, bool]] = set()
        self._stopping: StopReason | None = None
        self._follows = True

    def decide(self, seen: Observation | Result) -> tuple[Action, ...]:
        """What to do about a new observation, or about the result of an action that the last one led to."""
        actions = self._decide(seen)
        is_near_a_limit = self._stopping is not None or self._safety.is_at_risk
        self.is_idle = not self._tracker.open and self._cures.is_idle and not is_near_a_limit
        return actions

    def _decide(self, seen: Observation | Result) -> tuple[Action, ...]:
        match seen:
            case Observation():
                self._take_in(seen)
                return tuple(self._observe(seen))
            case Measured():
                return tuple(self._tracker.measured(seen, self._now))
            case Recounted():
                return tuple(self._tracker.recounted(seen, self._now))
            case GarbageCounted():
                return tuple(self._tracker.garbage_counted(seen, self._now))
            case Released():
                self._histories[seen.resource].update(seen.reading)
                return (*self._tracker.released(seen), *self._check_limits(self._now))
            case Recycled():
                return (*self._take_in_recycling(seen), *self._check_limits(self._now))

    def states(self) -> dict[str, State]:
        """The state of each resource's open growth."""
        return {resource: growth.state for resource, growth in self._tracker.open.items()}

    def accounts(self) -> list[Account]:
        """The current best account of each thing that grows, or that a remedy has ended."""
        # One holder may fill several resources. The one with the nearest limit speaks for it.
        growths = sorted(self._tracker.counted.values(), key=lambda growth: -growth.forecast().steps_left)
        growing = {growth.key(each): growth.account(each) for growth in growths for each in growth.findings}
        return [*growing.values(), *self._cures.accounts(), *self._fragmented]

    def main_account(self, resource: str) -> Account | None:
        growth = self._tracker.counted.get(self._diagnosed_as(resource))
        return growth.account(growth.findings[0]) if growth and growth.findings else None

    def steps_left(self) -> float:
        explained = (growth for growth in self._tracker.counted.values() if growth.findings)
        return min((growth.forecast().steps_left for growth in explained), default=math.inf)

    def steps_between_polls(self) -> float:
        """The most that this rank can afford. At 1, the others hear of a wish with the `lag` that is counted on."""
        is_near_a_limit = self._stopping is not None or self._safety.is_at_risk
        is_urgent = is_near_a_limit or (not self.is_idle and self._tracker.may_change_rung(self._now))
        return 1 if is_urgent else self._steps_of_room() / thresholds.GAPS_OF_ROOM

    def can_wait(self, steps: float) -> bool:
        """For a checkpoint that all ranks make together. Only a leak that is both sudden and fast cannot."""
        return steps <= max(self._settings.lag, self._steps_of_room())

    def _steps_of_room(self) -> float:
        rates = {name: growth.rate for name, growth in self._tracker.open.items()}
        steps = (steps_of_room(each, self._now, rates.get(name, 0.0)) for name, each in self._histories.items())
        return min(steps, default=math.inf) if self._settings.may_stop else math.inf

    def _diagnosed_as(self, resource: str) -> str:
        return resource if self._rules[resource].is_diagnosed else HOST

    def _take_in(self, now: Observation) -> None:
        self._now = now
        for name, reading in now.readings.items():
            if name not in self._histories:
                self._histories[name] = ResourceHistory(name, self._rules[name], reading)
                self._validations[name] = ValidationWatch(self._histories[name])
            self._histories[name].update(reading, now.samples[name])
        self._children.add(now.children)
        self._recycling.add(now.children)

    def _take_in_recycling(self, recycled: Recycled) -> Iterator[Action]:
        host, recycling = self._histories[HOST], self._recycling
        given_back = max(0.0, host.reading.level - recycled.reading.level)
        account, leaks = self._tracker.workers_recycled(host, recycling.rise_on(host), self._now)
        recycling.note(given_back)
        host.update(recycled.reading)
        yield from leaks
        yield WorkersRecycled(recycled.reading, given_back, account, recycled.keeps_streams, recycling.count == 1)

    def _observe(self, now: Observation) -> Iterator[Action]:
        if self._follows and not now.can_follow:
            yield self._stop_following()
        match now.moment:
            case "step" | "run_end":
                yield from self._rungs.check(now, is_on_trial=bool(self._tracker.growth_in(State.ON_TRIAL)))
                if not now.is_last:
                    yield from self._end_step(now)
                if self._follows:
                    yield from self._tracker.advance(now)
            case "validation_batch":
                yield from self._check_validation(now)
            case "before_stop":
                yield from self._check_stop(now)
            case "epoch_end" | "validation_end":
                for name, history in self._histories.items():
                    history.end_cycle(is_epoch=now.moment == "epoch_end")
                    self._validations[name].end()
                if now.moment == "epoch_end":
                    self._epochs.end(now.step)
            case "out_of_memory":
                assert now.exhausted is not None
                yield explain_failure(self._histories[now.exhausted], self._tracker.counted.get(now.exhausted), now)

    def _stop_following(self) -> SetRung:
        """After a fault. The actions of the decision that failed were lost, so those that matter are decided anew."""
        self._follows, self._stopping = False, None
        self._tracker.abandon()
        self._limits.check_anew()
        return self._rungs.ask_for(self._rungs.settled)

    def _end_step(self, now: Observation) -> Iterator[Action]:
        for history in self._histories.values():
            history.end_step()
            if self._follows and (rise := history.take_rise()):
                self._tracker.take_up(history, rise, now)
            elif self._follows:
                self._tracker.look_early(history, now)
        if not self._fragmented and (fragmented := fragmentation(now)):
            self._fragmented.append(fragmented.account)
            yield fragmented
        # If a release is due, the limits are checked once it is known what that gave back.
        yield from list(self._cures.due_releases(now)) or self._check_limits(now)

    def _check_limits(self, now: Observation) -> Iterator[Action]:
        if now.is_last or self._stopping is not None:
            return
        # A ulimit bounds the host's room too, but the figure that it is on tells of it better.
        for name, history in sorted(self._histories.items(), key=lambda each: each[1].rules.is_diagnosed):
            growth, is_leak = self._tracker.counted.get(name), self._tracker.is_leaking(self._diagnosed_as(name))
            reason, urgent_rise = self._limits.check(history, growth, now, is_leak=is_leak)
            if name == HOST and self._may_recycle() and self._recycling.is_due(history, now, must_stop=bool(reason)):
                yield Recycle()  # the limits are checked again with its result
                return
            if urgent_rise is not None and self._follows:
                self._tracker.take_up(history, urgent_rise, now)
            yield from self._meet_limit(reason or self._limits.check_passed(history, now), now)
            if self._stopping is not None:
                break
        yield from self._safety.after_step(now, is_stopping=self._stopping is not None)

    def _may_recycle(self) -> bool:
        return self._settings.may_stop and self._tracker.growth_in(State.ON_TRIAL) is None

    def _check_validation(self, now: Observation) -> Iterator[Action]:
        assert now.validation is not None
        for name, history in self._histories.items():
            watch = self._validations[name]
            watch.look(now.validation)
            if reason := self._limits.check_validation(history, watch, now):
                yield from self._meet_limit(reason, now)
                if reason.reading.is_enforced:
                    return
            if watch.is_risky:
                yield from self._safety.in_validation(history, now)

    def _meet_limit(self, reason: StopReason | None, now: Observation) -> Iterator[Action]:
        """Stop at an enforced limit. A job may well fit beyond any other, so that gets a warning and a checkpoint."""
        if reason is None:
            return
        is_enforced = reason.reading.is_enforced
        if is_enforced and self._settings.may_stop:
            self._stopping = reason
            yield Stop(reason)
        elif (reason.resource, is_enforced) not in self._warned:
            self._warned.add((reason.resource, is_enforced))
            yield WarnOfLimit(reason)
            yield from self._safety.in_place_of_stop(reason, now)

    def _check_stop(self, now: Observation) -> Iterator[CancelStop]:
        """A stop waits for the step's hooks, and those of an epoch's end may give the room back."""
        reason = self._stopping
        if reason is not None and reason.rate is not None:
            given_back = reason.reading.level - now.readings[reason.resource].level
            if given_back > max(self._rules[reason.resource].least_growth, reason.rate):
                self._stopping = None
                yield CancelStop()
