"""Taking a growth through `ON_TRIAL`: down the ladder, and then to stay or back."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Action, Measure
from guardtrain.policy.arrangement import Arrangement, NamedRung
from guardtrain.policy.compiling.measuring import Trial, best_rung, is_trial_due
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.compiling.search import Search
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

TRIAL_AHEAD_BLOCKS = 18  # a verdict waits for a trial that is due within this span

Actions = Iterator[Action]


class Trials:
    """Runs one trial at a time.

    Args:
        on_cure: Takes a growth that a rung has cured, its account, and the release that this rung needs, if any.
    """

    _trial: Trial  # the one under way, while a growth is `ON_TRIAL`
    _search: Search

    def __init__(self, rungs: RungChoice, on_cure: Callable[[Growth, Account, str | None, Observation], Actions]):
        self._rungs, self._on_cure = rungs, on_cure

    def is_ready(self, growth: Growth, now: Observation) -> bool:
        # During another rank's trial there is no knowing what this rank's own rung does.
        is_on_own_rung = now.ladder.arrangement == self._rungs.settled
        if not (growth.suspects and is_on_own_rung) or growth.was_tried or not is_trial_due(growth, now):
            return False
        return still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.rise.rate)

    def will_try_soon(self, growth: Growth, now: Observation) -> bool:
        if now.is_last or not now.can_diagnose or growth.was_tried or not growth.suspects:
            return False
        is_due = is_trial_due(growth, now, ahead=growth.blocks(TRIAL_AHEAD_BLOCKS))
        return is_due and Search(self._rungs, growth.suspects[0], now).lower({}, now) is not None

    def start(self, growth: Growth, now: Observation) -> Actions:
        growth.move(Trigger.TRIAL_STARTED)
        self._trial = Trial(growth, now)
        self._search = Search(self._rungs, self._trial.suspect, now)
        yield from self._step_down(now)

    def advance(self, now: Observation) -> Actions:
        if not (now.can_diagnose and now.ladder.can_change):
            yield from self._give_up("fault", now)
        elif now.ladder.arrangement.includes(self._rungs.wanted):  # the other ranks have followed
            actions = list(self._trial.advance(now.ladder))
            yield from actions
            if not any(isinstance(each, Measure) for each in actions):
                yield from self.weigh(GarbageCounted(), now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        self._trial.add_measure(result.allocated)
        yield from self.weigh(GarbageCounted(), now)

    def weigh(self, garbage: GarbageCounted, now: Observation) -> Actions:
        if now.is_last and self._search.sound is not None:
            yield from self._settle(self._search.sound, now)
        elif not self._trial.has_run_long_enough(now):
            return
        elif question := self._trial.garbage_question():
            yield question
        elif (goes_on := self._trial.weigh(garbage, now)) is False or (goes_on and self._search.sound is not None):
            yield from self._step_up(now)
        elif goes_on and self._rungs.tries_smallest_cure and self._trial.has_ended_storm:
            yield from self._settle(now.ladder.arrangement, now)
        elif goes_on and not now.is_last:
            yield from self._step_down(now)

    def _names(self, arrangement: Arrangement) -> tuple[NamedRung, ...]:
        return self._rungs.names(arrangement, self._trial.origin)

    def _leaky_rung(self, lower: Arrangement) -> NamedRung:
        """Where the parts that go to `lower` come from."""
        part = next((name for each in self._names(lower)[:1] for name in each.parts), None)
        return self._rungs.name(self._trial.origin.placement(part))

    def _step_down(self, now: Observation) -> Actions:
        trial = self._trial
        growth, is_first = trial.growth, not trial.shares_left
        if (lower := self._search.lower(trial.shares_left, now)) is not None:
            if not is_first:
                growth.move(Trigger.RUNG_FAILED)
            rung = (self._leaky_rung(lower),) if is_first else self._names(now.ladder.arrangement)
            yield self._rungs.ask_for(lower)
            yield TryingRung(growth.account(trial.suspect), rung, self._names(lower), is_first)
        elif (best := best_rung(trial.shares_left, keeps_recompiling=trial.keeps_recompiling)) is not None:
            yield from self._settle(best, now)
        else:
            yield from self._give_up("no_rung_left" if now.ladder.is_compiled else "cleared", now)

    def _step_up(self, now: Observation) -> Actions:
        trial, search = self._trial, self._search
        higher = search.higher(trial.shares_left[now.ladder.arrangement], now)
        assert search.sound is not None
        if higher is None or now.is_last or trial.is_hurried:
            yield from self._settle(search.sound, now)
        else:
            trial.growth.move(Trigger.PART_LEFT)
            trial.measure_anew()  # even if another rank keeps the job where it is
            yield self._rungs.ask_for(higher)
            yield TryingFewerParts(trial.growth.account(trial.suspect), self._names(search.sound), self._names(higher))

    def _settle(self, at: Arrangement, now: Observation) -> Actions:
        trial = self._trial
        finding, share_left = trial.conclusion(at, Cure(self._leaky_rung(at), self._names(at)))
        account = trial.growth.account(finding, is_over=True)
        figures = [RungFigures(self._names(each), *measured) for each, measured in trial.figures.items()]
        figures[0] = replace(figures[0], rung=(self._leaky_rung(at),))
        yield self._rungs.ask_for(at, settle=True)
        yield CuredByRung(account, share_left, tuple(figures), trial.figures[at][1])
        yield from self._on_cure(trial.growth, account, trial.release, now)

    def _give_up(self, reason: RestoreReason, now: Observation) -> Actions:
        growth, rungs = self._trial.growth, self._rungs
        if self._search.sound is not None and now.ladder.can_change:
            yield from self._settle(self._search.sound, now)
            return
        at = growth.findings.index(self._trial.suspect)
        trigger = Trigger.FAULT if reason == "fault" else Trigger.TRIAL_FAILED
        growth.end_trial(trigger, went_on_in_eager=reason == "cleared")
        if rungs.wanted == rungs.settled:
            return
        yield rungs.ask_for(rungs.settled)  # not the trial's origin, since another rank may have settled meanwhile
        if now.ladder.can_change:
            account = growth.account(growth.findings[at])
            yield RungRestored(account, self._names(now.ladder.arrangement), self._names(rungs.settled), reason)
