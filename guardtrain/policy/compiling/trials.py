"""The course of a trial, which looks for a lower rung that ends a growth, by running the job there.

A diagnosis measures whether a growth is inside compiled code. One that is, or may be, has a *suspect*. It gets one
trial, once it passes `max_growth` or would reach the limit before the run ends. The trial repeats three things:

1. It requests the arrangement that search.py names, and waits until all ranks are there.
2. It lets that arrangement compile, and then measures how much of the growth is left (measuring.py). An arrangement
   that makes things worse is left as soon as that shows.
3. If the growth continues, it *steps down* further. If the growth has ended, it *steps up*: the parts go back one by
   one, to find those that have to be low.

A trial *settles* on the highest arrangement that ends the growth, or else on one that clearly slows it. The job stays
there, and checkpoints keep that. With neither, or after a fault, the trial is *given up*, and the job goes back to its
settled rung. If the growth continued in eager, compilation is cleared.
"""

from collections.abc import Callable
from dataclasses import replace

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Actions, Measure
from guardtrain.policy.arrangement import Arrangement, NamedRung
from guardtrain.policy.compiling.measuring import Outcome, Trial, best_rung
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.compiling.search import RungSearch
from guardtrain.policy.findings import Cure
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import Trigger
from guardtrain.policy.observations import GarbageCounted, Measured, Observation
from guardtrain.policy.reports import (
    Account,
    CuredByRung,
    RestoreReason,
    RungFigures,
    RungRestored,
    TryingFewerParts,
    TryingRung,
)
from guardtrain.policy.trend.still_growing import still_growing

_SOON_BLOCKS = 18  # a verdict and a new diagnosis wait for a trial that is due within this span


