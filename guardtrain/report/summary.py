"""What happened in a run. The summary in TensorBoard and every form of the report are made from a `RunSummary`."""

from dataclasses import dataclass, field

from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import Curve, CurvePoint, devices, main_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report import spills


@dataclass
class RunSummary:
    """The stages of one job.

    Attributes:
        stages: The job's fits, one for each restart, and then the evaluations that followed.
        notes: Remarks on the reading of the log.
    """

    stages: list[StageLog]
    notes: list[str] = field(default_factory=list)

    @property
    def main_stages(self) -> list[StageLog]:
        """The stages that share the main x-axis: the fits, or else the last evaluation."""
        return [stage for stage in self.stages if stage.is_fit] or self.stages[-1:]

    @property
    def stages_of_all_ranks(self) -> list[StageLog]:
        """The stages, each followed by those that other ranks have written beside it."""
        return [of_rank for stage in self.stages for of_rank in (stage, *stage.other_ranks)]

    @property
    def rank(self) -> int:
        """The rank whose curves the stages have."""
        return self.decisive.rank

    @property
    def ranks(self) -> list[int]:
        """The ranks that the log has a series of, in order."""
        return sorted({rank for stage in self.main_stages for rank in stage.ranks})

    def of_rank(self, rank: int) -> "RunSummary":
        """Return the run with that rank's series in place of the first rank's."""
        return RunSummary([stage.of_rank(rank) for stage in self.stages], self.notes)

    @property
    def evaluations(self) -> list["RunSummary"]:
        """A summary of each stage that followed the main ones, on an x-axis of its own."""
        return [RunSummary([stage]) for stage in self.stages[len(self.main_stages) :]]

    @property
    def decisive(self) -> StageLog:
        """The stage whose end is the job's: a test that passes does not make up for a fit that crashed."""
        last_fit = self.main_stages[-1]
        return self.stages[-1] if last_fit.ended == "finished" else last_fit

    @property
    def events(self) -> list[LoggedEvent]:
        return [event for stage in self.stages for event in stage.events]

    @property
    def leaks(self) -> list[LoggedEvent]:
        """The latest event of each leak that was not withdrawn. A restart's doubt does not undo a proof."""
        standing: dict[object, LoggedEvent] = {}
        for event in self.events:
            key = (event.rank, _identity(event.diagnosis) if event.diagnosis else event.message)
            if event.kind == "leak":
                was_confirmed = key in standing and is_confirmed(standing[key])
                if is_confirmed(event) or not was_confirmed:
                    standing[key] = event
            elif event.verdict == "withdrawn":
                standing.pop(key, None)
        return list(standing.values())

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """The last diagnoses that were logged, and those of leaks that a kill or a restart has kept out of them.

        Leaks come first, and within each group the largest.
        """
        last_fit_and_later = self.stages_of_all_ranks[len(self.main_stages) - 1 :]
        logged = [diagnosis for stage in last_fit_and_later for diagnosis in stage.diagnoses or ()]
        of_leaks = [event.diagnosis for event in reversed(self.leaks) if event.diagnosis]
        best: dict[object, Diagnosis] = {}
        for diagnosis in logged + of_leaks:
            best.setdefault(_identity_on_any_rank(diagnosis), diagnosis)
        leaking = set(map(_identity_on_any_rank, of_leaks))
        in_order = sorted(best, key=lambda identity: (identity not in leaking, -best[identity].bytes_per_step))
        return [best[identity] for identity in in_order]

    def curves(self, tag: str) -> list[Curve]:
        """Return the curve with that tag of each main stage that has one."""
        curves = (stage.curve(tag) for stage in self.main_stages)
        return [curve for curve in curves if curve]

    def peak(self, tag: str) -> CurvePoint:
        """Return the highest point of the curves with that tag, or zeros if there is none."""
        peaks = (curve.peak for curve in self.curves(tag))
        return max(peaks, key=lambda point: point.value, default=CurvePoint(0, 0.0))

    @property
    def most_spilled(self) -> float:
        """The most that any rank had on disk at once in any stage, in MiB."""
        return max(spills.most_spilled(stage.of_rank(rank).series) for stage in self.stages for rank in stage.ranks)

    def by_rank(self, device: str) -> dict[int, list[Curve]]:
        """Return the main curves of each rank that has any. The rank with the highest peak comes first."""
        curves = {rank: self.of_rank(rank).curves(main_tag(device)) for rank in self.ranks}
        peaks = {rank: max(curve.peak.value for curve in pieces) for rank, pieces in curves.items() if pieces}
        return {rank: curves[rank] for rank in sorted(peaks, key=lambda rank: (-peaks[rank], rank))}

    @property
    def tags(self) -> set[str]:
        """The tags of the main stages' curves."""
        return {tag for stage in self.main_stages for tag in stage.series.curves}

    @property
    def devices(self) -> list[str]:
        """The host and each kind of device, as far as they have a main curve."""
        return [device for device in devices(self.tags) if self.curves(main_tag(device))]


def is_confirmed(leak: LoggedEvent) -> bool:
    return leak.verdict != "unconfirmed"


def _identity(diagnosis: Diagnosis) -> tuple[str, str, str]:
    # The type that follows a holder's path may be revised.
    holder = (diagnosis.holder or "").partition(" (")[0]
    return diagnosis.cause, holder, diagnosis.device


def _identity_on_any_rank(diagnosis: Diagnosis) -> tuple[str, str, str]:
    cause, holder, device = _identity(diagnosis)
    return cause, holder, device.partition(":")[0]
