"""Taking each growth through its states. Every `move` here is a row of `states.TRANSITIONS`."""

import math
from collections import Counter
from collections.abc import Sequence

from guardtrain.policy import thresholds
from guardtrain.policy.actions import CountGarbage, Diagnose, Measure, Recount
from guardtrain.policy.compiling.rungs import RungChoice
from guardtrain.policy.compiling.trials import Actions, Trials
from guardtrain.policy.findings import Finding
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks import levelling
from guardtrain.policy.leaks.diagnosing import diagnosis_interval, has_room_to_diagnose, is_diagnosis_due
from guardtrain.policy.leaks.epochs import Epochs
from guardtrain.policy.leaks.growth import Growth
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
    """At most one growth is open on each resource, and at most one of all is being diagnosed or on trial.

    Args:
        children: The curve of the host memory in child processes.
    """

    def __init__(self, ignore: tuple[str, ...], epochs: Epochs, rungs: RungChoice, cures: Cures, children: Detector):
        self._epochs, self._rungs, self._cures, self._children = epochs, rungs, cures, children
        self._verdicts = Verdicts(ignore, epochs)
        self.open: dict[str, Growth] = {}
        self._trials = Trials(rungs, self._cure_by_rung)
        # By resource, and whether they were early, so that a noisy kind cannot starve another.
        self._diagnoses_run: Counter[tuple[str, bool]] = Counter()
        self._withdrawals = 0
        self._in_workers: list[Finding] = []  # as last diagnosed, before they were replaced

    @property
    def counted(self) -> dict[str, Growth]:
        """The open growths that are large enough to speak of."""
        return {resource: growth for resource, growth in self.open.items() if not growth.is_early}

    def growth_in(self, state: State) -> Growth | None:
        return next((each for each in self.open.values() if each.state is state), None)

    def is_leaking(self, resource: str) -> bool:
        return resource in self.open and self._verdicts.is_sure_of(self.open[resource])

    def may_change_rung(self, now: Observation) -> bool:
        """Whether a trial is under way, or about to start."""
        return any(each.state is State.ON_TRIAL or self._trials.will_try_soon(each, now) for each in self.open.values())

    def abandon(self) -> None:
        """Forget every growth, whatever state a fault has left it in."""
        self.open.clear()

    def take_up(self, history: ResourceHistory, rise: Rise, now: Observation) -> None:
        if not history.rules.is_diagnosed:
            return
        known = self.open.get(history.name)
        if known is not None and known.is_early and known.suspects:
            known.note_full_rise()
            return
        if known is not None:
            if known.state not in (State.RISING, State.DIAGNOSED) or not (known.is_early or known.is_outrun_by(rise)):
                return
            known.move(Trigger.OUTRUN)
        findings = known.findings if known and not known.is_early else ()
        self.open[history.name] = Growth(history, rise, _first_step(history, rise, now), findings)

    def look_early(self, history: ResourceHistory, now: Observation) -> None:
        """Where a fallback may follow, so that it can come when `max_growth` says."""
        may_fall_back = now.ladder.is_compiled and now.ladder.can_change and history.rules.is_diagnosed
        if may_fall_back and history.name not in self.open and (rise := history.early_rise()):
            self.open[history.name] = growth = Growth(history, rise, _first_step(history, rise, now))
            growth.begin_early()

    def advance(self, now: Observation) -> Actions:
        """Take every growth a step on. At the run's end, conclude from what there is."""
        if (growth := self.growth_in(State.DIAGNOSING)) and (now.diagnosed or not now.can_diagnose):
            yield from self._end_diagnosis(growth, now)
        for growth in list(self.open.values()):
            if growth.state is State.ON_TRIAL:
                yield from self._in_trial(growth.resource, self._trials.advance(now), now)
            elif now.is_last:
                yield from self._judge(growth, now)
            elif growth.state is not State.DIAGNOSING and growth.history.count >= growth.review_at:
                yield from self._review(growth, now)

    def measured(self, result: Measured, now: Observation) -> Actions:
        growth = self.open[result.resource]
        if growth.state is State.ON_TRIAL:
            yield from self._in_trial(growth.resource, self._trials.measured(result, now), now)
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
            survivors = (each.path for each, _ in counted if each.path and each not in emptied)
            growth.note_survivors(survivors, retry_after=now.step if None in gains.values() else None)
        growth.drop(emptied)
        yield from self._verdicts.withdraw(growth, emptied, result.reason)
        yield from self._pursue(growth, now) if growth.findings else self._end(growth, Trigger.EMPTIED)

    def garbage_counted(self, result: GarbageCounted, now: Observation) -> Actions:
        growth = self.growth_in(State.ON_TRIAL)
        assert growth is not None
        yield from self._in_trial(growth.resource, self._trials.weigh(result, now), now)

    def released(self, result: Released) -> Actions:
        if self._cures.is_first(result) and (remainder := self.open.get(result.resource)):
            remainder.restart_from(result.reading.level)
        yield from self._cures.note(result)

    def workers_recycled(self, host: ResourceHistory, rise: Rise, now: Observation) -> tuple[Account, list[Leaking]]:
        """The curve is a new one, and a diagnosis that spans it is void. What grew in them is a leak, named or not."""
        growth = self.open.pop(host.name, None) or Growth(host, rise, _first_step(host, rise, now))
        growth.move(Trigger.WORKERS_RECYCLED)
        if other := self.growth_in(State.DIAGNOSING):
            other.move(Trigger.WORKERS_RECYCLED)
            del self.open[other.resource]
        self._in_workers = [each for each in growth.findings if each.is_in_children] or self._in_workers
        gone = self._in_workers or [Finding("dataloader_workers", rise.rate, is_in_children=True)]
        account, leaks = growth.account(gone[0], is_over=True), list(self._verdicts.prove(growth, gone))
        growth.drop(gone)
        self._cures.add(growth, account)
        host.forget()
        if remainder := growth.remainder(now.step):
            self.open[host.name] = remainder
        return account, leaks

    # RISING and WATCHING

    def _review(self, growth: Growth, now: Observation) -> Actions:
        """Ask whether it is over. An answer that is dear comes as a result, which takes the review on."""
        growth.begin_review()
        may_recount = growth.state is State.DIAGNOSED and now.can_diagnose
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
        if growth.is_early and growth.suspects and growth.counts_now:
            growth.begin_to_count()
            yield from self._take_in_findings(growth, now)
        if growth.state is State.DIAGNOSED and not growth.is_early:
            if self._is_free(now) and self._trials.is_ready(growth, now):
                yield from self._trials.start(growth, now)
            yield from self._judge(growth, now)
        is_due = is_diagnosis_due(growth, self._diagnoses_run[growth.resource, growth.is_early])
        may_start = growth.state is not State.RELEASING and self._is_free(now) and has_room_to_diagnose(now)
        if is_due and may_start and not self._trials.will_try_soon(growth, now):  # or the trial would have to wait
            yield from self._start_diagnosis(growth, now)

    def _judge(self, growth: Growth, now: Observation) -> Actions:
        if growth.is_early:
            return
        yield from self._verdicts.correct(growth)
        for finding in self._verdicts.undecided(growth):
            if finding.is_in_children:
                # New workers copy pages for a while, whatever else grows, so their share is measured a second time.
                span = growth.blocks(thresholds.RECENT_BLOCKS)
                if growth.since_diagnosis < span and not now.is_last:
                    continue
                rate, is_alone = self._children.rate(span), len(growth.findings) == 1
                if not is_alone and trend(rate, finding.rate) < Trend.STEADY:
                    growth.drop([finding])
                    continue
                # Copying that slows is running out of pages to copy.
                if is_alone and finding.details.get("by_copying") and trend(rate, growth.rise.rate) < Trend.STEADY:
                    continue
            if not (finding.may_be_compile and self._trials.will_try_soon(growth, now)):
                yield from self._verdicts.declare(growth, finding, now)

    def _end(self, growth: Growth, trigger: Trigger) -> Actions:
        growth.move(trigger)
        del self.open[growth.resource]
        elsewhere = {other.key(each) for other in self.open.values() for each in other.findings}
        over = [each for each in growth.findings if growth.key(each) not in elsewhere]
        withdrawn = list(self._verdicts.withdraw(growth, over, "levelled_off"))
        self._withdrawals += bool(withdrawn)
        self._verdicts.hand_over(growth, self.open.values())
        yield from withdrawn

    def _is_free(self, now: Observation) -> bool:
        """Whether a diagnosis or a trial can start: each would disturb what the other measures."""
        return now.can_diagnose and not (self.growth_in(State.DIAGNOSING) or self.growth_in(State.ON_TRIAL))

    # DIAGNOSING

    def _start_diagnosis(self, growth: Growth, now: Observation) -> Actions:
        interval = diagnosis_interval(growth)
        growth.move(Trigger.DIAGNOSIS_STARTED)
        self._diagnoses_run[growth.resource, growth.is_early] += 1
        yield Diagnose(
            growth.resource,
            rate=growth.rise.rate,
            total=growth.grown,
            interval=interval,
            since_step=growth.first_step + growth.rise.block,
            is_compiled=now.ladder.is_compiled,
            has_whole_cycles=interval % (growth.history.detector.cycle_length or math.inf) == 0,
        )

    def _end_diagnosis(self, growth: Growth, now: Observation) -> Actions:
        growth.end_diagnosis(Trigger.DIAGNOSED if now.diagnosed else Trigger.FAULT, now.diagnosed or Diagnosed())
        if not growth.is_early:
            yield from self._take_in_findings(growth, now)

    def _take_in_findings(self, growth: Growth, now: Observation) -> Actions:
        yield from self._verdicts.correct(growth)
        yield from self._verdicts.log(growth)
        if growth.suspects:
            yield from self._rungs.tell_of_no_room(now)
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

    def _in_trial(self, resource: str, trial_actions: Actions, now: Observation) -> Actions:
        """At the run's end, what the trial leaves is judged once it has had its answers."""
        actions = list(trial_actions)
        yield from actions
        is_asking = any(isinstance(each, (Measure, CountGarbage)) for each in actions)
        if now.is_last and not is_asking and resource in self.open:
            yield from self._judge(self.open[resource], now)

    def _cure_by_rung(self, growth: Growth, account: Account, release: str | None, now: Observation) -> Actions:
        growth.drop(growth.suspects)
        yield from self._verdicts.correct(growth)
        growth.end_trial(Trigger.RUNG_HELPED)
        if release is not None and now.can_release:
            yield self._cures.start_release(growth, release, account.finding.rate)
            yield KeptInCheck(release, None)
        self._close_as_cured(growth, account, now)


def _first_step(history: ResourceHistory, rise: Rise, now: Observation) -> int:
    return max(0, now.step + 1 - (history.count - rise.start))


def _recount(growth: Growth, findings: Sequence[Finding], reason: RecountReason) -> Recount:
    return Recount(growth.resource, reason, tuple(each.path for each in findings if each.path))
