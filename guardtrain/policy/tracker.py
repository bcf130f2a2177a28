"""Taking each growth through its states. Every `move` here is a row of `states.TRANSITIONS`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from guardtrain import thresholds
from guardtrain.findings import Finding
from guardtrain.growth.detector import Detector, Rise
from guardtrain.policy import levelling
from guardtrain.policy.actions import Action, Diagnose, Measure, Recount
from guardtrain.policy.cures import Cures
from guardtrain.policy.diagnosing import diagnosis_interval, is_diagnosis_due
from guardtrain.policy.epochs import Epochs
from guardtrain.policy.growth import Growth
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import (
    Diagnosed,
    GarbageCounted,
    Measured,
    Observation,
    Recounted,
    RecountReason,
    Released,
)
from guardtrain.policy.reports import Account, CuredByRung, KeptInCheck, RestoreReason, RungRestored, TryingRung
from guardtrain.policy.rungs import RungChoice
from guardtrain.policy.states import State, Trigger
from guardtrain.policy.trend import Trend, still_growing, trend
from guardtrain.policy.trial import Trial, best_rung, is_trial_due
from guardtrain.policy.verdicts import Verdicts

Actions = Iterator[Action]
_NO_GARBAGE = GarbageCounted()


class GrowthTracker:
    """At most one growth is open on each resource, and at most one of all is being diagnosed or on trial.

    Args:
        children: The curve of the host memory in child processes.
    """

    def __init__(self, ignore: tuple[str, ...], epochs: Epochs, rungs: RungChoice, cures: Cures, children: Detector):
        self._epochs, self._rungs, self._cures, self._children = epochs, rungs, cures, children
        self._verdicts = Verdicts(ignore, epochs)
        self.open: dict[str, Growth] = {}
        self._trial: Trial | None = None
        self._diagnoses_run: Counter[str] = Counter()  # by resource, so that a noisy one cannot starve another
        self._withdrawals = 0

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def take_up(self, history: ResourceHistory, rise: Rise, now: Observation) -> None:
        known = self.open.get(history.name)
        if known is not None:
            if known.state not in (State.RISING, State.WATCHING) or not known.is_outrun_by(rise):
                return
            known.move(Trigger.OUTRUN)
        first_step = max(0, now.step + 1 - (history.count - rise.start))
        self.open[history.name] = Growth(history, rise, first_step, known.findings if known else ())

    def advance(self, now: Observation) -> Actions:
        """Take every growth a step on. At the run's end, conclude from what there is."""
        if (growth := self._being_diagnosed()) and (now.diagnosed or not now.can_diagnose):
            yield from self._end_diagnosis(growth, now)
        for growth in list(self.open.values()):
            if self._trial is not None and self._trial.growth is growth:
                yield from self._advance_trial(self._trial, now)
            elif now.is_last:
                yield from self._judge(growth, now)
            elif growth.state is not State.DIAGNOSING and growth.history.count >= growth.review_at:
                yield from self._review(growth, now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        growth = self.open[result.resource]
        if self._trial is not None and self._trial.growth is growth:
            self._trial.add_measure(result.allocated)
            yield from self._weigh_trial(self._trial, now)
        elif growth.flat_since is None:
            growth.note_flat(result.allocated)
            yield from self._pursue(growth, now)
        else:
            yield from self._end_flat_spell(growth, growth.flat_since, result.allocated, now)

    def recounted(self, result: Recounted, now: Observation) -> Actions:
        growth, gains = self.open[result.resource], dict(result.gains)
        counted = [(each, gain) for each in growth.findings if each.path and (gain := gains.get(each.path)) is not None]
        emptied = [each for each, gain in counted if not still_growing(gain, each.rate * growth.since_diagnosis)]
        if result.reason == "epoch_ended":
            growth.note_survivors(each.path for each, _ in counted if each.path and each not in emptied)
        growth.drop(emptied)
        yield from self._verdicts.withdraw(growth, emptied, result.reason)
        yield from self._pursue(growth, now) if growth.findings else self._end(growth, Trigger.EMPTIED)

    def garbage_counted(self, result: GarbageCounted, now: Observation) -> Actions:
        assert self._trial is not None
        yield from self._weigh_trial(self._trial, now, result)

    def released(self, result: Released) -> Actions:
        if self._cures.is_first(result) and (remainder := self.open.get(result.resource)):
            remainder.restart_from(result.reading.level)
        yield from self._cures.note(result)

    # RISING and WATCHING

    def _review(self, growth: Growth, now: Observation) -> Actions:
        """Ask whether it is over. An answer that is dear comes as a result, which takes the review on."""
        growth.begin_review()
        may_recount = growth.state is State.WATCHING and now.can_diagnose
        if levelling.has_slowed_unexplained(growth):
            yield from self._end(growth, Trigger.SLOWED)
        elif may_recount and (doubtful := self._epochs.due_for_recount(growth, now)):
            yield _recount(growth, doubtful, "epoch_ended")
        elif not levelling.looks_flat(growth, self._withdrawals):
            growth.note_flat(None)
            yield from self._pursue(growth, now)
        elif not now.can_diagnose:
            yield from self._end(growth, Trigger.LEVELLED_OFF)
        elif levelling.is_measure_due(growth):
            yield Measure(growth.resource)
        else:
            yield from self._pursue(growth, now)

    def _end_flat_spell(self, growth: Growth, start: tuple[int, float], allocated: float, now: Observation) -> Actions:
        growth.note_flat(None)
        doubtful = [each for each in growth.findings if each.is_recountable]
        if not levelling.is_filling_holes(growth, growth.history.count - start[0], allocated - start[1]):
            yield from self._end(growth, Trigger.LEVELLED_OFF)
        elif doubtful and growth.history.count >= growth.recount_at:  # a holder may fill holes of its own making
            growth.note_recount()
            yield _recount(growth, doubtful, "curve_is_flat")
        else:
            yield from self._pursue(growth, now)

    def _pursue(self, growth: Growth, now: Observation) -> Actions:
        """It is not over, so try a rung, give a verdict or look again, as each is due."""
        if growth.state is State.WATCHING:
            if self._is_free(now) and self._is_ready_for_trial(growth, now):
                growth.move(Trigger.TRIAL_STARTED)
                self._trial = Trial(growth, now.ladder.index)
                yield from self._step_down(self._trial, now)
            yield from self._judge(growth, now)
        if self._is_free(now) and is_diagnosis_due(growth, self._diagnoses_run[growth.resource]):
            yield from self._start_diagnosis(growth, now)

    def _judge(self, growth: Growth, now: Observation) -> Actions:
        for finding in self._verdicts.undecided(growth):
            if finding.is_in_children:
                # New workers copy pages for a while, whatever else grows, so their share is measured a second time.
                span = growth.blocks(thresholds.RECENT_BLOCKS)
                if growth.since_diagnosis < span and not now.is_last:
                    continue
                if trend(self._children.rate(span), finding.rate) < Trend.STEADY and len(growth.findings) > 1:
                    growth.drop([finding])
                    continue
            if not (finding.may_be_compile and self._will_try_soon(growth, now)):
                yield from self._verdicts.declare(growth, finding, now)

    def _end(self, growth: Growth, trigger: Trigger) -> Actions:
        growth.move(trigger)
        del self.open[growth.resource]
        elsewhere = {other.key(each) for other in self.open.values() for each in other.findings}
        over = [each for each in growth.findings if growth.key(each) not in elsewhere]
        withdrawn = list(self._verdicts.withdraw(growth, over, "levelled_off"))
        self._withdrawals += bool(withdrawn)
        yield from withdrawn

    def _is_free(self, now: Observation) -> bool:
        """Whether a diagnosis or a trial can start: each would disturb what the other measures."""
        return now.can_diagnose and self._trial is None and self._being_diagnosed() is None

    # DIAGNOSING

    def _being_diagnosed(self) -> Growth | None:
        return next((each for each in self.open.values() if each.state is State.DIAGNOSING), None)

    def _start_diagnosis(self, growth: Growth, now: Observation) -> Actions:
        interval = diagnosis_interval(growth)
        growth.move(Trigger.DIAGNOSIS_STARTED)
        self._diagnoses_run[growth.resource] += 1
        yield from self._rungs.tell_of_no_room(now)
        yield Diagnose(
            growth.resource,
            rate=growth.rise.rate,
            total=growth.grown,
            interval=interval,
            since_step=growth.first_step + growth.rise.block,
            is_compiled=now.ladder.is_compiled,
            may_run_eager=self._rungs.may_run_eager(now),
        )

    def _end_diagnosis(self, growth: Growth, now: Observation) -> Actions:
        growth.end_diagnosis(Trigger.DIAGNOSED if now.diagnosed else Trigger.FAULT, now.diagnosed or Diagnosed())
        yield from self._verdicts.log(growth)
        finding = next((each for each in growth.findings if each.release), None)
        if finding is not None and finding.release is not None and now.can_release:
            account = growth.account(finding, is_over=True)
            yield self._cures.start_release(growth, finding.release, finding.rate)
            yield KeptInCheck(finding.release, account)
            growth.drop([finding])
            growth.move(Trigger.RELEASE_WORKED)
            self._close_as_cured(growth, account, now)

    def _close_as_cured(self, growth: Growth, account: Account, now: Observation) -> None:
        self._cures.add(growth, account)
        growth.history.forget()
        del self.open[growth.resource]
        if remainder := growth.remainder(now.step):
            self.open[growth.resource] = remainder

    # ON_TRIAL

    def _is_ready_for_trial(self, growth: Growth, now: Observation) -> bool:
        if not growth.suspects or growth.was_tried or not is_trial_due(growth, now):
            return False
        return still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.rise.rate)

    def _will_try_soon(self, growth: Growth, now: Observation) -> bool:
        if now.is_last or not now.can_diagnose or growth.was_tried or self._rung_below(growth, now) is None:
            return False
        return is_trial_due(growth, now, ahead=growth.blocks(thresholds.TRIAL_AHEAD_BLOCKS))

    def _rung_below(self, growth: Growth, now: Observation) -> int | None:
        return self._rungs.below(now, keeps_recompiling=any(each.recompiles for each in growth.findings))

    def _advance_trial(self, trial: Trial, now: Observation) -> Actions:
        if not (now.can_diagnose and now.ladder.can_change):
            yield from self._give_up(trial, "fault", now)
        elif now.ladder.index >= self._rungs.wanted:  # the other ranks have followed
            actions = list(trial.advance(now.ladder.index))
            is_measuring = any(isinstance(each, Measure) for each in actions)
            yield from actions if is_measuring else (*actions, *self._weigh_trial(trial, now))
            return
        if now.is_last:
            yield from self._judge(trial.growth, now)

    def _weigh_trial(self, trial: Trial, now: Observation, garbage: GarbageCounted = _NO_GARBAGE) -> Actions:
        if trial.has_run_long_enough(now):
            if question := trial.garbage_question():
                yield question
                return
            goes_on = trial.weigh(garbage)
            if goes_on is False:
                yield from self._settle(trial, now.ladder.index, now)
            elif goes_on and not now.is_last:
                yield from self._step_down(trial, now)
        if now.is_last and (growth := self.open.get(trial.growth.resource)):
            yield from self._judge(growth, now)

    def _step_down(self, trial: Trial, now: Observation) -> Actions:
        growth, label, is_first = trial.growth, self._rungs.label, not trial.shares_left
        if (lower := self._rung_below(growth, now)) is not None:
            if not is_first:
                growth.move(Trigger.RUNG_FAILED)
            yield self._rungs.ask_for(lower)
            yield TryingRung(growth.account(trial.suspect), label(now.ladder.index), label(lower), is_first)
        elif (best := best_rung(trial.shares_left, keeps_recompiling=trial.keeps_recompiling)) is not None:
            yield from self._settle(trial, max(best, self._rungs.settled), now)
        else:
            yield from self._give_up(trial, "no_rung_left" if now.ladder.is_compiled else "cleared", now)

    def _settle(self, trial: Trial, index: int, now: Observation) -> Actions:
        growth, label, self._trial = trial.growth, self._rungs.label, None
        finding, share_left = trial.conclusion(index, leaky=label(trial.origin), sound=label(index))
        account = growth.account(finding, is_over=True)
        self._verdicts.forget(growth, growth.suspects)
        growth.drop(growth.suspects)
        growth.end_trial(Trigger.RUNG_HELPED)
        yield self._rungs.ask_for(index, settle=True)
        yield CuredByRung(account, label(index), share_left)
        if trial.release is not None and now.can_release:
            yield self._cures.start_release(growth, trial.release, finding.rate)
            yield KeptInCheck(trial.release, None)
        self._close_as_cured(growth, account, now)

    def _give_up(self, trial: Trial, reason: RestoreReason, now: Observation) -> Actions:
        growth, rungs, self._trial = trial.growth, self._rungs, None
        at = growth.findings.index(trial.suspect)
        trigger = Trigger.FAULT if reason == "fault" else Trigger.TRIAL_FAILED
        growth.end_trial(trigger, went_on_in_eager=reason == "cleared")
        # Not to the trial's origin: that may have been another rank's trial.
        if rungs.wanted != rungs.settled and now.ladder.can_change:
            yield rungs.ask_for(rungs.settled)
            account = growth.account(growth.findings[at])
            yield RungRestored(account, rungs.label(now.ladder.index), rungs.label(rungs.settled), reason)


def _recount(growth: Growth, findings: Sequence[Finding], reason: RecountReason) -> Recount:
    return Recount(growth.resource, reason, tuple(each.path for each in findings if each.path))
