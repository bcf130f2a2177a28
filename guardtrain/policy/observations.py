"""What goes into the decisions: a look at the run, or the result of an action."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from guardtrain.policy.arrangement import TOP, Arrangement
from guardtrain.policy.findings import Finding, HolderPath

Moment = Literal[
    "step", "validation_batch", "sanity_batch", "epoch_end", "validation_end", "before_stop", "run_end", "out_of_memory"
]
RecountReason = Literal["epoch_ended", "curve_is_flat"]


@dataclass(frozen=True)
class OtherLimit:
    """A second limit of a resource. Its fields mean what those of `Reading` do."""

    detected: float
    capacity: float
    scope: str
    sharers: int = 1
    is_own_limit: bool = False
    is_enforced: bool = True


@dataclass(frozen=True)
class StepsThatFit:
    """How many more steps a device's allocator has room for, if they go on as the last ones did.

    Attributes:
        least: The steps before an allocation may fail.
        most: The steps after which one is sure to have failed.
        gain: What each step keeps.
        before_validation_fails: The steps after which a validation run would fail, if that comes sooner.
    """

    least: int
    most: int
    gain: float
    before_validation_fails: int | None = None


@dataclass(frozen=True)
class Reading:
    """The state of one resource, in its own unit.

    Attributes:
        detected: The most that this process could have.
        explicit: The user's limit.
        capacity: The size of the scope that `detected` comes from.
        scope: The name of that scope.
        swing: What a step or a validation run needs on top of `level`, for a moment.
        sharers: The number of ranks that draw on the same limit.
        sharers_level: What the other such ranks hold themselves, without their workers, if that can be read.
        own: The part of `level` that this process is seen to hold, if other jobs' use shows in it too.
        peak: The highest level since the step before, or 0 if that was not seen.
        gathered: What the validation run that is under way has gained after its first batch.
        is_own_limit: Whether `detected` bounds this process alone.
        is_enforced: False if nothing is known to end a job that passes `detected`.
        other_limit: The tightest enforced limit, if `detected` is not one; or else an unenforced one that is passed.
        spilled: The part of `level` that spills have moved to disk. It counts against no limit.
        steps_that_fit: What a rehearsal on the resource's allocator has found, if there has been one.
    """

    level: float
    detected: float = math.inf
    explicit: float = math.inf
    capacity: float = math.inf
    scope: str = ""
    max_growth: float = math.inf
    swing: float = 0.0
    sharers: int = 1
    device: str = "cpu"
    own: float | None = None
    peak: float = 0.0
    is_own_limit: bool = False
    gathered: float = 0.0
    is_enforced: bool = True
    other_limit: OtherLimit | None = None
    spilled: float = 0.0
    steps_that_fit: StepsThatFit | None = None
    sharers_level: float | None = None

    @property
    def limit(self) -> float:
        """The `level` at which the tighter limit is reached."""
        return min(self.explicit, self.detected) + self.spilled

    @property
    def resident(self) -> float:
        """The part of `level` that is in memory."""
        return self.level - self.spilled

    @property
    def room(self) -> float:
        return self.limit - self.level

    @property
    def usable_room(self) -> float:
        """The room, less what the allocator will lose to rounding and to blocks that it cannot use."""
        fit = self.steps_that_fit
        return self.room if fit is None else min(self.room, self.swing + fit.least * fit.gain)

    @property
    def is_explicit(self) -> bool:
        """True if the user's limit is the tighter one."""
        return self.explicit <= self.detected and math.isfinite(self.explicit)

    @property
    def enforced(self) -> "Reading":
        """The reading under only the limits that end a job, the user's included. Nothing else is worth a stop."""
        return self if self.is_enforced else self._under_other_limit()

    @property
    def unenforced(self) -> "Reading | None":
        """The reading under a limit that nothing is known to enforce, or None unless that is the tightest of all."""
        reading = self._under_other_limit() if self.is_enforced else self
        return None if reading.is_enforced or reading.is_explicit else reading

    def _under_other_limit(self) -> "Reading":
        if self.other_limit is None:
            return self
        reading = replace(self, other_limit=None, **vars(self.other_limit))
        return replace(reading, sharers=1) if reading.is_explicit else reading  # the user's limit is for each rank


