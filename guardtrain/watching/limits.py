"""Seeing a limit coming, and saying which and why."""

import math
import time
from dataclasses import dataclass, replace

from guardtrain import policy
from guardtrain.diagnosis.holders import largest
from guardtrain.events import Diagnosis
from guardtrain.growth.detector import Rise
from guardtrain.outputs.cards import card
from guardtrain.sensors.pace import Pace
from guardtrain.sizes import MIB, format_size
from guardtrain.watching.case import finding_rows
from guardtrain.watching.cases import Cases
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.out_of_memory import fragmentation
from guardtrain.watching.run import Run

_SAVE_SLACK = 16 * MIB
_STEPS_TO_DIAGNOSE = 24


@dataclass(frozen=True)
class Alarm:
    """Why a rank has to stop. It is plain data, since the other ranks get it."""

    rank: int
    resource: str
    reason: str
    can_save: bool
    rows: tuple[tuple[str, str | None], ...] = ()
    diagnosis: Diagnosis | None = None


class Lookout:
    """Decides, after each step, whether a gauge is about to reach its limit. It needs no diagnosis to do so."""

    def __init__(self, run: Run, gauges: Gauges, cases: Cases, journal: Journal, *, lead: int, may_stop: bool) -> None:
        self._cases, self._journal, self._may_stop = cases, journal, may_stop
        self._retries_before = gauges.device_sensor.retries if gauges.device_sensor else 0
        self._run, self._gauges, self._lead = run, gauges, lead
        self._checkpoint_bytes = 0.0
        self._pace = Pace(share=0.0005)
        self._checked: dict[Gauge, float] = {}

    def check(self) -> Alarm | None:
        """The reason to stop, if there is one. Where the run may not be stopped, it is a notice instead."""
        self._check_fragmentation()
        alarm = self._nearest_danger()
        if alarm is None or self._may_stop:
            return alarm
        if not self._journal.has_said(alarm.resource):
            alarm = self.explain(alarm)
            self._journal.notice_once(alarm.resource, card(alarm.reason, alarm.rows), alarm.diagnosis)
        return None

    def _check_fragmentation(self) -> None:
        sensor = self._gauges.device_sensor
        account = sensor and fragmentation(sensor, sensor.retries - self._retries_before)
        if account and not self._journal.has_said("fragmentation"):
            self._cases.standing.append(account[1])
            self._journal.notice_once("fragmentation", *account)

    def _nearest_danger(self) -> Alarm | None:
        if self._run.save is not None and (
            self._gauges.host.detector.count <= 2 or time.monotonic() >= self._pace.due_at
        ):
            self._pace.begin()
            foreseen = self._run.subject.training_state().checkpoint_bytes * self._run.save_factor
            self._checkpoint_bytes = max(foreseen, self._run.last_checkpoint_bytes())
            self._pace.end()
        for gauge in self._gauges.all:
            if math.isfinite(gauge.limit) and (reason := self._danger(gauge)):
                host = self._gauges.host
                return Alarm(
                    self._run.rank, gauge.resource, reason, self._checkpoint_bytes < host.detected - host.level
                )
        return None

    def explain(self, alarm: Alarm) -> Alarm:
        """Add what is known of the cause."""
        gauge = next(each for each in self._gauges.all if each.resource == alarm.resource)
        case = self._cases.open.get(gauge)
        if case is not None and case.findings:
            rows, diagnosis = finding_rows(case.findings[0]), case.diagnosis(case.findings[0])
        else:
            holders = largest(self._run.subject.census(), gauge.resource, count=3)
            rows, diagnosis = [("Largest", ", ".join(f"{path} {gauge.format(size)}" for path, size in holders))], None
        return replace(alarm, rows=tuple(rows), diagnosis=diagnosis)

    def _danger(self, gauge: Gauge) -> str | None:
        level, detector = gauge.level, gauge.detector
        gauge.calm_level, gauge.calm_limit = level, gauge.limit
        peak = level + gauge.swing.size if gauge.resource == "device" else level
        if peak > gauge.explicit:
            limit = f"{gauge.format(gauge.explicit)} {gauge.resource}_limit"
            reason = f"{gauge.name} is at {gauge.format(peak)}, past the {limit}."
            if detector.count <= 2:
                reason += " The job cannot advance one step under this limit: raise it, or use less memory."
            return reason if self._run.schedule().steps_to_go != 0 else None
        unit = 0.5 if gauge.resource == "descriptors" else MIB
        save = self._save_needs(gauge)
        reach = max(level, detector.next_high(0))
        spare = gauge.limit - max(save, gauge.swing.size) - reach
        spare -= 32 * unit + _STEPS_TO_DIAGNOSE * gauge.sharers * detector.largest_jump
        if spare > 0:
            gauge.calm_level = detector.highest + min(
                gauge.threshold / 16, spare / (4 * _STEPS_TO_DIAGNOSE * gauge.sharers)
            )
            gauge.calm_limit = gauge.limit - spare / 4
            return None
        # Only a change is worth a second look, so a run that sits near its limit pays nothing.
        room = gauge.limit - level
        if abs(room - self._checked.get(gauge, math.inf)) < unit / 4:
            return None
        self._checked[gauge] = room
        case = self._cases.open.get(gauge)
        rise = detector.trend(gauge.threshold) or detector.surge(max(gauge.threshold, room / 4))
        if case is not None and case.rate > 0:
            rise = rise or Rise(case.rise.start, case.rise.base, case.rate, case.rise.block)
        if rise is None or (gauge.resource == "shm" and not self._is_own_shm()):
            return None
        rate = max(rise.rate, latest.rate if (latest := detector.trend(4 * unit)) else 0.0)
        most = case.most if case is not None and case.most > 0 else math.inf
        forecast = gauge.forecast(rate, since=rise.start, save=save, most=most)
        if self._run.saves_anyway:
            forecast = replace(forecast, swing=max(forecast.swing, save))
        if case is None and forecast.steps_to_save <= _STEPS_TO_DIAGNOSE * rise.block:
            gauge.rise = gauge.rise or rise
        can_save = gauge.resource != "host" or self._checkpoint_bytes < room
        steps_to_go = self._run.schedule().steps_to_go
        if not policy.must_stop(forecast, steps_to_go=steps_to_go, lead=self._lead * gauge.sharers, can_save=can_save):
            return None
        needs = (
            f", and a checkpoint needs {format_size(save)}"
            if save > gauge.swing.size and gauge.resource == "host"
            else ""
        )
        return (
            f"{gauge.name} is at {gauge.format(level)} and grows {gauge.format(rate)} a step{needs}: "
            f"it is about to reach {gauge.describe_limit()}."
        )

    def _save_needs(self, gauge: Gauge) -> float:
        if gauge.resource == "descriptors":
            return 32  # a batch in flight takes one for each tensor
        if gauge.resource != "host":
            return 0.02 * gauge.limit  # what rounding and fragmentation leave unusable
        # The kernel's own share of a scope moves a little too.
        return 1.05 * self._checkpoint_bytes + _SAVE_SLACK + (0 if gauge.is_explicit else 0.005 * gauge.capacity)

    def _is_own_shm(self) -> bool:
        """/dev/shm is the whole machine's, so its growth counts only if this job is seen to grow as well."""
        own = (self._gauges.descriptors, self._gauges.host)
        case = self._cases.open.get(self._gauges.shm)
        return bool(case and case.findings) or any(each.detector.trend(each.threshold / 8) for each in own)
