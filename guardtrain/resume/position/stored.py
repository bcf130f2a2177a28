"""A fit's position as a checkpoint has it. docs/reference/formats.md describes the format."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from guardtrain.resume.position.generators import Encoded

POSITION_FORMAT = 1

EpochSums = dict[str, dict[str, Any]]  # what `self.log` has added up in this epoch, by its key
Next = Literal["batch", "validation", "step_end", "epoch_end", "epoch"]


@dataclass(frozen=True)
class Place:
    """Where a resume takes up the loop. It is the same on every rank.

    Attributes:
        next: ``"validation"`` is one that may be due, and then the step's end. At ``"epoch_end"``, its hooks have run.
        epoch: The epochs that are over.
        batches, total_batches: Those that are done: of this epoch, and of all.
        steps: On the loggers' x-axis.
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
    """One loader's pass through its data, which is replayed from the generators' states as it began.

    Attributes:
        given: The batches that it had given.
        first, last: Digests of two of them, or of their indices. None if not known. Compare them with `differ`.
        is_repeat: Whether the loader had run out in this epoch, and begun again.
        at_workers: The states as its persistent workers were started, if that was for an earlier pass.
        at_first: Those at its first batch, before which a sampler may draw.
        workers: Each worker's own, or None if they were not kept.
    """

    given: int
    first: str | None
    last: str | None
    is_repeat: bool
    at_start: Encoded
    at_first: Encoded = field(default_factory=dict)
    at_workers: Encoded = field(default_factory=dict)
    workers: list[Encoded] | None = None


@dataclass(frozen=True)
class RankPosition:
    """One rank's data and generators.

    Attributes:
        sizes: What each loader's passes depend on, or None for one that keeps its own state.
        passes: Each loader's, or None where there is none to replay.
        selection: A digest of the indices of their `Subset`s.
        taken: The batches that the epoch has taken from them.
        at_loading: The generators' states as the loaders were made.
        at_prefetch: Those as Lightning fetched a stream's next batch ahead.
        is_exact: Whether `states` are those of the place, and not of a later moment in an unfinished step.
        waiting_validators: Which validation loaders have persistent workers.
    """

    sizes: list[list[int | None] | None]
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
    """`ranks` has None for each that took no part in the save."""

    place: Place
    ranks: list[RankPosition | None]
    is_guards: bool


def as_plain_data(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(as_plain_data, value))
    if not hasattr(value, "__dataclass_fields__"):
        return value
    version = {"format": POSITION_FORMAT} if isinstance(value, Position) else {}
    return version | {each.name: as_plain_data(getattr(value, each.name)) for each in fields(value)}


def read_position(stored: Any) -> Position:
    """Raises:
    ValueError: Saying what it has that cannot be used.
    """
    version = stored.get("format") if isinstance(stored, dict) else None
    if version != POSITION_FORMAT:
        raise ValueError(f"has the unknown format {version!r:.40}")
    try:
        ranks = [each and read_rank(each) for each in stored["ranks"]]
        place = _built(Place, stored["place"])
        counts = (place.epoch, place.batches, place.total_batches, place.steps, place.loaded_at)
        if not any(ranks) or not all(type(each) is int for each in counts):
            raise TypeError("it has no rank, or a count that is no integer")
        return Position(place, ranks, stored["is_guards"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"is malformed ({error!r:.80})") from None


def read_rank(stored: Any) -> RankPosition:
    passes = [each and _built(StoredPass, each) for each in stored["passes"]]
    position: RankPosition = _built(RankPosition, {**stored, "passes": passes})
    return position


def _built(kind: Any, stored: Any) -> Any:
    return kind(**{each.name: stored[each.name] for each in fields(kind)})
