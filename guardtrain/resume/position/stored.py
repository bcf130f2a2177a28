"""A fit's position as a checkpoint has it. docs/reference/formats.md describes the format.

The names of the fields are the stored keys.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import msgspec

from guardtrain.resume.position.generators import Encoded

POSITION_FORMAT = 1

EpochSums = dict[str, dict[str, Any]]  # what `self.log` has added up in this epoch, by its key
Next = Literal["batch", "validation", "step_end", "epoch_end", "epoch"]


@dataclass(frozen=True)
class Place:
    """The point of the training loop at which a fit resumes. It is the same on every rank.

    Attributes:
        next: What the loop does next. ``"validation"`` means a validation run if one is due, and then the step's end.
            At ``"epoch_end"``, the hooks of the epoch's end have run already.
        epoch: How many epochs are over.
        batches: How many batches of this epoch are done.
        total_batches: How many batches of all epochs are done.
        steps: The value on the loggers' x-axis.
        is_last: Whether the epoch has no further batch.
        loaded_at: The epoch in which the loaders were made.
        monitored: The metrics that a scheduler is waiting for.
    """

    next: Next
    epoch: int
    batches: int
    total_batches: int
    steps: int
    is_last: bool
    loaded_at: int
    monitored: dict[str, float]

    @property
    def is_between_epochs(self) -> bool:
        return self.next in ("epoch", "epoch_end")


@dataclass(frozen=True)
class StoredPass:
    """What it takes to replay one loader's pass through its data.

    Attributes:
        given: How many batches the pass had given.
        first: A digest of its first batch or of that batch's indices, if it is known. Compare it with `differ`.
        last: Such a digest of the last batch that it had given.
        is_repeat: Whether the loader had run out in this epoch, and begun again.
        at_start: The generators' states as the pass began.
        at_first: Their states just before its first batch. It is empty if the loader has workers.
        at_workers: Their states as its persistent workers were started. It is empty unless an earlier pass did that.
        workers: The states of each worker's own generators, or None if they were not kept.
    """

    given: int
    first: str | None
    last: str | None
    is_repeat: bool
    at_start: Encoded
    at_first: Encoded
    at_workers: Encoded
    workers: list[Encoded] | None


@dataclass(frozen=True)
class RankPosition:
    """Where one rank is in its data and its generators.

    Attributes:
        sizes: Each loader's `TrackedLoader.size`, or None for a loader that keeps its own state.
        passes: Each loader's pass, or None where there is none to replay.
        selection: A digest of the indices that pick the loaders' samples, as those of a `Subset` do.
        taken: How many batches the epoch has taken from the loaders.
        states: The generators' states with which the fit resumes.
        at_loading: Their states as the loaders were made.
        at_prefetch: Their states as Lightning fetched a stream's next batch ahead. It is empty if it did not.
        is_exact: Whether `states` are those of the place, and not of a later moment in an unfinished step.
        waiting_validators: The indices of the validation loaders whose persistent workers are running.
    """

    sizes: list[list[Any] | None]  # A stored count of workers may be a NumPy integer.
    passes: list[StoredPass | None]
    selection: str
    taken: int
    states: Encoded
    at_loading: Encoded
    at_prefetch: Encoded
    is_exact: bool
    waiting_validators: list[int]
    sums: EpochSums


@dataclass(frozen=True)
class Position:
    """Where a whole fit is.

    Attributes:
        ranks: Each rank's position, or None for a rank that took no part in the save.
        is_guards: Whether the checkpoint is the guard's own, and not the user's.
    """

    place: Place
    ranks: list[RankPosition | None]
    is_guards: bool


def as_plain_data(position: Position | RankPosition) -> dict[str, Any]:
    """Return what `read_position` or `read_rank` takes."""
    if isinstance(position, Position):
        return {"format": POSITION_FORMAT, **asdict(position)}
    return asdict(position)


def read_position(stored: Any) -> Position:
    """Rebuild a position from plain data. Unknown keys are ignored.

    Raises:
        ValueError: If it cannot be used. The text continues "the checkpoint's position".
    """
    version = stored.get("format") if isinstance(stored, dict) else None
    if version != POSITION_FORMAT:
        raise ValueError(f"has the unknown format {version!r:.40}")
    try:
        position = msgspec.convert(stored, Position)
    except msgspec.ValidationError as error:
        raise ValueError(f"is malformed ({error!s:.80})") from None
    if not any(position.ranks):
        raise ValueError("is malformed (it has no rank)")
    return position


def read_rank(stored: Any) -> RankPosition:
    """Rebuild the position that another rank has sent as plain data."""
    return msgspec.convert(stored, RankPosition)
