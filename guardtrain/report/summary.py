"""What happened in a run. The summary in TensorBoard and every form of the report are made from this."""

from dataclasses import dataclass, field

from guardtrain.common.sizes import MIB, format_size
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import Curve, device_title, devices, main_tag, size_tag, worst_rank_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog


@dataclass
class RunSummary:
    """A job: its fits, one for each restart, then the evaluations that followed."""

    parts: list[StageLog]
    notes: list[str] = field(default_factory=list)

    @property
    def main_parts(self) -> list[StageLog]:
        """Those that share an x-axis."""
        return [part for part in self.parts if part.stage == "fit"] or self.parts[-1:]

    @property
    def evaluations(self) -> list["RunSummary"]:
        """Each of those that followed, on its own x-axis."""
        return [RunSummary([part]) for part in self.parts[len(self.main_parts) :]]

    @property
    def decisive(self) -> StageLog:
        """The part whose end is the job's: a test that passes does not make up for a fit that crashed."""
        last_fit = self.main_parts[-1]
        return self.parts[-1] if last_fit.ended == "finished" else last_fit

    @property
    def events(self) -> list[LoggedEvent]:
        return [event for part in self.parts for event in part.events]

    @property
    def leaks(self) -> list[LoggedEvent]:
        """The latest event of each leak that was not withdrawn. A restart's doubt does not undo a proof."""
        standing: dict[object, LoggedEvent] = {}
        for event in self.events:
            key = (event.rank, _identity(event.diagnosis) if event.diagnosis else event.message)
            if event.kind == "leak":
                if key not in standing or is_confirmed(event) >= is_confirmed(standing[key]):
                    standing[key] = event
            elif event.verdict == "withdrawn":
                standing.pop(key, None)
        return list(standing.values())

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """The last ones logged, and those of leaks that they lack: a kill or a restart may have come between.

        Leaks come first, and within each group the largest.
        """
        latest = [self.main_parts[-1], *self.parts[len(self.main_parts) :]]
        logged = [each for part in latest for each in part.diagnoses or ()]
        leaks = [event.diagnosis for event in reversed(self.leaks) if event.diagnosis]
        best: dict[object, Diagnosis] = {}
        for each in [*logged, *leaks]:
            best.setdefault(_identity_on_any_rank(each), each)
        leaking = set(map(_identity_on_any_rank, leaks))
        return sorted(
            best.values(), key=lambda each: (_identity_on_any_rank(each) not in leaking, -each.bytes_per_step)
        )

    def curves(self, tag: str) -> list[Curve]:
        """One for each restart that has it."""
        return [curve for part in self.main_parts if (curve := part.curve(tag))]

    def peak(self, tag: str) -> tuple[int, float]:
        return max((curve.peak for curve in self.curves(tag)), key=lambda point: point[1], default=(0, 0.0))

    def by_rank(self, device: str) -> dict[int, list[Curve]]:
        """The main curve of each rank that has one, the highest peak first."""
        curves = {0: self.curves(main_tag(device))}
        for part in self.main_parts:
            for rank in part.series.ranks.keys() - {0}:
                curves.setdefault(rank, []).extend(filter(None, [part.series.rank_curve(rank, device)]))
        peaks = {rank: max(each.peak[1] for each in pieces) for rank, pieces in curves.items() if pieces}
        return {rank: curves[rank] for rank in sorted(peaks, key=lambda rank: (-peaks[rank], rank))}

    @property
    def devices(self) -> list[str]:
        tags = {tag for part in self.main_parts for tag in part.series.curves}
        return [device for device in devices(tags) if self.curves(main_tag(device))]

    @property
    def levels(self) -> list[tuple[str, str]]:
        """A row for the host and each device: where memory began, ended and peaked, and its limit."""
        rows = []
        for device in self.devices:
            curves, limits = self.curves(main_tag(device)), self.curves(size_tag(device, "limit"))
            step, peak = self.peak(main_tag(device))
            first, last, top = (format_size(mib * MIB) for mib in (curves[0].first[1], curves[-1].last[1], peak))
            limit = f"; the limit is {format_size(limits[-1].last[1] * MIB)}" if limits else ""
            text = f"from {first} to {last}, with a peak of {top} at step {step:,}{limit}"
            if worst := self.peak(worst_rank_tag(device))[1]:
                worst = max(worst, *(each.peak[1] for each in next(iter(self.by_rank(device).values()))))
                text = f"on rank 0 {text}; the worst rank reached {format_size(worst * MIB)}"
            rows.append((device_title(device), text))
        for each in self.evaluations:
            rows += [(name, f"in {each.decisive.stage}, {text}") for name, text in each.levels]
        return rows


def is_confirmed(leak: LoggedEvent) -> bool:
    return leak.verdict != "unconfirmed"


def _identity(diagnosis: Diagnosis) -> tuple[str, str, str]:
    # The type that follows a holder's path may be revised.
    return diagnosis.cause, (diagnosis.holder or "").partition(" (")[0], diagnosis.device


def _identity_on_any_rank(diagnosis: Diagnosis) -> tuple[str, str, str]:
    cause, holder, device = _identity(diagnosis)
    return cause, holder, device.partition(":")[0]
