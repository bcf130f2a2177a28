"""What happened in a run. The summary in TensorBoard and every form of the report are made from this."""

from collections import defaultdict
from dataclasses import dataclass, field

from guardtrain.events import Diagnosis
from guardtrain.outputs.curves import Curve, devices, main_tag, worst_rank_tag
from guardtrain.outputs.logged_event import LoggedEvent
from guardtrain.sizes import MIB, format_size

ENDINGS = ("finished", "stopped", "crashed", "unfinished")


@dataclass
class StageLog:
    """One fit, validate, test or predict, from its start record to its end. Times are seconds since 1970."""

    folder: str = ""
    job: str = ""
    process: str = ""
    stage: str = "fit"
    resumed: bool = False
    diagnosing: bool = True
    world_size: int = 1
    first_step: int = 0
    last_step: int = 0
    first_time: float = 0.0
    last_time: float = 0.0
    ended: str = "unfinished"
    error: str | None = None
    events: list[LoggedEvent] = field(default_factory=list)
    diagnoses: list[Diagnosis] | None = None
    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))

    @property
    def ending(self) -> str:
        if self.ended == "unfinished":
            return f"has no end after step {self.last_step:,}: it was killed, or is still running"
        how = {"stopped": "was stopped by the guard", "crashed": f"crashed with {self.error or 'an error'}"}
        return f"{how.get(self.ended, 'finished')} after step {self.last_step:,}"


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
                if key not in standing or _is_confirmed(event) >= _is_confirmed(standing[key]):
                    standing[key] = event
            elif event.verdict == "withdrawn":
                standing.pop(key, None)
        return list(standing.values())

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """The last ones logged, and those of leaks that they lack: a kill or a restart may have come between."""
        latest = [self.main_parts[-1], *self.parts[len(self.main_parts) :]]
        logged = [each for part in latest for each in part.diagnoses or ()]
        best: dict[object, Diagnosis] = {}
        for each in [*logged, *(event.diagnosis for event in reversed(self.leaks) if event.diagnosis)]:
            best.setdefault((*_identity(each)[:2], each.device.partition(":")[0]), each)
        return sorted(best.values(), key=lambda each: -each.bytes_per_step)

    @property
    def is_troubled(self) -> bool:
        return bool(self.leaks) or any(event.kind in ("stop", "oom") for event in self.events)

    @property
    def verdict(self) -> str:
        """Whether memory is fine, in a sentence."""
        if leaks := self.leaks:
            names = list(dict.fromkeys(_name(event.diagnosis) for event in leaks))
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            is_sure = any(map(_is_confirmed, leaks))
            return f"Memory {'leaked' if is_sure else 'may have leaked (unconfirmed)'}: {', '.join(names[:3])}{more}."
        if self.is_troubled:
            return "Memory ran out." if any(each.kind == "oom" for each in self.events) else "Memory reached its limit."
        if self.decisive.ended == "unfinished" and any(each.kind == "checkpoint" for each in self.decisive.events):
            return "Memory was heading for its limit, and the guard saved a checkpoint."
        if not any(part.diagnosing for part in self.parts):
            return "Memory was only monitored: nothing looked for a leak."
        if any(event.kind == "leak" for event in self.events):
            return "No leak remains: memory grew, and then stopped growing."
        if growing := [_name(each) for each in self.diagnoses if each.steps_left is not None]:
            return f"No leak was declared, but memory was growing: {growing[0]}."
        if any(event.kind == "release" for event in self.events):
            return "No leak was found: memory grew, and the guard gave it back."
        if self.decisive.ended != "finished" and sum(part.last_step - part.first_step for part in self.parts) < 9:
            return "The log has too few steps to judge memory by."
        return "No leak was found."

    def curves(self, tag: str) -> list[Curve]:
        return [part.curves[tag] for part in self.main_parts if tag in part.curves]

    @property
    def devices(self) -> list[str]:
        tags = {tag for part in self.main_parts for tag in part.curves}
        return [device for device in devices(tags) if main_tag(device) in tags]

    @property
    def levels(self) -> list[tuple[str, str]]:
        """A row for the host and each device: where memory began, ended and peaked, and its limit."""
        rows = []
        for device in self.devices:
            curves, limits = self.curves(main_tag(device)), self.curves(f"memory/{device}/limit_mib")
            step, peak = max((curve.peak for curve in curves), key=lambda point: point[1])
            first, last, top = (format_size(mib * MIB) for mib in (curves[0].points[0][1], curves[-1].last[1], peak))
            limit = f"; the limit is {format_size(limits[-1].last[1] * MIB)}" if limits else ""
            name = "Host" if device == "host" else device.upper()
            text = f"from {first} to {last}, with a peak of {top} at step {step:,}{limit}"
            if worst := [curve.peak[1] for curve in self.curves(worst_rank_tag(device))]:
                text = f"on rank 0 {text}; the worst rank reached {format_size(max(worst) * MIB)}"
            rows.append((name, text))
        return rows


def _is_confirmed(leak: LoggedEvent) -> bool:
    return leak.verdict != "unconfirmed"


def _identity(diagnosis: Diagnosis) -> tuple[str, str, str]:
    # The type that follows a holder's path may be revised.
    return diagnosis.cause, (diagnosis.holder or "").partition(" (")[0], diagnosis.device


def _name(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "cause unknown"
    return diagnosis.holder or ("cause unknown" if diagnosis.cause == "unknown" else diagnosis.cause.replace("_", " "))
