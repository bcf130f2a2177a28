"""What comes out of the decisions. An action that has a result gets it within the same step, unless it fails."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from guardtrain.policy.arrangement import Arrangement
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.observations import FailedAllocation, Reading, RecountReason
from guardtrain.policy.reports import Account, Report


@dataclass(frozen=True)
class Diagnose:
    """Explain a gain of `rate` a step and `total` so far. That takes steps, and ends in `Observation.diagnosed`.

    Attributes:
        interval: The steps in which the gain surely shows.
        since_step: A step at which the growth was under way.
        has_whole_cycles: Whether `interval` is a whole number of epochs or validation runs.
    """

    resource: str
    rate: float
    total: float
    interval: int
    since_step: int
    is_compiled: bool
    has_whole_cycles: bool = False


@dataclass(frozen=True)
class Measure:
    """Read how much of a resource has been asked for and not freed. The result is `Measured`."""

    resource: str


@dataclass(frozen=True)
class Recount:
    """Take another census of the last diagnosis's holders. The result is `Recounted`."""

    resource: str
    reason: RecountReason
    paths: tuple[HolderPath, ...]


@dataclass(frozen=True)
class ClearGarbage:
    """Collect garbage, so that a later `CountGarbage` sees only what was made since."""


@dataclass(frozen=True)
class CountGarbage:
    """Collect garbage, and tell whether that freed `enough`. The result is `GarbageCounted`."""

    resource: str
    enough: float


@dataclass(frozen=True)
class Release:
    """Apply the release of that name, to give memory back. The result is `Released`."""

    resource: str
    release: str
    is_first: bool


@dataclass(frozen=True)
class Recycle:
    """Replace the DataLoader workers. The result is `Recycled`."""


@dataclass(frozen=True)
class Spill:
    """Move the tensors and arrays of these holders to disk. The result is `Spilled`.

    Attributes:
        grown: What the host has gained since the last spill.
        expected: How much of that is expected to move. With much less, the search goes further.
        may_search: Whether it may then go on to other holders.
        room: The memory that is left, of which a spill takes some for each object.
        only_if_small: Whether to move nothing unless the buffers are small.
    """

    paths: tuple[HolderPath, ...]
    grown: float
    expected: float
    may_search: bool
    room: float = math.inf
    only_if_small: bool = False


@dataclass(frozen=True)
class SetRung:
    """Request an arrangement. Each part goes to the lowest rung that any rank requests. Checkpoints keep `settled`."""

    wanted: Arrangement
    settled: Arrangement


@dataclass(frozen=True)
class StopReason:
    """A limit that is passed, or about to be reached.

    Attributes:
        level: What is compared with the limit. Nothing that is spilled is part of it.
        rate: The gain a step, or a batch if it `is_in_validation`. None if the limit is passed already, which
            only the user's or an unenforced one can be.
        can_save: Whether a checkpoint may still fit.
        leap, save_bytes: The leap that is due, or the room that a checkpoint needs, if that is what decides.
        unusable: The part of the room that the resource's allocator cannot use.
    """

    resource: str
    reading: Reading
    level: float
    rate: float | None
    can_save: bool
    leap: float | None = None
    save_bytes: float | None = None
    unusable: float = 0.0
    is_at_start: bool = False
    is_in_validation: bool = False


@dataclass(frozen=True)
class Stop:
    """Ask every rank to save and stop."""

    reason: StopReason


@dataclass(frozen=True)
class CancelStop:
    """Take back a `Stop`, since the room came back before it was carried out."""


@dataclass(frozen=True)
class Checkpoint:
    """Ask every rank to save and keep running. The save `is_needed` if the limit may come before the next chance."""

    resource: str
    reading: Reading
    is_needed: bool


@dataclass(frozen=True)
class NoteCheckpointFolders:
    """Note in the guard's folder where the user's own checkpoints are, since the job may be killed."""


@dataclass(frozen=True)
class WarnOfLimit:
    """Tell of a limit where the run may not be stopped."""

    reason: StopReason


@dataclass(frozen=True)
class StepNeed:
    """An estimate of what a step whose allocation failed would have taken of a device.

    Attributes:
        resting: What was there as the step began.
        fixed: That, and what a first step adds for good. No batch size changes it.
        swing: What the step takes on top.
        outside: The part of `fixed` that is outside the allocator, or free in the pools of CUDA graphs.
        limit: The most that the process can have.
        batch_size: A batch size that should fit. It is 0 if none does, and None if the batch has no size.
    """

    failure: FailedAllocation
    resting: float
    fixed: float
    swing: float
    outside: float
    limit: float
    batch_size: int | None

    @property
    def total(self) -> float:
        return self.fixed + self.swing


Culprit = Literal["leak", "validation", "fragmentation", "oversized"]


@dataclass(frozen=True)
class ExplainOutOfMemory:
    """Tell why an allocation failed.

    Attributes:
        history: A few earlier levels, each after how many steps ago it was.
        grown: What a leak or a validation run holds.
        has_filled_it: Whether `grown` is more than the room that was left.
        need: What the step would have taken, if the size of the failed request is known.
    """

    resource: str
    reading: Reading
    culprit: Culprit
    history: tuple[tuple[int, float], ...]
    rate: float = 0.0
    grown: float = 0.0
    has_filled_it: bool = True
    account: Account | None = None
    need: StepNeed | None = None


Look = Diagnose | Measure | Recount | ClearGarbage | CountGarbage
AtLimit = Checkpoint | NoteCheckpointFolders | Stop | CancelStop | WarnOfLimit
Action = Look | Release | Recycle | Spill | SetRung | AtLimit | ExplainOutOfMemory | Report
Actions = Iterator[Action]
