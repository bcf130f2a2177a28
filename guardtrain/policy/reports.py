"""What the decisions have to tell, as data. guardtrain/engine/words.py puts each into words."""

from dataclasses import dataclass
from typing import Literal

from guardtrain.policy.arrangement import NamedRung
from guardtrain.policy.findings import Finding
from guardtrain.policy.observations import Reading, SpillOutcome, StepTime

Verdict = Literal["leak", "unconfirmed"]
WithdrawalReason = Literal["levelled_off", "epoch_ended", "curve_is_flat", "corrected"]
RestoreReason = Literal["cleared", "no_rung_left", "fault"]


@dataclass(frozen=True)
class Account:
    """One finding, with how far its growth has come and where it is heading.

    Attributes:
        grown: What the whole resource has gained. If `is_one_of_several`, a good part of that is not this finding's.
        steps_left: The steps until the limit. It is infinite if the growth is cured, or has a bound that fits.
    """

    resource: str
    reading: Reading
    finding: Finding
    grown: float
    first_step: int
    steps_left: float
    is_bounded: bool
    is_one_of_several: bool = False


class Report:
    """An action that only tells something."""


@dataclass(frozen=True)
class Growing(Report):
    """A diagnosis has a new finding, which may or may not be a leak."""

    account: Account


@dataclass(frozen=True)
class Leaking(Report):
    """A finding has a verdict. It `was_unconfirmed` if an earlier card gave it that verdict."""

    account: Account
    verdict: Verdict
    was_unconfirmed: bool = False


@dataclass(frozen=True)
class TooBig(Report):
    """What is gathered until the end of an epoch or a stage will not fit until then.

    Attributes:
        held: What the holder has now.
        needs: What it will have in the end, or None if the epoch has no known length.
        room: What the limit leaves for it, `held` included.
        steps_to_end: The steps until the epoch or the stage ends, if that is known.
    """

    account: Account
    held: float
    needs: float | None
    room: float
    steps_to_end: float | None


@dataclass(frozen=True)
class Withdrawn(Report):
    """The verdict on a finding no longer holds."""

    account: Account
    reason: WithdrawalReason


@dataclass(frozen=True)
class KeptInCheck(Report):
    """A release is repeated from now on. There is no `account` if it only tidies up after a change of rung."""

    release: str
    account: Account | None


@dataclass(frozen=True)
class WorkersRecycled(Report):
    """The DataLoader workers have been replaced. `reading` is the host's with the new workers."""

    reading: Reading
    given_back: float
    account: Account
    keeps_streams: bool
    is_first: bool


@dataclass(frozen=True)
class MovedToDisk(Report):
    """A holder has been spilled for the first time. `reading` is the host's afterwards.

    Attributes:
        rate, to_go: The gain a step and the steps that it may go on for. In a validation run, these are batches.
        gathered: What the validation run has gained, if the spill was in one.
    """

    reading: Reading
    outcome: SpillOutcome
    rate: float
    to_go: float
    gathered: float | None
    account: Account | None


@dataclass(frozen=True)
class CannotSpill(Report):
    """A spill has failed, or has had to leave most of what it found."""

    outcome: SpillOutcome


@dataclass(frozen=True)
class ReleaseLapsed(Report):
    """A release no longer gives memory back, and is not repeated."""

    release: str


@dataclass(frozen=True)
class TryingRung(Report):
    """A trial goes down from `rung` to `lower_rung`."""

    account: Account
    rung: tuple[NamedRung, ...]
    lower_rung: tuple[NamedRung, ...]
    is_first: bool


@dataclass(frozen=True)
class TryingFewerParts(Report):
    """The growth has ended on `sound_rung`, and a part goes back up, to see whether that part has to be so low."""

    account: Account
    sound_rung: tuple[NamedRung, ...]
    rung: tuple[NamedRung, ...]


@dataclass(frozen=True)
class RungFigures:
    """The gain a step in one arrangement, and the time of a step there."""

    rung: tuple[NamedRung, ...]
    rate: float
    step_time: StepTime | None


@dataclass(frozen=True)
class CuredByRung(Report):
    """The job stays where its finding's `cure` says.

    Attributes:
        share_left: How much of the growth continues there, or None if it has ended.
        figures: The figures of each arrangement that was measured. The arrangement in which it grew comes first.
        step_time: The time of a step where the job stays.
    """

    account: Account
    share_left: float | None
    figures: tuple[RungFigures, ...]
    step_time: StepTime | None


@dataclass(frozen=True)
class RungRestored(Report):
    """A trial has ended with no cure, and the job goes back to `restored_rung`."""

    account: Account
    rung: tuple[NamedRung, ...]
    restored_rung: tuple[NamedRung, ...]
    reason: RestoreReason


@dataclass(frozen=True)
class CompileFailed(Report):
    """A rung has failed to compile, and the job goes down to `lower_rung`."""

    rung: NamedRung
    lower_rung: tuple[NamedRung, ...]
    error: str


@dataclass(frozen=True)
class NothingCompiled(Report):
    """A rung that should compile has compiled nothing."""

    rung: str


@dataclass(frozen=True)
class NoRoomForEager(Report):
    """Compilation is suspected, but the device has no room to try eager."""


@dataclass(frozen=True)
class Fragmented(Report):
    """Allocations on a device keep failing at first, though much of its cache is free."""

    account: Account
    retries: int
