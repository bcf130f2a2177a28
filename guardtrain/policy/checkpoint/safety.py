"""When to make a safety checkpoint, which saves a job that keeps running.

A checkpoint harms nothing, so a suspicion is enough. But it costs time, so there are two kinds. A *needed* save comes
whatever it costs, and there are few of them. A *worthwhile* save comes only while saves have taken less than
`SAVE_TIME_SHARE` of the run's time. Either needs unsaved steps, and room on the host (`has_room_for`).

There are four occasions, each a method of `SafetyCheckpoints`:

- `after_step`. `assess` in risk.py tells which resources have been growing, and what dangers they are in. Then
  `_is_needed` and `_is_worthwhile` have a rule for each danger. This is where most saves are decided.
- `in_validation`, when `ValidationWatch.is_risky` in validation.py says that there may be no room to join what a
  validation run has gathered.
- `in_place_of_stop`, at a limit that is not known to be enforced.
- `before_spill`, since a job that spills is near its limit, and depends on a disk from then on.

So change risk.py or validation.py for what counts as a danger, and this file for how often a danger gets a save.
`_can_save` holds back all four occasions. `CappedJob` in tests/policy/capped_job.py shows what a change does.
The package guardtrain.checkpoint only carries out the `Checkpoint` that is asked for here.
"""

import math
from collections.abc import Iterator, Mapping

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.actions import Checkpoint, NoteCheckpointFolders, StopReason
from guardtrain.policy.checkpoint.risk import STEPS_TO_NEXT_SAVE, Risk, assess
from guardtrain.policy.history import CycleEnd, ResourceHistory
from guardtrain.policy.observations import Observation, Reading, Saving
from guardtrain.policy.settings import HOST, Settings
from guardtrain.policy.trend.leaps import Leaps

SAVE_TIME_SHARE = 0.04  # of the run's time; a fifth less than the promised 5%, since saves differ
_UNSAVED_SHARE = 1 / 5  # of its steps is the most that a job at risk should lose, if `SAVE_TIME_SHARE` allows
_LAST_STRETCH_UNSAVED_SHARE = 1 / 20  # of its steps is the most that a job should lose when the limit is very near
_SPARE_LEFT_SHARE = 2 / 3  # of the spare room at the last save, so that saves come closer as the limit does
_FORECAST_SAVES = 4  # just before a forecast end; a job that outlives so many forecasts is not what it seems
_FORECAST_UNSAVED_STEPS = 3  # fewer unsaved steps are not worth one of the few saves on a forecast
_LEAST_SAVE_BYTES = MIB  # what streaming a checkpoint takes, with a margin
_KEPT_FILE_SHARE = 1 / 16  # of the room, for a file that lies in memory itself: a job may have three at once


def has_room_for(saving: Saving, host: Reading) -> bool:
    """Tell whether the host has room for a save after which the job keeps running."""
    return saving.needs + _LEAST_SAVE_BYTES < host.room and saving.keeps <= _KEPT_FILE_SHARE * host.room


