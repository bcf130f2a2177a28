"""A SIMULATED job that is killed at its limit, and is saved and stopped where a Trainer would be."""

import math
from dataclasses import dataclass, field, replace

from guardtrain.common.sizes import MIB
from guardtrain.engine.observe.observer import VALIDATION_ROOM_SHARE
from guardtrain.policy import actions as do
from guardtrain.policy import observations as seen
from guardtrain.policy.checkpoint.safety import has_room_for
from guardtrain.policy.trend.forecast import Swing
from guardtrain.ranks.schedule import LONGEST_GAP, PollSchedule, RankStatus
from tests.policy.simulated_job import BASE, Holder, Job


class Killed(Exception):
    pass


class Stopped(Exception):
    pass


@dataclass
class Part:
    """One thing in a job's memory, in MiB. Each function takes the step.

    Attributes:
        gain, peak: What it keeps and what it holds for a moment, in each step, validation batch or epoch's end.
        joins: Whether it is copied for a moment at each validation's or epoch's end.
        emptied: At each ``"epoch"``'s or ``"validation"``'s end.
        capacity: It grows no further. A diagnosis sees that only if it `shows_bound`.
    """

    gain: object = lambda step: 0
    peak: object = lambda step: 0
    where: str = "step"
    joins: bool = False
    emptied: str | None = None
    capacity: float = math.inf
    shows_bound: bool = False


