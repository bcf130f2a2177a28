"""What the log has of one stage."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import ArrayLike

from guardtrain.common.liveness import ProcessIdentity
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import MOST_POINTS, VALIDATION, Curve, main_tag
from guardtrain.log.format.logged_event import LoggedEvent

ENDINGS = ("finished", "stopped", "crashed", "unfinished")
TRAINING, EPOCH_END = "training", "the end of an epoch"
VALIDATING, SANITY_CHECK = "validation", "the sanity check"


class RankLevel(NamedTuple):
    """A rank's highest memory since its last such row, and its limits, in MiB. What it does not have is 0."""

    rank: int
    step: int
    host: float
    host_limit: float
    device: float
    device_limit: float


class Holding(NamedTuple):
    """What a named holder has, and gains a step, in MiB."""

    size: float
    rate: float


class Snapshot(NamedTuple):
    """What the host's or a device's memory consists of at a step, in MiB."""

    step: int
    parts: dict[str, float]
    holders: dict[str, Holding]


@dataclass
class Series:
    """What grows with the length of a stage. It is read only when asked for.

    Attributes:
        points_time: When the last step or validation batch was logged.
        interim: Readings of `used` while neither has come for a while, each with its time.
        phase: Of a fit, as last written. None in a log of 0.1.0.
        epochs: The last step of each epoch.
        validations: For each validation run, the step that it follows and the validation batches before it.
        rungs: The step from which each label holds.
        forecast_on: The kind of device whose limit was last being forecast, if any was.
        snapshots: By ``"host"`` or kind of device.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
    points_time: float = 0.0
    interim: list[tuple[float, float]] = field(default_factory=list)
    phase: str | None = None
    epochs: list[int] = field(default_factory=list)
    validations: list[tuple[int, int]] = field(default_factory=list)
    rungs: list[tuple[int, str]] = field(default_factory=list)
    forecast_on: str = ""
    ranks: dict[int, list[RankLevel]] = field(default_factory=dict)
    snapshots: dict[str, list[Snapshot]] = field(default_factory=dict)

    def add_points(self, tag: str, steps: ArrayLike, values: ArrayLike, most_points: int = MOST_POINTS) -> None:
        if extended := self.curves.get(tag, Curve(most_points)).extend(steps, values):
            self.curves[tag] = extended

    def last_validation(self, device: str) -> Curve:
        """By batch."""
        curve = self.curves.get(VALIDATION + main_tag(device))
        return curve.between(self.validations[-1][1], curve.last[0]) if curve and self.validations else Curve()

    @property
    def is_validating(self) -> bool:
        return self.phase in (VALIDATING, SANITY_CHECK)

    def rank_curve(self, rank: int, device: str, *, of_limit: bool = False) -> Curve:
        name = ("host" if device == "host" else "device") + "_limit" * of_limit
        rows = [each for each in self.ranks.get(rank, ()) if getattr(each, name)]
        return Curve.of([each.step for each in rows], [getattr(each, name) for each in rows])


@dataclass(eq=False)
class StageLog:
    """One fit, validate, test or predict, from its start record to its end. Times are seconds since 1970.

    Attributes:
        name: What the user's logger calls the run, if the log is not in that logger's folder.
        alive: Whether it still runs, or None if that cannot be told.
    """

    folder: str = ""
    job: str = ""
    process: str = ""
    name: str = ""
    author: ProcessIdentity = field(default_factory=ProcessIdentity)
    stage: str = "fit"
    resumed: bool = False
    diagnosing: bool = True
    world_size: int = 1
    first_step: int = 0
    last_step: int = 0
    first_time: float = 0.0
    last_time: float = 0.0
    ended: str = "unfinished"
    alive: bool | None = False
    error: str | None = None
    events: list[LoggedEvent] = field(default_factory=list)
    diagnoses: list[Diagnosis] | None = None
    series: Series = field(default_factory=Series)

    def note_write(self, step: int, wall_time: float) -> None:
        self.last_step = max(self.last_step, step)
        if wall_time < math.inf:
            self.last_time = max(self.last_time, wall_time)

    def since_last_point(self, device: str) -> list[tuple[float, float]]:
        """The interim readings that are the latest word on a stage that runs, or has died."""
        is_relevant = device == "host" and self.ended in ("unfinished", "crashed")
        return [each for each in self.series.interim if each[0] > self.series.points_time] if is_relevant else []

    def curve(self, tag: str) -> Curve:
        """A step's point covers the validation before it. Here what no step has followed is added too."""
        series, device = self.series, tag.removeprefix("memory/").partition("/")[0]
        curve = series.curves.get(tag, Curve())
        if tag != main_tag(device):
            return curve
        later: list[float] = []
        if (validation := series.last_validation(device)) and (not curve or curve.last[0] <= series.validations[-1][0]):
            last = validation if series.is_validating or not curve else curve
            later += [validation.first[1], validation.peak[1], last.last[1]]
        later += [level for _, level in self.since_last_point(device)]
        return curve.with_points([self.last_step] * len(later), later) if later else curve

    @property
    def phase(self) -> str | None:
        return self.series.phase if self.stage == "fit" else self.stage

    @property
    def state(self) -> str:
        """`ended`, told apart further."""
        if self.ended == "unfinished":
            return {True: "running", False: "killed", None: "silent"}[self.alive]
        if self.ended == "finished" and self.error:
            return "pruned"
        return "interrupted" if self.error == "KeyboardInterrupt" else self.ended

    @property
    def ending(self) -> str:
        step = "before its first step" if self.phase == SANITY_CHECK else f"after step {self.last_step:,}"
        phase = f" {'at' if self.phase == EPOCH_END else 'in'} {self.phase}" if self.phase else ""
        return {
            "running": f"is running{phase}, {step}",
            "killed": f"was killed{phase} {step}",
            "silent": f"fell silent{phase} {step} (it was killed, or is in a long step)",
            "crashed": f"crashed with {self.error or 'an error'}{phase * (self.phase != TRAINING)} {step}",
            "interrupted": f"was interrupted {step}",
            "stopped": f"was stopped by the guard {step}",
            "pruned": f"was pruned by its tuner {step}",
            "finished": f"finished {step}",
        }[self.state]