class Trials:
    """The trials of a run, one at a time.

    Args:
        on_cure: A function that takes a growth that a rung has cured, its account, and the release that this rung
            needs, if any.
    """

    # These belong to the trial under way, while a growth is `ON_TRIAL`.
    _trial: Trial
    _search: RungSearch

    def __init__(self, rungs: RungChoice, on_cure: Callable[[Growth, Account, str | None, Observation], Actions]):
        self._rungs = rungs
        self._on_cure = on_cure

    def is_ready(self, growth: Growth, now: Observation) -> bool:
        """Tell whether a growth's trial should start now."""
        if not growth.suspects or growth.was_tried:
            return False
        # During another rank's trial there is no knowing what this rank's own rung does.
        is_on_own_rung = now.ladder.arrangement == self._rungs.settled
        if not is_on_own_rung or not _is_due(growth, now, within_steps=0):
            return False
        return still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.rise.rate)

    def will_try_soon(self, growth: Growth, now: Observation) -> bool:
        """Tell whether a growth's trial is nearly due, and has a lower rung to try."""
        if now.is_last or not now.can_diagnose or growth.was_tried or not growth.suspects:
            return False
        is_due = _is_due(growth, now, within_steps=growth.blocks(_SOON_BLOCKS))
        return is_due and RungSearch(self._rungs, growth.suspects[0], now).lower({}, now) is not None

    def start(self, growth: Growth, now: Observation) -> Actions:
        """Put a growth on trial, and take the first step down."""
        growth.move(Trigger.TRIAL_STARTED)
        self._trial = Trial(growth, now)
        self._search = RungSearch(self._rungs, self._trial.suspect, now)
        yield from self._step_down(now)

    def advance(self, now: Observation) -> Actions:
        """Take the trial a step further, if the other ranks have followed its request."""
        if not (now.can_diagnose and now.ladder.can_change):
            yield from self._give_up("fault", now)
        elif now.ladder.arrangement.includes(self._rungs.wanted):
            actions = list(self._trial.advance(now.ladder))
            yield from actions
            if not any(isinstance(action, Measure) for action in actions):
                yield from self.weigh(GarbageCounted(), now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        """Continue the step that asked for a `Measure`."""
        self._trial.add_measure(result.allocated)
        yield from self.weigh(GarbageCounted(), now)

    def weigh(self, garbage: GarbageCounted, now: Observation) -> Actions:
        """Leave the present arrangement, or settle on it, once it has been measured for long enough."""
        if now.is_last and self._search.sound is not None:
            yield from self._settle(self._search.sound, now)
        elif self._trial.is_worse and not now.is_last:
            self._trial.reject()
            yield from self._act_on(Outcome.CONTINUES, now)
        elif not self._trial.has_run_long_enough(now):
            return
        elif question := self._trial.garbage_question():
            yield question
        else:
            yield from self._act_on(self._trial.weigh(garbage, now), now)

    def _act_on(self, outcome: Outcome, now: Observation) -> Actions:
        if outcome is Outcome.UNSURE:
            return
        if outcome is Outcome.ENDED or self._search.sound is not None:
            yield from self._step_up(now)
        elif self._rungs.tries_smallest_cure and self._trial.has_ended_storm:
            yield from self._settle(now.ladder.arrangement, now)
        elif not now.is_last:
            yield from self._step_down(now)

    def _step_down(self, now: Observation) -> Actions:
        trial = self._trial
        if (lower := self._search.lower(trial.shares_left, now)) is not None:
            yield from self._try_lower(lower, now)
        elif (best := best_rung(trial.shares_left, keeps_recompiling=trial.keeps_recompiling)) is not None:
            yield from self._settle(best, now)
        elif now.ladder.is_compiled:
            yield from self._give_up("no_rung_left", now)
        else:
            yield from self._give_up("cleared", now)

    def _try_lower(self, lower: Arrangement, now: Observation) -> Actions:
        trial = self._trial
        is_first = not trial.shares_left
        if not is_first:
            trial.growth.move(Trigger.RUNG_FAILED)
        rung = (self._leaky_rung(lower),) if is_first else self._names(now.ladder.arrangement)
        yield self._rungs.ask_for(lower)
        yield TryingRung(trial.growth.account(trial.suspect), rung, self._names(lower), is_first=is_first)

    def _step_up(self, now: Observation) -> Actions:
        trial = self._trial
        higher = self._search.higher(trial.shares_left[now.ladder.arrangement], now)
        sound = self._search.sound
        assert sound is not None
        if higher is None or now.is_last or trial.is_hurried:
            yield from self._settle(sound, now)
            return
        trial.growth.move(Trigger.PART_LEFT)
        trial.measure_anew()  # even if another rank keeps the job where it is
        yield self._rungs.ask_for(higher)
        yield TryingFewerParts(trial.growth.account(trial.suspect), self._names(sound), self._names(higher))

    def _settle(self, at: Arrangement, now: Observation) -> Actions:
        trial = self._trial
        leaky_rung = self._leaky_rung(at)
        finding, share_left = trial.conclusion(at, Cure(leaky_rung, self._names(at)))
        account = trial.growth.account(finding, is_over=True)
        figures = [RungFigures(self._names(tried), rate, time) for tried, (rate, time) in trial.figures.items()]
        figures[0] = replace(figures[0], rung=(leaky_rung,))
        yield self._rungs.ask_for(at, settle=True)
        yield CuredByRung(account, share_left, tuple(figures), trial.figures[at].step_time)
        yield from self._on_cure(trial.growth, account, trial.release, now)

    def _give_up(self, reason: RestoreReason, now: Observation) -> Actions:
        if self._search.sound is not None and now.ladder.can_change:
            yield from self._settle(self._search.sound, now)
            return
        growth = self._trial.growth
        settled = self._rungs.settled
        suspect_index = growth.findings.index(self._trial.suspect)  # ending the trial rewrites that finding
        trigger = Trigger.FAULT if reason == "fault" else Trigger.TRIAL_FAILED
        growth.end_trial(trigger, grew_in_eager=reason == "cleared")
        if self._rungs.wanted == settled:
            return
        yield self._rungs.ask_for(settled)  # not the trial's origin, since another rank may have settled meanwhile
        if now.ladder.can_change:
            account = growth.account(growth.findings[suspect_index])
            yield RungRestored(account, self._names(now.ladder.arrangement), self._names(settled), reason)

    def _names(self, arrangement: Arrangement) -> tuple[NamedRung, ...]:
        return self._rungs.names(arrangement, self._trial.origin)

    def _leaky_rung(self, lower: Arrangement) -> NamedRung:
        """Return the rung from which the model, or its first part that moves, goes to `lower`."""
        moved = self._names(lower)[0].parts
        part = moved[0] if moved else None
        return self._rungs.name(self._trial.origin.placement(part))


def _is_due(growth: Growth, now: Observation, *, within_steps: int) -> bool:
    """Tell whether a growth passes `max_growth` within those steps, or reaches the limit before the run ends."""
    steps_to_go = now.schedule.steps_to_go
    is_doomed = steps_to_go is not None and growth.forecast().steps_left < steps_to_go
    return is_doomed or growth.grown + within_steps * growth.rate >= growth.history.reading.max_growth
