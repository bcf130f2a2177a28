"""What the decisions have to tell, as data. guardtrain/messages.py puts each into words."""

from dataclasses import dataclass
from typing import Literal

from guardtrain.findings import Finding
from guardtrain.policy.observations import Reading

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
    rung: str
    lower_rung: str
    is_first: bool


@dataclass(frozen=True)
class CuredByRung(Report):
    """`share_left` of the growth goes on on that rung, or None if it has ended."""

    account: Account
    rung: str
    share_left: float | None


@dataclass(frozen=True)
class RungRestored(Report):
    account: Account
    rung: str
    restored_rung: str
    reason: RestoreReason


@dataclass(frozen=True)
class CompileFailed(Report):
    rung: str
    lower_rung: str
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
