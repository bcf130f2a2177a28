"""What the guard tells its user."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Kind = Literal[
    "growth", "leak", "release", "fallback", "restore", "spill", "checkpoint", "resume", "stop", "oom", "skip", "notice"
]


@dataclass(frozen=True)
class Diagnosis:
    """The current best account of one thing that grows.

    Attributes:
        cause: The kind of growth, such as ``"retained_tensors"``.
        device: ``"cpu"`` for the host, or a device such as ``"cuda:0"``.
        holder: The path to what holds the memory, then the multiplying type in brackets where that helps.
        location: ``file.py:line in function``, in the user's code.
        bytes_per_step: How fast it grows.
        steps_left: Steps until the limit, or None if it is no longer on its way there.
        advice: What to change.
        path: The full path of the file in `location`.
    """

    cause: str
    device: str
    holder: str | None
    location: str | None
    bytes_per_step: float
    steps_left: int | None
    advice: str
    path: str | None = None


@dataclass(frozen=True)
class Event:
    """Something that the guard saw or did, at a step of the logger's x-axis, on one rank."""

    kind: Kind
    step: int
    rank: int
    message: str
    diagnosis: Diagnosis | None = None
    checkpoint: str | None = None


@dataclass
class Results:
    """What outlives a run. It is plain data, so it keeps no model alive."""

    events: list[Event] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    rung: str = "eager"
    rungs: tuple[tuple[str, str], ...] = ()


class ShowsResults:
    """The public attributes that the callbacks and `Guard` share."""

    @property
    def _results(self) -> Results:
        raise NotImplementedError

    @property
    def events(self) -> list[Event]:
        """What the guard saw and did since the last fit began, oldest first."""
        return self._results.events

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """The current best account of each thing that grows, largest first."""
        return self._results.diagnoses

    @property
    def rung(self) -> str:
        """The label of the rung that the model runs on; the lowest, where its parts differ."""
        return self._results.rung

    @property
    def rungs(self) -> dict[str, str]:
        """The label of each compiled part's rung, by its name in ``named_modules()``."""
        return dict(self._results.rungs)


class MemoryLimitReached(RuntimeError):
    """The guard stopped the job before a limit could kill it.

    Attributes:
        checkpoint: The path to resume from, or None if nothing could be saved.
    """

    def __init__(self, message: str, checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint


def diagnosis_from(data: dict[str, Any]) -> Diagnosis:
    """Rebuild a diagnosis from `dataclasses.asdict`, leaving out fields that a later release added."""
    return Diagnosis(**{known.name: data[known.name] for known in fields(Diagnosis) if known.name in data})


def event_from(data: dict[str, Any]) -> Event:
    """Rebuild an event from `dataclasses.asdict`, leaving out fields that a later release added."""
    values = {known.name: data[known.name] for known in fields(Event)}
    if values["diagnosis"]:
        values["diagnosis"] = diagnosis_from(values["diagnosis"])
    return Event(**values)
