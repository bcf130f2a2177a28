"""The tracker, which takes each growth from its discovery to its end.

A steady rise on a resource's curve opens a `Growth`. Every `move` here is a row of `TRANSITIONS` in leaks/states.py.

1. The growth is `RISING` until it is worth a diagnosis (leaks/diagnosing.py).
2. It is `DIAGNOSING` for some steps, and then `DIAGNOSED`, with findings. If a release gives a finding's memory back,
   the growth is `RELEASING`, and passes to remedies/cures.py.
3. About twice a block, a growth is *reviewed*: has it levelled off (leaks/levelling.py), or has an epoch's end emptied
   its holders (leaks/epochs.py)? A costly answer is asked for with `Measure` or `Recount`, and the review then
   continues in `measured` or `recounted`.
4. A growth that is not over is *pursued*: it goes `ON_TRIAL` if compilation is suspected (compiling/trials.py), its
   findings are judged (leaks/verdicts.py, leaks/gathered.py), and it is diagnosed again once it has outgrown them.

Where a fallback may follow, a growth is opened *early*, at a part of its threshold, so that its diagnosis is done by
`max_growth`. Nothing is said of an early growth, unless a release gives it back. What still grows after a cure is a new
growth.
"""

import math
from collections import Counter
from collections.abc import Sequence

from guardtrain.policy import thresholds
from guardtrain.policy.actions import Actions, CountGarbage, Diagnose, Measure, Recount
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.compiling.trials import Trials
from guardtrain.policy.findings import Finding, HolderPath
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks import levelling
from guardtrain.policy.leaks.diagnosing import diagnosis_interval, has_room_to_diagnose, is_diagnosis_due
from guardtrain.policy.leaks.epochs import Epochs
from guardtrain.policy.leaks.gathered import GatheredHolders
from guardtrain.policy.leaks.growth import FlatSpell, Growth
from guardtrain.policy.leaks.states import State, Trigger
from guardtrain.policy.leaks.verdicts import Verdicts
from guardtrain.policy.observations import (
    Diagnosed,
    GarbageCounted,
    Measured,
    Observation,
    Recounted,
    RecountReason,
    Released,
)
from guardtrain.policy.remedies.cures import Cures
from guardtrain.policy.reports import Account, KeptInCheck, Leaking
from guardtrain.policy.trend.detector import Detector, Rise
from guardtrain.policy.trend.still_growing import Trend, still_growing, trend


