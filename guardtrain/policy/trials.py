"""Taking a growth through `ON_TRIAL`: down the ladder, and then to stay or back."""

from collections.abc import Callable, Iterator

from guardtrain import thresholds
from guardtrain.policy.actions import Action, Measure
from guardtrain.policy.growth import Growth
from guardtrain.policy.observations import GarbageCounted, Measured, Observation
from guardtrain.policy.reports import Account, CuredByRung, RestoreReason, RungRestored, TryingRung
from guardtrain.policy.rungs import RungChoice
from guardtrain.policy.states import Trigger
from guardtrain.policy.trend import still_growing
from guardtrain.policy.trial import Trial, best_rung, is_trial_due

Actions = Iterator[Action]


class Trials:
    """Runs one trial at a time.

    Args:
        on_cure: Takes a growth that a rung has cured, its account, and the release that this rung needs, if any.
    """

    _trial: Trial  # the one under way, while a growth is `ON_TRIAL`

    def __init__(self, rungs: RungChoice, on_cure: Callable[[Growth, Account, str | None, Observation], Actions]):
        self._rungs, self._on_cure = rungs, on_cure

    def is_ready(self, growth: Growth, now: Observation) -> bool:
        # During another rank's trial there is no knowing what this rank's own rung does.
        is_on_own_rung = now.ladder.index == self._rungs.settled
        if not (growth.suspects and is_on_own_rung) or growth.was_tried or not is_trial_due(growth, now):
            return False
        return still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.rise.rate)

    def will_try_soon(self, growth: Growth, now: Observation) -> bool:
        if now.is_last or not now.can_diagnose or growth.was_tried or self._rung_below(growth, now) is None:
            return False
        return is_trial_due(growth, now, ahead=growth.blocks(thresholds.TRIAL_AHEAD_BLOCKS))

    def start(self, growth: Growth, now: Observation) -> Actions:
        growth.move(Trigger.TRIAL_STARTED)
        self._trial = Trial(growth, now.ladder.index)
        yield from self._step_down(now)

    def advance(self, now: Observation) -> Actions:
        if not (now.can_diagnose and now.ladder.can_change):
            yield from self._give_up("fault", now)
        elif now.ladder.index >= self._rungs.wanted:  # the other ranks have followed
            actions = list(self._trial.advance(now.ladder.index))
            yield from actions
            if not any(isinstance(each, Measure) for each in actions):
                yield from self.weigh(GarbageCounted(), now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        self._trial.add_measure(result.allocated)
        yield from self.weigh(GarbageCounted(), now)

    def weigh(self, garbage: GarbageCounted, now: Observation) -> Actions:
        if not self._trial.has_run_long_enough(now):
            return
        if question := self._trial.garbage_question():
            yield question
        elif (goes_on := self._trial.weigh(garbage)) is False:
            yield from self._settle(now.ladder.index, now)
        elif goes_on and not now.is_last:
            yield from self._step_down(now)

    def _rung_below(self, growth: Growth, now: Observation) -> int | None:
        return self._rungs.below(now, keeps_recompiling=any(each.recompiles for each in growth.findings))

    def _step_down(self, now: Observation) -> Actions:
        trial, label = self._trial, self._rungs.label
        growth, is_first = trial.growth, not trial.shares_left
        if (lower := self._rung_below(growth, now)) is not None:
            if not is_first:
                growth.move(Trigger.RUNG_FAILED)
            yield self._rungs.ask_for(lower)
            yield TryingRung(growth.account(trial.suspect), label(now.ladder.index), label(lower), is_first)
        elif (best := best_rung(trial.shares_left, keeps_recompiling=trial.keeps_recompiling)) is not None:
            yield from self._settle(max(best, self._rungs.settled), now)
        else:
            yield from self._give_up("no_rung_left" if now.ladder.is_compiled else "cleared", now)

    def _settle(self, index: int, now: Observation) -> Actions:
        trial, label = self._trial, self._rungs.label
        finding, share_left = trial.conclusion(index, leaky=label(trial.origin), sound=label(index))
        account = trial.growth.account(finding, is_over=True)
        yield self._rungs.ask_for(index, settle=True)
        yield CuredByRung(account, label(index), share_left)
        yield from self._on_cure(trial.growth, account, trial.release, now)

    def _give_up(self, reason: RestoreReason, now: Observation) -> Actions:
        growth, rungs = self._trial.growth, self._rungs
        at = growth.findings.index(self._trial.suspect)
        trigger = Trigger.FAULT if reason == "fault" else Trigger.TRIAL_FAILED
        growth.end_trial(trigger, went_on_in_eager=reason == "cleared")
        if rungs.wanted == rungs.settled:
            return
        yield rungs.ask_for(
            rungs.settled
        )  # not the trial's origin, since another rank may have settled lower meanwhile
        if now.ladder.can_change:
            account = growth.account(growth.findings[at])
            yield RungRestored(account, rungs.label(now.ladder.index), rungs.label(rungs.settled), reason)
