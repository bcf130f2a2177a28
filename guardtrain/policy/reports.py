"""What the decisions have to tell, as data. guardtrain/engine/words.py puts each into words."""

from dataclasses import dataclass
from typing import Literal

from guardtrain.policy.arrangement import NamedRung
from guardtrain.policy.findings import Finding
from guardtrain.policy.observations import Reading, StepTime

Verdict = Literal["leak", "unconfirmed"]
WithdrawalReason = Literal["levelled_off", "epoch_ended", "curve_is_flat", "corrected"]
RestoreReason = Literal["cleared", "no_rung_left", "fault"]


@dataclass(frozen=True)
class Account:
    """One finding, with how far its growth has come and where it is heading.

    Attributes:
        steps_left: Until the limit; infinite if it is cured, or bounded and fits.
    """

    resource: str
    reading: Reading
    finding: Finding
    grown: float
    first_step: int
    steps_left: float
    is_bounded: bool


class Report:
    """An action that only tells something."""


@dataclass(frozen=True)
class Growing(Report):
    account: Account


@dataclass(frozen=True)
class Leaking(Report):
    """`was_unconfirmed` if an earlier card said so of the same finding."""

    account: Account
    verdict: Verdict
    was_unconfirmed: bool = False


@dataclass(frozen=True)
class Withdrawn(Report):
    account: Account
    reason: WithdrawalReason


@dataclass(frozen=True)
class KeptInCheck(Report):
    """A release is repeated from now on. There is no `account` if it only tidies up after a change of rung."""

    release: str
    account: Account | None


@dataclass(frozen=True)
class WorkersRecycled(Report):
    """`reading` is the host's with the new ones."""

    reading: Reading
    given_back: float
    account: Account
    keeps_streams: bool
    is_first: bool


@dataclass(frozen=True)
class ReleaseLapsed(Report):
    release: str


@dataclass(frozen=True)
class TryingRung(Report):
    account: Account
    rung: tuple[NamedRung, ...]
    lower_rung: tuple[NamedRung, ...]
    is_first: bool


@dataclass(frozen=True)
class TryingFewerParts(Report):
    """It has ended on `sound_rung`, and a part goes back up, to see whether that one has to be there."""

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
        share_left: How much of the growth goes on there, or None if it has ended.
        figures: Of each arrangement that was measured, the one in which it grew first.
        step_time: Where it stays.
    """

    account: Account
    share_left: float | None
    figures: tuple[RungFigures, ...]
    step_time: StepTime | None


@dataclass(frozen=True)
class RungRestored(Report):
    account: Account
    rung: tuple[NamedRung, ...]
    restored_rung: tuple[NamedRung, ...]
    reason: RestoreReason


@dataclass(frozen=True)
class CompileFailed(Report):
    rung: NamedRung
    lower_rung: tuple[NamedRung, ...]
    error: str


@dataclass(frozen=True)
class NothingCompiled(Report):
    rung: str


@dataclass(frozen=True)
class NoRoomForEager(Report):
    pass


@dataclass(frozen=True)
class Fragmented(Report):
    account: Account
    retries: int