class GrowthTracker:
    """The open growths: at most one on each resource, and at most one of all that is being diagnosed or on trial.

    Args:
        children: The curve of the host memory in child processes.

    Attributes:
        are_reviews_paused: Whether the workers are replaced in this step. That closes the host's growth, so a recount,
            a trial or a diagnosis that began beside it would be left with no growth.
    """

    def __init__(self, ignore: tuple[str, ...], epochs: Epochs, rungs: RungChoice, cures: Cures, children: Detector):
        self.open: dict[str, Growth] = {}
        self.are_reviews_paused = False
        self._epochs = epochs
        self._rungs = rungs
        self._cures = cures
        self._children = children
        self._gathered = GatheredHolders(epochs)
        self._verdicts = Verdicts(ignore, epochs, self._gathered)
        self._trials = Trials(rungs, self._cure_by_rung)
        # Counted by resource and by whether the growth was early, so that a noisy kind cannot starve another.
        self._diagnoses_run: Counter[tuple[str, bool]] = Counter()
        self._withdrawals = 0
        self._has_looked_again = False  # it is done once, or each tooth of a sawtooth would be a new growth
        self._found_in_workers: list[Finding] = []  # as last diagnosed, before the workers were replaced

    @property
    def counted(self) -> dict[str, Growth]:
        """The open growths that are large enough to speak of, by resource."""
        return {resource: growth for resource, growth in self.open.items() if not growth.is_early}

    def growth_in(self, state: State) -> Growth | None:
        """Return the first open growth that is in this state."""
        return next((growth for growth in self.open.values() if growth.state is state), None)

    def is_leaking(self, resource: str) -> bool:
        """Tell whether a resource's growth has a finding that is sure to be a leak, or is gathered and too big."""
        return resource in self.open and self._verdicts.is_sure_of(self.open[resource])

    def leaking_holders(self) -> set[HolderPath | None]:
        """Return the holders that stand declared as leaks."""
        return self._verdicts.leaking_holders()

    def may_change_rung(self, now: Observation) -> bool:
        """Tell whether a trial is under way, or about to start."""
        growths = self.open.values()
        return any(growth.state is State.ON_TRIAL or self._trials.will_try_soon(growth, now) for growth in growths)

    def abandon(self) -> None:
        """Forget every growth, whatever state a fault has left it in."""
        self.open.clear()

    # Opening a growth

    def look_for_growth(self, history: ResourceHistory, now: Observation) -> None:
        """Take up the latest rise on a curve. Without one, look for an early rise if a fallback may follow."""
        if rise := history.take_rise():
            self.take_up(history, rise, now)
            return
        may_fall_back = now.ladder.is_compiled and now.ladder.can_change and history.rules.is_diagnosed
        if may_fall_back and history.name not in self.open and (rise := history.early_rise()):
            self.open[history.name] = Growth(history, rise, _first_step(history, rise, now), is_early=True)

    def take_up(self, history: ResourceHistory, rise: Rise, now: Observation) -> None:
        """Open a growth for a rise, unless the resource's open growth accounts for that rise."""
        if not history.rules.is_diagnosed:
            return
        findings: tuple[Finding, ...] = ()
        if known := self.open.get(history.name):
            if known.is_early and known.suspects:
                known.note_full_rise()
                return
            is_busy = known.state not in (State.RISING, State.DIAGNOSED)
            if is_busy or not (known.is_early or known.is_outrun_by(rise)):
                return
            known.move(Trigger.OUTRUN)
            if not known.is_early:
                findings = known.findings
        self.open[history.name] = Growth(history, rise, _first_step(history, rise, now), findings)

    # Steps, and the results of actions

    def advance(self, now: Observation) -> Actions:
        """Take every growth a step further. At the run's end, conclude from what is known."""
        being_diagnosed = self.growth_in(State.DIAGNOSING)
        if being_diagnosed and (now.diagnosed or not now.can_diagnose):
            yield from self._end_diagnosis(being_diagnosed, now)
        for growth in list(self.open.values()):
            if growth.state is State.ON_TRIAL:
                yield from self._in_trial(growth.resource, self._trials.advance(now), now)
            elif now.is_last:
                yield from self._judge(growth, now)
            elif self._is_review_due(growth):
                yield from self._review(growth, now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        """Continue the trial or the review that asked for a `Measure`."""
        if self.are_reviews_paused:  # no trial is under way then
            return
        growth = self.open[result.resource]
        if growth.state is State.ON_TRIAL:
            yield from self._in_trial(growth.resource, self._trials.measured(result, now), now)
        elif growth.flat_spell is None:
            growth.begin_flat_spell(result.allocated)
            yield from self._pursue(growth, now)
        else:
            yield from self._weigh_flat_spell(growth, growth.flat_spell, result.allocated, now)

    def recounted(self, result: Recounted, now: Observation) -> Actions:
        """Continue the review that asked for a `Recount`, without the holders that have been emptied."""
        if self.are_reviews_paused:
            return
        growth = self.open[result.resource]
        gains = dict(result.gains)
        survivors = []
        emptied = []
        for finding in growth.findings:
            if finding.path is None or (gain := gains.get(finding.path)) is None:
                continue
            if still_growing(gain, finding.rate * growth.since_diagnosis):
                survivors.append(finding.path)
            else:
                emptied.append(finding)
        if result.reason == "epoch_ended":
            has_missed_some = None in gains.values()
            growth.note_survivors(survivors, retry_after=now.step if has_missed_some else None)
            self._gathered.note_emptied(growth, emptied)
        growth.drop(emptied)
        yield from self._verdicts.withdraw(growth, emptied, result.reason)
        if growth.findings:
            yield from self._pursue(growth, now)
        else:
            yield from self._end(growth, Trigger.EMPTIED)

    def garbage_counted(self, result: GarbageCounted, now: Observation) -> Actions:
        """Continue the trial that asked for a `CountGarbage`."""
        growth = self.growth_in(State.ON_TRIAL)
        assert growth is not None
        yield from self._in_trial(growth.resource, self._trials.weigh(result, now), now)

    def released(self, result: Released) -> Actions:
        """Take in what a release gave back. What still grows beside a first release is measured from the new level."""
        remainder = self.open.get(result.resource)
        if self._cures.is_first(result) and remainder:
            remainder.restart_from(result.reading.level)
        yield from self._cures.note(result)

    def workers_recycled(self, host: ResourceHistory, rise: Rise, now: Observation) -> tuple[Account, list[Leaking]]:
        """Close the host's growth as cured by new workers, and return its account and any new verdicts.

        What grew in the old workers is a leak, whether or not a diagnosis has named it.
        """
        growth = self.open.pop(host.name, None) or Growth(host, rise, _first_step(host, rise, now))
        growth.move(Trigger.WORKERS_RECYCLED)
        if other := self.growth_in(State.DIAGNOSING):  # a diagnosis that spans the change of workers is void
            other.move(Trigger.WORKERS_RECYCLED)
            del self.open[other.resource]
        if in_workers := [finding for finding in growth.findings if finding.is_in_children]:
            self._found_in_workers = in_workers
        gone = self._found_in_workers or [Finding("dataloader_workers", rise.rate, is_in_children=True)]
        account = growth.account(gone[0], is_over=True)
        leaks = list(self._verdicts.prove(growth, gone))
        growth.drop(gone)
        self._close_as_cured(growth, account, now)
        return account, leaks

    # RISING and DIAGNOSED

    def _is_review_due(self, growth: Growth) -> bool:
        if self.are_reviews_paused or growth.state is State.DIAGNOSING:
            return False
        return growth.history.count >= growth.review_at

    def _review(self, growth: Growth, now: Observation) -> Actions:
        """Ask whether a growth is over, and pursue it if it is not."""
        growth.begin_review()
        may_recount = growth.state is State.DIAGNOSED and now.can_diagnose
        if levelling.has_slowed_unexplained(growth):
            yield from self._end(growth, Trigger.SLOWED)
        elif may_recount and (doubtful := self._epochs.due_for_recount(growth, now)):
            yield _recount(growth, doubtful, "epoch_ended")
        elif not levelling.looks_flat(growth, self._withdrawals):
            growth.end_flat_spell()
            yield from self._pursue(growth, now)
        elif not now.can_diagnose:
            yield from self._end(growth, Trigger.LEVELLED_OFF)
        elif levelling.is_measure_due(growth):
            yield Measure(growth.resource)
        else:
            yield from self._pursue(growth, now)

    def _weigh_flat_spell(self, growth: Growth, spell: FlatSpell, allocated: float, now: Observation) -> Actions:
        """End a growth whose curve has been flat, unless it was only filling holes in the heap."""
        growth.end_flat_spell()
        doubtful = [finding for finding in growth.findings if finding.is_recountable]
        if not levelling.is_filling_holes(growth, spell, allocated):
            yield from self._end(growth, Trigger.LEVELLED_OFF)
        elif doubtful and growth.history.count >= growth.recount_at:  # a holder may fill holes of its own making
            growth.note_recount()
            yield _recount(growth, doubtful, "curve_is_flat")
        else:
            yield from self._pursue(growth, now)

    def _pursue(self, growth: Growth, now: Observation) -> Actions:
        """Start a trial, give a verdict or start a diagnosis, as each is due for a growth that is not over."""
        if growth.is_early and growth.suspects and growth.has_reached_threshold:
            growth.begin_to_count()
            yield from self._take_in_findings(growth, now)
        if growth.state is State.DIAGNOSED and not growth.is_early:
            if self._is_free(now) and self._trials.is_ready(growth, now):
                yield from self._trials.start(growth, now)
            yield from self._judge(growth, now)
        is_due = is_diagnosis_due(growth, self._diagnoses_run[growth.resource, growth.is_early])
        may_start = growth.state is not State.RELEASING and self._is_free(now) and has_room_to_diagnose(now)
        if is_due and may_start and not self._trials.will_try_soon(growth, now):  # or the trial would have to wait
            yield self._start_diagnosis(growth, now)

    def _judge(self, growth: Growth, now: Observation) -> Actions:
        """Give a verdict on each finding that is ready for one."""
        if growth.is_early:
            return
        self._gathered.revise(growth, now)
        yield from self._verdicts.correct(growth)
        for finding in self._verdicts.undecided(growth):
            if finding.is_in_children and not self._confirm_in_children(growth, finding, now):
                continue
            awaits_trial = finding.may_be_compile and self._trials.will_try_soon(growth, now)
            if not awaits_trial:
                yield from self._verdicts.declare(growth, finding, now)

    def _confirm_in_children(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Measure a finding in child processes again, and tell whether it can be judged. Drop it if it has faded.

        New workers copy pages for a while, whatever else grows, so one measurement is not enough.
        """
        span = growth.blocks(thresholds.RECENT_BLOCKS)
        if growth.since_diagnosis < span and not now.is_last:
            return False
        rate = self._children.rate(span)
        if len(growth.findings) == 1:
            # Copying that slows is running out of pages to copy.
            return not finding.details.get("by_copying") or trend(rate, growth.rise.rate) is Trend.STEADY
        if trend(rate, finding.rate) < Trend.STEADY:
            growth.drop([finding])
            return False
        return True

    def _end(self, growth: Growth, trigger: Trigger) -> Actions:
        """Close a growth, and withdraw the verdicts on those of its findings that fill no other resource."""
        growth.move(trigger)
        del self.open[growth.resource]
        elsewhere = {other.key(finding) for other in self.open.values() for finding in other.findings}
        over = [finding for finding in growth.findings if growth.key(finding) not in elsewhere]
        withdrawn = list(self._verdicts.withdraw(growth, over, "levelled_off"))
        if len(growth.findings) > 1 and not self._has_looked_again:
            # One holder's end may have flattened the curve, and a slower one would hide under its old height.
            self._has_looked_again = True
            growth.history.forget()
        if withdrawn:
            self._withdrawals += 1
        self._verdicts.hand_over(growth, self.open.values())
        yield from withdrawn

    def _is_free(self, now: Observation) -> bool:
        """Tell whether a diagnosis or a trial can start. Each would disturb what the other measures."""
        return now.can_diagnose and not (self.growth_in(State.DIAGNOSING) or self.growth_in(State.ON_TRIAL))

    # DIAGNOSING

    def _start_diagnosis(self, growth: Growth, now: Observation) -> Diagnose:
        interval = diagnosis_interval(growth)
        growth.move(Trigger.DIAGNOSIS_STARTED)
        self._diagnoses_run[growth.resource, growth.is_early] += 1
        return Diagnose(
            growth.resource,
            rate=growth.rise.rate,
            total=growth.grown,
            interval=interval,
            since_step=growth.first_step + growth.rise.block,
            is_compiled=now.ladder.is_compiled,
            has_whole_cycles=interval % (growth.history.detector.cycle_length or math.inf) == 0,
        )

    def _end_diagnosis(self, growth: Growth, now: Observation) -> Actions:
        if now.diagnosed:
            growth.end_diagnosis(Trigger.DIAGNOSED, now.diagnosed)
        else:
            growth.end_diagnosis(Trigger.FAULT, Diagnosed())
        # The diagnosis has given that memory back, so the growth would only start again from nothing.
        if growth.is_early and any(finding.release for finding in growth.findings):
            growth.begin_to_count()
        if not growth.is_early:
            yield from self._take_in_findings(growth, now)

    def _take_in_findings(self, growth: Growth, now: Observation) -> Actions:
        """Report a growth's new findings, and start the first release that was shown to give memory back."""
        self._gathered.revise(growth, now)
        yield from self._verdicts.correct(growth)
        yield from self._verdicts.log(growth)
        if growth.suspects:
            yield from self._rungs.tell_of_no_room(now)
        finding = next((finding for finding in growth.findings if finding.release), None)
        if finding is None or finding.release is None or not now.can_release:
            return
        account = growth.account(finding, is_over=True)
        yield self._cures.start_release(growth, finding.release, finding.rate)
        yield KeptInCheck(finding.release, account)
        growth.drop([finding])
        growth.move(Trigger.RELEASE_WORKED)
        self._close_as_cured(growth, account, now)

    # ON_TRIAL and CURED

    def _in_trial(self, resource: str, trial_actions: Actions, now: Observation) -> Actions:
        """Pass on a trial's actions. At the run's end, judge what the trial leaves, once it has had its answers."""
        actions = list(trial_actions)
        yield from actions
        is_asking = any(isinstance(action, (Measure, CountGarbage)) for action in actions)
        if now.is_last and not is_asking and resource in self.open:
            yield from self._judge(self.open[resource], now)

    def _cure_by_rung(self, growth: Growth, account: Account, release: str | None, now: Observation) -> Actions:
        self._verdicts.close(growth, [suspect for suspect in growth.suspects if suspect.cause == "compile"])
        growth.drop(growth.suspects)
        yield from self._verdicts.correct(growth)
        growth.end_trial(Trigger.RUNG_HELPED)
        if release is not None and now.can_release:
            yield self._cures.start_release(growth, release, account.finding.rate)
            yield KeptInCheck(release, account=None)
        self._close_as_cured(growth, account, now)

    def _close_as_cured(self, growth: Growth, account: Account, now: Observation) -> None:
        """Start a new curve after a remedy, and open a growth for the findings that the remedy has left."""
        self._cures.add(growth, account)
        growth.history.forget()
        self.open.pop(growth.resource, None)
        if remainder := growth.remainder(now.step):
            self.open[growth.resource] = remainder


def _first_step(history: ResourceHistory, rise: Rise, now: Observation) -> int:
    """Return the job's step at which a rise began."""
    return max(0, now.step + 1 - (history.count - rise.start))


def _recount(growth: Growth, findings: Sequence[Finding], reason: RecountReason) -> Recount:
    return Recount(growth.resource, reason, tuple(finding.path for finding in findings if finding.path))