@dataclass(frozen=True)
class Schedule:
    """What lies ahead, in steps.

    Attributes:
        steps_to_go: The steps until the run's end. It is infinite if there is no end, and None if that is not known.
        steps_to_next_epoch: It is infinite if no epoch follows, and None if one follows at an unknown time.
        steps_to_validation: It is infinite if no validation run is in sight.
        has_stream_ended: Whether this step has turned out to be the last of an epoch with no length.
        shortfall: The part of a step that an epoch's last lacks, since it accumulates fewer batches.
    """

    steps_to_go: float | None
    steps_to_next_epoch: float | None
    steps_to_validation: float = math.inf
    has_stream_ended: bool = False
    shortfall: float = 0.0


@dataclass(frozen=True)
class ValidationProgress:
    """Where a fit's validation run is. `batches_to_go` is infinite if that is not known."""

    batches_run: int
    batches_to_go: float


@dataclass(frozen=True)
class Saving:
    """What a checkpoint would gain and cost.

    Attributes:
        unsaved_steps: The steps since the newest checkpoint, the user's included.
        needs: The host memory that a save takes. Until that `is_measured`, it is the most that a save might take.
        keeps: What the file itself takes of host memory.
        seconds: The time that a save takes.
        seconds_spent: The time that all saves have taken so far.
        seconds_run: The time that the run has taken so far.
    """

    unsaved_steps: float
    needs: float = 0.0
    is_measured: bool = False
    keeps: float = 0.0
    seconds: float = 0.0
    seconds_spent: float = 0.0
    seconds_run: float = 0.0


@dataclass(frozen=True)
class StepTime:
    """The time that a step takes, without compiling.

    Attributes:
        is_upper_bound: Whether every step compiled. Dynamo's clock misses some of its work.
    """

    seconds: float
    is_upper_bound: bool = False


@dataclass(frozen=True)
class LadderReading:
    """Where the job is on its ladder.

    Attributes:
        settled: Where finished trials and compile errors have put the job, on any rank.
        is_compiled: False on eager, and while the user has compiled nothing.
        failure: The compiler's error, if a rung has just failed and there is one below.
        failed_parts: The parts that failed to compile, if they are known.
        idle_steps: For how many steps the rung has compiled nothing, though it should have.
        graphs: The number of graphs that have been compiled in this run.
        parts: The submodules that can each have a rung of their own.
        step_time: The time of a step in this arrangement. It is only reported, and decides nothing.
    """

    arrangement: Arrangement = TOP
    settled: Arrangement = TOP
    is_compiled: bool = False
    can_change: bool = True
    failure: str | None = None
    failed_parts: tuple[str, ...] = ()
    idle_steps: int = 0
    graphs: int = 0
    parts: tuple[str, ...] = ()
    has_cuda_graphs: bool = False
    step_time: StepTime | None = None


@dataclass(frozen=True)
class AllocatorReading:
    """A device's allocator, in bytes.

    Attributes:
        resource: The resource that it allocates.
        stranded: What is free inside blocks that are partly in use.
        retries: The allocations of this run that had to free the cache first.
        pooled: What is free in private pools, where only their CUDA graphs can use it.
        resting: The level of its resource after the last step, or before the first.
        swing_an_element: The swing of the step that set the peak, for each element of its batch, or 0 if not known.
    """

    resource: str
    allocated: float
    reserved: float
    peak: float
    other: float
    stranded: float = 0.0
    retries: int = 0
    has_flex_attention: bool = False
    pooled: float = 0.0
    resting: float = 0.0
    swing_an_element: float = 0.0


@dataclass(frozen=True)
class FailedAllocation:
    """A request that a device's allocator could not meet, in bytes.

    Attributes:
        allocated: What was in use at that moment.
        unallocated: What the allocator had beside that, and could not give back.
        may_expand: Whether the allocator could have expandable segments, and has none.
        share_run: How much of the forward pass had run, if that is known.
        batch_size, batch_elements: The batch's first dimension if it has one, and the elements of its tensors.
        state_to_come: The gradients and the optimizer state that a first step has yet to make.
        is_in_update: Whether one of torch's optimizers asked, when the batch's activations were gone.
    """

    request: float
    allocated: float
    unallocated: float = 0.0
    may_expand: bool = False
    share_run: float | None = None
    batch_size: int | None = None
    batch_elements: int = 0
    state_to_come: float = 0.0
    is_in_update: bool = False


