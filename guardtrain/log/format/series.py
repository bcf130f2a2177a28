"""What the log has of one rank in one stage: its curves, phases, weighings and forecast. Sizes are in MiB."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import msgspec
from numpy.typing import ArrayLike

from guardtrain.log.format.curves import HIGHEST_STEP, MOST_POINTS, VALIDATION, Curve, devices, main_tag

# The phases of a fit.
TRAINING = "training"
EPOCH_END = "the end of an epoch"
VALIDATING = "validation"
SANITY_CHECK = "the sanity check"

ANY_DEVICE = "*"  # stands in a relayed tag for rank 0's kind of device

# The bounds are checked as a record is read.
Count = Annotated[int, msgspec.Meta(ge=0, le=HIGHEST_STEP)]
Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Holding(msgspec.Struct, array_like=True):
    """The size of a named holder, and its gain a step."""

    size: Finite
    rate: Finite


class Weighing(NamedTuple):
    """What the host's or a device's memory consists of at a step.

    Attributes:
        sizes: The size of the parameters, the gradients and so on, by name.
        holders: The holders that grow, by path.
        batches: The validation batches so far, if it was taken between this step and the next.
    """

    step: int
    sizes: dict[str, float]
    holders: dict[str, Holding]
    batches: int | None = None


class InterimReading(NamedTuple):
    """A reading of the host's memory, taken when no step or validation batch had come for a while."""

    time: float
    used: float


class ForecastTerms(NamedTuple):
    """What the curve of the steps left is about.

    Attributes:
        device: ``"host"`` or the kind of device whose memory runs out, or None for another resource.
        limit: The words for that other resource's limit.
        last_step: The step at which the run is due to end, if that is known.
    """

    device: str | None
    limit: str | None = None
    seconds_a_step: float | None = None
    last_step: int | None = None


@dataclass
class Series:
    """The data that grows with the length of a stage, which is read only when it is asked for.

    Attributes:
        curves: The curves, by tag.
        points_time: When the last step or validation batch was logged.
        phase: The last phase of a fit, if the log tells of phases.
        epochs: The last step of each epoch.
        validations: For each validation run, the step that it follows and the validation batches before it.
        resting: The step of the last epoch's end or validation run, and the levels that it left, by tag.
        rungs: Each label, with the step from which it holds.
        forecast: What was last being forecast, if anything was.
        host_scope: The words for the shared limit from which the host's limit is derived, if it is.
        weighings: The weighings of ``"host"`` and of each kind of device.
        relayed: What each other rank has sent.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
    points_time: float = 0.0
    interim: list[InterimReading] = field(default_factory=list)
    phase: str | None = None
    epochs: list[int] = field(default_factory=list)
    validations: list[tuple[int, int]] = field(default_factory=list)
    resting: tuple[int, dict[str, float]] | None = None
    rungs: list[tuple[int, str]] = field(default_factory=list)
    forecast: ForecastTerms | None = None
    host_scope: str | None = None
    weighings: dict[str, list[Weighing]] = field(default_factory=dict)
    relayed: dict[int, "RelayedSeries"] = field(default_factory=dict)

    def add_points(self, tag: str, steps: ArrayLike, values: ArrayLike, most_points: int = MOST_POINTS) -> None:
        """Extend the curve with that tag. A curve is not kept until it has a sound point."""
        curve = self.curves.get(tag, Curve(most_points))
        curve.extend(steps, values)
        if curve:
            self.curves[tag] = curve

    def last_validation(self, device: str) -> Curve:
        """Return the main curve of the last validation run, by batch."""
        curve = self.curves.get(VALIDATION + main_tag(device))
        if not (curve and self.validations):
            return Curve()
        _, first_batch = self.validations[-1]
        return curve.between(first_batch, curve.last.step)

    @property
    def is_validating(self) -> bool:
        return self.phase in (VALIDATING, SANITY_CHECK)

    def is_validating_after(self, step: int) -> bool:
        """Tell whether the last validation run follows that step, and has not ended."""
        return self.is_validating and any(after >= step for after, _ in self.validations[-1:])

    def relayed_by(self, rank: int) -> "RelayedSeries":
        """Return what takes that rank's points and records."""
        if rank not in self.relayed:
            self.relayed[rank] = RelayedSeries()
        return self.relayed[rank]


class RelayedSeries:
    """The series of a rank other than 0. Its points come a few at a time, so they wait in lists until needed."""

    def __init__(self) -> None:
        self.series = Series()
        self._waiting: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def add_points(self, tag: str, points: Iterable[tuple[int, float]]) -> None:
        """Keep points for the curve with that tag."""
        self._waiting[tag] += points

    def complete(self, of_rank_0: Series, last_step: int) -> Series:
        """Return the series with all its points. Its phase is rank 0's, unless it has told of a validation since."""
        _, device, *_ = [*devices(of_rank_0.curves), "device"]
        for tag, points in self._waiting.items():
            steps = [step for step, _ in points]
            values = [value for _, value in points]
            self.series.add_points(tag.replace(ANY_DEVICE, device), steps, values)
        self._waiting.clear()
        return (
            self.series if self.series.is_validating_after(last_step) else replace(self.series, phase=of_rank_0.phase)
        )
