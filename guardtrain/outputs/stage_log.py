"""What the log has of one stage."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import ArrayLike

from guardtrain.events import Diagnosis
from guardtrain.outputs.curves import MOST_POINTS, VALIDATION, Curve, main_tag
from guardtrain.outputs.liveness import Author
from guardtrain.outputs.logged_event import LoggedEvent

ENDINGS = ("finished", "stopped", "crashed", "unfinished")
PRUNED = "TrialPruned"  # Optuna's exception
TRAINING = "training"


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
        phase: Of a fit, as last written. None in a log of 0.1.0.
        epochs: The last step of each epoch.
        validations: For each validation run, the step that it follows and the validation batches before it.
        rungs: The step from which each label holds.
        forecast_on: The kind of device whose limit was last being forecast, if any was.
        snapshots: By ``"host"`` or kind of device.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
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

    def curve(self, tag: str) -> Curve:
        """A step's point covers the validation before it. Here the one that no step has followed is added too."""
        curve, device = self.curves.get(tag, Curve()), tag.removeprefix("memory/").partition("/")[0]
        if tag == main_tag(device) and (validation := self.last_validation(device)):
            step, peak = self.validations[-1][0], validation.peak[1]
            if not curve or (curve.last[0] <= step and curve.last[1] < peak):
                last = curve if curve and self.phase == TRAINING else validation
                return curve.with_points([step, step], [peak, last.last[1]])
        return curve

    def rank_curve(self, rank: int, device: str, *, of_limit: bool = False) -> Curve:
        name = ("host" if device == "host" else "device") + "_limit" * of_limit
        rows = [each for each in self.ranks.get(rank, ()) if getattr(each, name)]
        return Curve.of([each.step for each in rows], [getattr(each, name) for each in rows])


@dataclass(eq=False)
class StageLog:
    """One fit, validate, test or predict, from its start record to its end. Times are seconds since 1970.

    Attributes:
        alive: Whether it still runs, or None if that cannot be told.
    """

    folder: str = ""
    job: str = ""
    process: str = ""
    author: Author = field(default_factory=Author)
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
        step, phase = f"step {self.last_step:,}", f" in {self.phase}" if self.phase else ""
        return {
            "running": f"is running{phase}, after {step}",
            "killed": f"was killed{phase} after {step}",
            "silent": f"fell silent{phase} after {step} (it was killed, or is in a long step)",
            "crashed": f"crashed with {self.error or 'an error'}{phase * (self.phase != TRAINING)} after {step}",
            "interrupted": f"was interrupted after {step}",
            "stopped": f"was stopped by the guard after {step}",
            "pruned": f"was pruned by its tuner after {step}",
            "finished": f"finished after {step}",
        }[self.state]