@dataclass(frozen=True)
class Diagnosed:
    """The end of a `Diagnose`.

    Attributes:
        findings: What grows. There are none if the growth has faded, or is only the first touch of older memory.
        allocated_rate: The gain a step in what was asked for and not freed.
    """

    findings: tuple[Finding, ...] = ()
    allocated_rate: float = 0.0


@dataclass(frozen=True)
class Observation:
    """A look at the run. Calm steps get none: their samples come with the next one.

    Attributes:
        readings: The reading of each resource. There are none if the run is only monitored.
        samples: Each resource's level after each step since the last observation.
        children: The host memory in child processes after each of those steps.
        checkpoint_bytes: The size of a checkpoint, which the user's own saves take in host memory.
        saving: What a checkpoint would gain and cost, or None if this run cannot save.
        diagnosed: The outcome of the running diagnosis, if it has just ended.
        exhausted: At ``"out_of_memory"``, the resource that ran out.
        failure: At ``"out_of_memory"``, the request that failed, if it was one to a device's allocator.
        can_follow: False once a fault has switched off following growths. Limits, releases and compile errors are
            seen to without that feature.
        can_diagnose, can_release: False once a fault has switched that feature off.
        can_recycle: Whether there are DataLoader workers that can be replaced now.
        can_spill: Whether what the program keeps may be moved to disk.
        seconds_a_step: The time of a step, for the words of a forecast. It decides nothing.
    """

    moment: Moment
    step: int
    readings: Mapping[str, Reading]
    samples: Mapping[str, tuple[float, ...]]
    schedule: Schedule
    ladder: LadderReading = field(default_factory=LadderReading)
    children: tuple[float, ...] = ()
    allocator: AllocatorReading | None = None
    checkpoint_bytes: float = 0.0
    saving: Saving | None = None
    validation: ValidationProgress | None = None
    diagnosed: Diagnosed | None = None
    exhausted: str | None = None
    failure: FailedAllocation | None = None
    can_follow: bool = True
    can_diagnose: bool = True
    can_release: bool = True
    can_recycle: bool = False
    can_spill: bool = False
    seconds_a_step: float | None = None

    @property
    def is_last(self) -> bool:
        return self.moment == "run_end"


@dataclass(frozen=True)
class Measured:
    """What has been asked for and not freed. Holes in the heap cannot hide a gain in it."""

    resource: str
    allocated: float


@dataclass(frozen=True)
class Recounted:
    """What each holder has gained since its diagnosis. A gain is None if the census did not reach that holder."""

    resource: str
    reason: RecountReason
    gains: tuple[tuple[HolderPath, float | None], ...]


@dataclass(frozen=True)
class GarbageCounted:
    """What a collection freed, and the release that would do so again. Both are empty if it freed too little."""

    freed: float = 0.0
    release: str | None = None


@dataclass(frozen=True)
class Released:
    """The resource after a release.

    Attributes:
        seconds: The CPU time that the release took.
        seconds_since: The time since the last release of its kind.
    """

    resource: str
    release: str
    reading: Reading
    seconds: float = 0.0
    seconds_since: float = math.inf


@dataclass(frozen=True)
class Recycled:
    """The host with new workers, and whether they resume the random streams of the old workers."""

    reading: Reading
    keeps_streams: bool = False


@dataclass(frozen=True)
class SpillOutcome:
    """What a spill has done.

    Attributes:
        moved: Each holder with the bytes that were moved from it, the largest first.
        stayed: The bytes that were found and could not be moved.
        searched: The holders in which it looked.
        disk_spare: The bytes that the disk may still take.
        failure: Why nothing more can be moved, if that is so.
        address_line: The place in the user's code because of which small buffers have to stay, if there is one.
    """

    moved: tuple[tuple[HolderPath, float], ...] = ()
    stayed: float = 0.0
    searched: tuple[HolderPath, ...] = ()
    seconds: float = 0.0
    folder: str = ""
    disk_spare: float = 0.0
    failure: str | None = None
    address_line: str | None = None


@dataclass(frozen=True)
class Spilled:
    """The host after a spill."""

    reading: Reading
    outcome: SpillOutcome


Result = Measured | Recounted | GarbageCounted | Released | Recycled | Spilled