@dataclass
class CappedJob(Job):
    """Call `run`, then read `end`, `steps_run`, `highest`, `saved` and `saves`. A step takes a second.

    Attributes:
        validation: The batches of the run at each epoch's end.
        lag: 1 for a job of several ranks. They poll as seldom as they may, and another always comes first.
        save_mib: What a save takes, as far as is known.
        users_every: The steps between the user's own checkpoints.
    """

    holders: list = field(default_factory=list)
    steps: int = 100
    max_growth_mib: float = math.inf
    parts: tuple = ()
    validation: int = 0
    lag: int = 0
    save_seconds: float = 1.0
    save_mib: float = 0.0
    users_every: float = math.inf

    def run(self):
        self._start(self.lag)
        bounds = (each.capacity if each.shows_bound else math.inf for each in self.parts)
        self.holders = [Holder(f"part{at}", 1, capacity=bound) for at, bound in enumerate(bounds)]
        self.steps_run = self.saved = 0
        self.saves, self.highest, self.level = [], BASE, BASE
        self._swing, self._has_validated, self._resting, self._progress, self._asked = Swing(), False, BASE, None, {}
        self._agenda, self._heard_at = PollSchedule(), -1
        self._use("nowhere")
        try:
            for step in range(self.steps):
                self.step = step
                self._step()
            self.end = "finished"
        except (Killed, Stopped) as end:
            self.end = type(end).__name__.lower()
        return self

    def _step(self):
        self._use("step")
        self.steps_run, self._resting = self.step + 1, self.level
        self._samples.append(self.level)
        if self._has_validated or self._swing.highest > self.level + MIB or not self._is_calm():
            self._decide("step")
        self._swing.highest, self._has_validated = 0.0, False
        if self.lag:
            self._poll()
        ends_epoch = self.epoch and self.steps_run % self.epoch == 0
        if ends_epoch and self.validation:
            self._save_if_due()
            self._validate()
        if ends_epoch:
            self._decide("epoch_end")
            self._use("epoch", ends="epoch")
        if self.steps_run < self.steps:
            self._stop_if_due()
            self._save_if_due()
        self.saved = self.steps_run if self.steps_run % self.users_every == 0 else self.saved

    def _poll(self):
        step, gap = self.steps_run, int(max(1, min(self.controller.steps_between_polls(), LONGEST_GAP)))
        calls = any(asked_at > self._heard_at for asked_at, _ in self._asked.values())
        for post in (RankStatus(), RankStatus(0, 1) if calls else RankStatus(gap=gap)):
            self._agenda = self._agenda.after_poll(step, post, usual_gap=max(1, step // 2))
        if self._agenda.is_requested and self._agenda.step == step:
            self._agenda, self._heard_at = self._agenda.after_all_reduce("", step), self.step
        elif not self.controller.can_wait(self._agenda.step - step):
            self._save_if_due(is_alone=True)

    def _validate(self):
        last_seen = self.level
        for batch in range(1, self.validation + 1):
            self._use("validation", validating=True)
            if self.level - last_seen > max(MIB, VALIDATION_ROOM_SHARE * self._reading().room):
                self._progress, last_seen = seen.ValidationProgress(batch, self.validation - batch), self.level
                self._decide("validation_batch")
                if do.Stop in self._asked and self._asked[do.Stop][1].reason.is_in_validation:
                    self._stop()
                self._save_if_due(is_alone=True)
        self._use("nowhere", ends="validation", validating=True)
        self._swing.end_validation(self.level - self._resting)
        self._progress = None
        self._decide("validation_end")

    def _use(self, where, ends=None, validating=False):
        peak = 0
        for part, holder in zip(self.parts, self.holders, strict=True):
            if part.where == where:
                holder.size = min(holder.size + part.gain(self.step) * MIB, part.capacity * MIB)
                peak += part.peak(self.step) * MIB
            if part.joins and ends == ("validation" if part.where == "validation" else "epoch"):
                peak += holder.size
        noise = self._dice.random() * self.noise_mib * MIB
        self._reach(BASE + self._allocated + noise + peak)
        for part, holder in zip(self.parts, self.holders, strict=True):
            holder.size *= not ends or part.emptied != ends
        self.level = BASE + self._allocated + noise
        if where != "epoch":  # nothing is read until the next step's end
            gain = self.level - self._resting if validating else None
            self._has_validated |= validating
            self._swing.observe(self.level, self.highest, self.highest - self.level, gain)

    def _reach(self, level):
        if level > BASE + self.room_mib * MIB:
            raise Killed
        self.highest = max(self.highest, level)

    def _is_due(self, kind):
        return kind in self._asked and (not self.lag or self._asked[kind][0] <= self._heard_at)

    def _save_if_due(self, is_alone=False):
        if self._is_due(do.Checkpoint) or (is_alone and do.Checkpoint in self._asked):
            action = self._asked.pop(do.Checkpoint)[1]
            if has_room_for(self._saving(), self._reading()) and self.steps_run % self.users_every:
                self.saves.append((self.steps_run, action.is_needed))
                self.saved = self.steps_run

    def _stop_if_due(self):
        if self._is_due(do.Stop):
            self._decide("before_stop")
            if do.Stop in self._asked:
                self._stop()

    def _stop(self):
        if self._asked[do.Stop][1].reason.can_save and self.save_mib * MIB < self._reading().room:
            self.saved = self.steps_run
        raise Stopped

    def _saving(self):
        spent = len(self.saves) * self.save_seconds
        times = (self.save_seconds, spent, self.steps_run + spent)
        return seen.Saving(self.steps_run - self.saved, self.save_mib * MIB, True, 0.0, *times)

    def _reading(self):
        limit = BASE + self.room_mib * MIB
        return seen.Reading(self.level, explicit=limit, swing=self._swing.size, peak=self._swing.highest)

    def _observe(self, moment):
        now = super()._observe(moment)
        to_validation = -self.steps_run % self.epoch if self.validation else math.inf
        schedule = replace(now.schedule, steps_to_validation=to_validation)
        return replace(now, schedule=schedule, saving=self._saving(), validation=self._progress)

    def _act(self, action, now):
        if isinstance(action, (do.Checkpoint, do.Stop)):
            is_at_once = isinstance(action, do.Stop) and action.reason.is_in_validation
            if is_at_once or type(action) not in self._asked:
                self._asked[type(action)] = (self.step, action)
        elif isinstance(action, do.CancelStop):
            del self._asked[do.Stop]
        return super()._act(action, now)
