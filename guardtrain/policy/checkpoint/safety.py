"""When to save a job that goes on. A checkpoint harms nothing, so a suspicion is enough, but it costs time."""

import math
from collections.abc import Iterator, Mapping

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Checkpoint, NoteCheckpointFolders, StopReason
from guardtrain.policy.checkpoint.risk import Risk, assess
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Observation, Saving
from guardtrain.policy.settings import HOST, Settings
from guardtrain.policy.trend.leaps import Leaps

UNSAVED_SHARE = 1 / 5  # of the steps: the most that a job at risk should lose, for three saves as its run doubles
LAST_STRETCH_UNSAVED_SHARE = 1 / 20  # the same in the last stretch, as far as the time allows
SPARE_LEFT_SHARE = 2 / 3  # of the spare room at the last save, so that saves come closer as the limit does
FORECAST_SAVES = 4  # just before a leap that will not fit; a job that outlives so many is not what it seems
SAVE_TIME_SHARE = 0.04  # of the run's time; a fifth less than the promised 5%, since saves differ


class SafetyCheckpoints:
    """Saves that are *needed* come whatever they cost, and are few. The others have a share of the run's time.

    Attributes:
        is_at_risk: Whether every step needs a look.
    """

    def __init__(self, settings: Settings, histories: Mapping[str, ResourceHistory]) -> None:
        self._settings, self._histories = settings, histories
        self.is_at_risk = self._was_at_risk = False
        self._asked_at, self._forecasts_made = 0, 0
        self._spares_then: dict[str, float] = {}

    def after_step(self, now: Observation, *, is_stopping: bool) -> Iterator[Checkpoint | NoteCheckpointFolders]:
        saving = now.saving
        if saving is None or not self._settings.may_stop:
            return
        users_save, lag = self._settings.saves_anyway * now.checkpoint_bytes, self._settings.lag
        histories = self._histories.values()
        risks = [
            risk
            for each in histories
            if (risk := assess(each, save_bytes=saving.needs, users_save_bytes=users_save, lag=lag))
        ]
        self.is_at_risk = bool(risks)
        if risks and not self._was_at_risk:
            self._was_at_risk = True
            yield NoteCheckpointFolders()
        if not (risks and self._unsaved(saving) and self._fits(saving)):
            return
        for risk in risks:
            is_needed = self._is_needed(risk, saving, now) or (is_stopping and self._validation_is_next(now))
            if is_needed or (self._is_worthwhile(risk, saving, now) and _is_affordable(saving)):
                self._spares_then = {each.history.name: each.spare for each in risks}
                yield self._ask(risk.history, is_needed)
                return

    def in_validation(self, history: ResourceHistory, now: Observation) -> Iterator[Checkpoint]:
        """For a validation run that gathers more than it has before, and may not have the room to join it."""
        saving = now.saving
        if saving is None or not self._settings.may_stop or not self._settings.saves_in_validation:
            return
        is_needed = self._has_unsaved(saving, UNSAVED_SHARE)
        if self._unsaved(saving) and self._fits(saving) and (is_needed or _is_affordable(saving)):
            yield self._ask(history, is_needed)

    def in_place_of_stop(self, reason: StopReason, now: Observation) -> Iterator[Checkpoint]:
        """Save at a limit that is not known to be enforced. If it is after all, this is the last chance."""
        saving = now.saving
        if saving is None or not self._settings.may_stop:
            return
        if reason.is_in_validation and not self._settings.saves_in_validation:
            return
        if self._unsaved(saving) and saving.fits(self._histories[HOST].reading.enforced):
            self._asked_at = self._steps_run
            yield Checkpoint(reason.resource, reason.reading, is_needed=True)

    def _ask(self, history: ResourceHistory, is_needed: bool) -> Checkpoint:
        self._asked_at = self._steps_run
        return Checkpoint(history.name, history.reading, is_needed)

    @property
    def _steps_run(self) -> int:
        return self._histories[HOST].steps_run

    def _unsaved(self, saving: Saving) -> float:
        return min(saving.unsaved_steps, self._steps_run - self._asked_at)

    def _has_unsaved(self, saving: Saving, share: float) -> bool:
        return self._unsaved(saving) >= share * self._steps_run

    def _fits(self, saving: Saving) -> bool:
        return saving.fits(self._histories[HOST].reading)

    def _is_needed(self, risk: Risk, saving: Saving, now: Observation) -> bool:
        is_known = risk.may_end_at_cycle
        may_end = risk.is_last_stretch or any(
            is_known or risk.may_be_joined(at_epoch_end=each) for each in self._cycle_ends_next(now)
        )
        if may_end and self._has_unsaved(saving, UNSAVED_SHARE):
            return True
        # A job that outlives such forecasts is not what it seems.
        is_forecast = self._leap_is_next(risk.history) or self._is_last_room_to_save(risk, saving)
        if is_forecast and self._unsaved(saving) > 2 and self._forecasts_made < FORECAST_SAVES:
            self._forecasts_made += 1
            return True
        return False

    def _is_worthwhile(self, risk: Risk, saving: Saving, now: Observation) -> bool:
        if risk.is_last_stretch and self._has_unsaved(saving, LAST_STRETCH_UNSAVED_SHARE):
            return True
        is_before_danger = (risk.may_end_at_cycle or risk.has_no_room_to_join) and bool(self._cycle_ends_next(now))
        if (risk.is_half_gone or is_before_danger) and self._has_unsaved(saving, UNSAVED_SHARE):
            return True
        if saving.unsaved_steps < self._steps_run - self._asked_at - 1 - self._settings.lag:
            return False  # the user's own are newer than the guard's, and often enough
        spare_then = self._spares_then.get(risk.history.name, math.inf)
        has_shrunk = 0 < risk.spare < min(SPARE_LEFT_SHARE * spare_then, spare_then - risk.history.threshold)
        return (risk.is_half_gone and has_shrunk) or (is_before_danger and risk.may_end_at_cycle)

    def _validation_is_next(self, now: Observation) -> bool:
        return now.schedule.steps_to_validation <= self._settings.lag

    def _cycle_ends_next(self, now: Observation) -> list[bool]:
        """Those that this is the last chance before: True for an epoch's end, and False for a validation run.

        A resume from between an epoch's last step and its end skips that end, unless a validation run comes between.
        So that is only for a stream, which gives no notice.
        """
        schedule, lag = now.schedule, self._settings.lag
        ends = (schedule.steps_to_next_epoch, schedule.steps_to_go)
        if schedule.has_stream_ended and not lag:
            return [False, True] if self._validation_is_next(now) else [True]
        if self._validation_is_next(now):
            return [False, True] if schedule.steps_to_validation in ends else [False]
        return [True] if 1 + lag in ends and schedule.steps_to_validation != 1 + lag else []

    def _leap_is_next(self, history: ResourceHistory) -> bool:
        """Two steps ahead, since it may be in an epoch's end."""
        step = history.steps_run

        def coming(leaps: Leaps) -> float:
            due = (each for each in leaps.recurrences(step) if each.next_step == step + 2 + self._settings.lag)
            return max((each.next_size for each in due), default=0.0)

        size = coming(history.peaks) + coming(history.stairs)
        return thresholds.GAIN_MARGIN * history.reading.sharers * size >= history.reading.room

    def _is_last_room_to_save(self, risk: Risk, saving: Saving) -> bool:
        """For a writer that builds the checkpoint in memory."""
        history = risk.history
        if history.name != HOST or saving.needs < thresholds.SAVE_SLACK_BYTES:
            return False
        left = history.reading.room - saving.needs - thresholds.SAVE_SLACK_BYTES
        is_late = left <= (2 + self._settings.lag) * risk.grown / history.steps_run
        return is_late and self._has_unsaved(saving, LAST_STRETCH_UNSAVED_SHARE)


def _is_affordable(saving: Saving) -> bool:
    return saving.seconds_spent + saving.seconds <= SAVE_TIME_SHARE * saving.seconds_run