class SafetyCheckpoints:
    """The decision when to ask for a safety checkpoint.

    Attributes:
        is_at_risk: Whether some resource is in danger, so that every step needs an observation.
    """

    def __init__(self, settings: Settings, histories: Mapping[str, ResourceHistory]) -> None:
        self.is_at_risk = False
        self._settings = settings
        self._histories = histories
        self._has_noted_folders = False
        self._asked_at = 0
        self._forecast_saves = 0
        self._spares_at_last_save: dict[str, float] = {}

    def after_step(self, now: Observation, *, is_stopping: bool) -> Iterator[Checkpoint | NoteCheckpointFolders]:
        """Ask for a save if a resource's danger calls for one."""
        saving = now.saving
        if saving is None or not self._settings.may_stop:
            return
        risks = self._assess(saving, now)
        self.is_at_risk = bool(risks)
        if not risks:
            return
        if not self._has_noted_folders:
            self._has_noted_folders = True
            yield NoteCheckpointFolders()
        if not self._can_save(saving, self._histories[HOST].reading):
            return
        # A stop waits for the validation run, which may not fit.
        is_stop_late = is_stopping and self._is_validation_next(now)
        for risk in risks:
            is_needed = self._is_needed(risk, saving, now) or is_stop_late
            if is_needed or (self._is_worthwhile(risk, saving, now) and _is_affordable(saving)):
                self._spares_at_last_save = {other.history.name: other.spare for other in risks}
                yield self._ask(risk.history.name, risk.history.reading, is_needed=is_needed)
                return

    def in_validation(self, history: ResourceHistory, now: Observation) -> Iterator[Checkpoint]:
        """Ask for a save in a validation run that gathers more than before, and may have no room to join it."""
        saving = now.saving
        if saving is None or not self._settings.may_stop or not self._settings.saves_in_validation:
            return
        is_needed = self._has_unsaved(saving, _UNSAVED_SHARE)
        if self._can_save(saving, self._histories[HOST].reading) and (is_needed or _is_affordable(saving)):
            yield self._ask(history.name, history.reading, is_needed=is_needed)

    def in_place_of_stop(self, reason: StopReason, now: Observation) -> Iterator[Checkpoint]:
        """Ask for a save at a limit that is not known to be enforced. If it is after all, this is the last chance."""
        saving = now.saving
        if saving is None or not self._settings.may_stop:
            return
        if reason.is_in_validation and not self._settings.saves_in_validation:
            return
        if self._can_save(saving, self._histories[HOST].reading.enforced):
            yield self._ask(reason.resource, reason.reading, is_needed=True)

    def before_spill(self, now: Observation) -> Iterator[Checkpoint]:
        """Ask for a save before a spill, if much of the run is unsaved."""
        saving = now.saving
        if saving is None or not self._settings.may_stop or now.moment == "sanity_batch":
            return
        if now.validation is not None and not self._settings.saves_in_validation:
            return
        host = self._histories[HOST].reading
        if self._can_save(saving, host) and self._has_unsaved(saving, _UNSAVED_SHARE):
            yield self._ask(HOST, host, is_needed=True)

    def _assess(self, saving: Saving, now: Observation) -> list[Risk]:
        users_save_bytes = now.checkpoint_bytes if self._settings.saves_anyway else 0.0
        risks = []
        for history in self._histories.values():
            risk = assess(history, save_bytes=saving.needs, users_save_bytes=users_save_bytes, lag=self._settings.lag)
            if risk is not None:
                risks.append(risk)
        return risks

    def _ask(self, resource: str, reading: Reading, *, is_needed: bool) -> Checkpoint:
        self._asked_at = self._steps_run
        return Checkpoint(resource, reading, is_needed=is_needed)

    # The rules

    def _is_needed(self, risk: Risk, saving: Saving, now: Observation) -> bool:
        """Tell whether to save at any cost. A save on a forecast is counted against `_FORECAST_SAVES`."""
        may_end_at_next_cycle = any(
            risk.may_end_at_cycle or risk.may_be_joined_at(kind) for kind in self._cycle_ends_next(now)
        )
        may_end = risk.is_last_stretch or may_end_at_next_cycle
        if may_end and self._has_unsaved(saving, _UNSAVED_SHARE):
            return True

        is_end_forecast = self._is_fatal_leap_next(risk.history) or self._is_last_room_to_save(risk, saving)
        has_enough_to_save = self._unsaved(saving) >= _FORECAST_UNSAVED_STEPS
        if is_end_forecast and has_enough_to_save and self._forecast_saves < _FORECAST_SAVES:
            self._forecast_saves += 1
            return True
        return False

    def _is_worthwhile(self, risk: Risk, saving: Saving, now: Observation) -> bool:
        """Tell whether to save if the time allows."""
        if risk.is_last_stretch and self._has_unsaved(saving, _LAST_STRETCH_UNSAVED_SHARE):
            return True

        is_cycle_end_next = bool(self._cycle_ends_next(now))
        is_before_danger = is_cycle_end_next and (risk.may_end_at_cycle or risk.has_no_room_to_join)
        if (risk.is_half_gone or is_before_danger) and self._has_unsaved(saving, _UNSAVED_SHARE):
            return True

        steps_since_own_save = self._steps_run - self._asked_at - 1 - self._settings.lag
        if saving.unsaved_steps < steps_since_own_save:
            return False  # the user's own checkpoints are newer than the guard's, and come often enough
        if is_cycle_end_next and risk.may_end_at_cycle:
            return True

        spare_then = self._spares_at_last_save.get(risk.history.name, math.inf)
        has_shrunk = 0 < risk.spare < min(_SPARE_LEFT_SHARE * spare_then, spare_then - risk.history.threshold)
        return risk.is_half_gone and has_shrunk

    # What lies ahead

    def _is_validation_next(self, now: Observation) -> bool:
        return now.schedule.steps_to_validation <= self._settings.lag

    def _cycle_ends_next(self, now: Observation) -> list[CycleEnd]:
        """Return the cycles' ends before which this is the last chance to save.

        A resume from between an epoch's last step and its end skips that end, unless a validation run comes between.
        So the last chance is a step earlier, except for a stream, which gives no notice.
        """
        schedule = now.schedule
        lag = self._settings.lag
        steps_to_epoch_ends = (schedule.steps_to_next_epoch, schedule.steps_to_go)
        is_stream_ending = schedule.has_stream_ended and not lag
        if self._is_validation_next(now):
            if is_stream_ending or schedule.steps_to_validation in steps_to_epoch_ends:
                return [CycleEnd.VALIDATION, CycleEnd.EPOCH]
            return [CycleEnd.VALIDATION]
        is_last_step_next = 1 + lag in steps_to_epoch_ends
        has_later_chance = schedule.steps_to_validation == 1 + lag
        if is_stream_ending or (is_last_step_next and not has_later_chance):
            return [CycleEnd.EPOCH]
        return []

    def _is_fatal_leap_next(self, history: ResourceHistory) -> bool:
        """Tell whether a leap that will not fit is due. It looks two steps ahead, as one may be in an epoch's end."""
        due_at = history.steps_run + STEPS_TO_NEXT_SAVE + self._settings.lag

        def size_due(leaps: Leaps) -> float:
            recurrences = leaps.recurrences(history.steps_run)
            sizes = (recurrence.next_size for recurrence in recurrences if recurrence.next_step == due_at)
            return max(sizes, default=0.0)

        size = size_due(history.peaks) + size_due(history.stairs)
        return thresholds.GAIN_MARGIN * history.reading.sharers * size >= history.reading.room

    def _is_last_room_to_save(self, risk: Risk, saving: Saving) -> bool:
        """Tell whether a writer that builds the checkpoint in memory is about to lose the room for that."""
        history = risk.history
        if history.name != HOST or saving.needs < thresholds.SAVE_SLACK_BYTES:
            return False
        left = history.reading.room - saving.needs - thresholds.SAVE_SLACK_BYTES
        is_late = left <= (STEPS_TO_NEXT_SAVE + self._settings.lag) * risk.grown / history.steps_run
        return is_late and self._has_unsaved(saving, _LAST_STRETCH_UNSAVED_SHARE)

    # What a save would keep

    @property
    def _steps_run(self) -> int:
        return self._histories[HOST].steps_run

    def _unsaved(self, saving: Saving) -> float:
        return min(saving.unsaved_steps, self._steps_run - self._asked_at)

    def _has_unsaved(self, saving: Saving, share: float) -> bool:
        return self._unsaved(saving) >= share * self._steps_run

    def _can_save(self, saving: Saving, host: Reading) -> bool:
        """Tell whether there is anything to save, and room to save it."""
        return self._unsaved(saving) != 0 and has_room_for(saving, host)


def _is_affordable(saving: Saving) -> bool:
    return saving.seconds_spent + saving.seconds <= SAVE_TIME_SHARE * saving.seconds_run
