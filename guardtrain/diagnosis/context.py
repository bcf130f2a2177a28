"""What a diagnosis is asked, and what its probes have gathered so far."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from guardtrain.compiling.parts import Parts
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.live_tensors import TensorCount
from guardtrain.diagnosis.census.unreached import ContainerLengths
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.compile_meter import CompileMeter
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.wrapped_calls import WrappedCalls
from guardtrain.policy.actions import Diagnose
from guardtrain.policy.findings import Finding
from guardtrain.sensing.resources.spec import Level, ResourceSpec

TRACED_STEPS = 4  # a store on every step is then seen more than once, and a gain can be told from a varying size

# What a probe that takes steps returns. It yields to wait for a step, and returns whether the diagnosis is complete.
Steps = Generator[None, None, bool]


WORTH_EXPLAINING_SHARE = 0.4  # of a gain; a smaller share is within the error of a census's estimates
UNTOUCHED_RATIO = 1.5  # what gains more than this times the growth has pages that are never touched
_KERNEL_CACHE_SHAPES = 4  # more batch shapes than this, and a cache of kernels may be filling


class Gauge(NamedTuple):
    """The ways to read the resource under diagnosis.

    Attributes:
        each_step: Gives the level as the last step left it, which costs nothing.
        exact: Takes an exact reading now.
        allocated: Gives what this process has asked for and not freed.
        requested: Gives `allocated` without the rounding of each block.
    """

    each_step: Callable[[], float]
    exact: Callable[[], Level]
    allocated: Callable[[], float]
    requested: Callable[[], float]


@dataclass(frozen=True, kw_only=True)
class Interval:
    """What changed between the first two censuses.

    Attributes:
        steps: The steps that the gain belongs to: if it comes in stairs, a whole period for each jump.
        period: The steps from one such jump to the next, or 1.
        before: The exact reading at the start.
        after: The exact reading at the end.
        census: The second census.
        holders: The paths that hold more in the second census, most first.
        children: The gain in child processes.
        whole: The gain in child processes and in this process together.
        own: This process's gain, less that of gradients and optimizer state.
        gain: The share of `own` that holders could account for.
        is_free_heap: Whether little of `own` is allocated.
        python_blocks: The gain in the number of Python's small objects.
        pools: The address ranges of libraries' own allocators, if most of `own` is in those.
        keeps_recompiling: Whether dynamo has built graph after graph since the growth began.
        compiling_share: The share of the allocated gain that came with compilations, or None if that is not known.
    """

    steps: int
    period: int
    before: Level
    after: Level
    census: Census
    holders: list[Holder]
    children: float
    whole: float
    own: float
    gain: float
    is_free_heap: bool
    python_blocks: int
    pools: list[range]
    keeps_recompiling: bool
    compiling_share: float | None

    @property
    def rate(self) -> float:
        """The gain a step that the diagnosis has to explain."""
        return self.gain / self.steps


class Baseline(NamedTuple):
    """A census with which a later one can be compared, and whether that has to be a wide one."""

    census: Census
    is_wide: bool


@dataclass(frozen=True)
class WideSearch:
    """The start of a wider search, which several probes conclude after one wait.

    Attributes:
        collectives: The number of collectives that nothing had waited for.
    """

    census: Census
    tensors: TensorCount
    lengths: ContainerLengths
    collectives: int


@dataclass
class DiagnosisContext:
    """The state that the probes of one diagnosis share.

    Attributes:
        graphs_before: How many graphs had been compiled when the growth began.
        parts: The compiled parts, if some of them may step down alone.
        has_cuda_graphs: Whether the compiled code runs as CUDA graphs.
        meter: What reads around compilations and compiled calls, if anything is compiled.
        wrapped_calls: What the wrappers call that dynamo has compiled during the diagnosis.
        earlier_in_workers: What an earlier diagnosis has named in the DataLoader workers.
        findings: What the probes have found so far.
        shapes: The hashes of the batch shapes that were seen during the diagnosis.
        interval: The first probe's measurement, which all later ones rely on.
        allocated_rate: The gain a step in what is allocated.
        baseline: The latest census, for counting the holders again after the diagnosis.
        search: The start of the wider search, once it has begun.
        search_steps: The steps that have passed since that start.
        has_searched: Whether the wider search has been concluded.
        owner: The holder of objects that may own native memory, if one stands out.
        step: The steps since the diagnosis began.
        must_finish: Whether no more steps will come, so that the probes have to conclude from what there is.
    """

    program: Program
    request: Diagnose
    resource: ResourceSpec
    gauge: Gauge
    graphs_before: int
    parts: Parts | None = None
    has_cuda_graphs: bool = False
    meter: CompileMeter | None = None
    wrapped_calls: WrappedCalls = field(default_factory=WrappedCalls)
    earlier_in_workers: Finding | None = None
    findings: list[Finding] = field(default_factory=list)
    shapes: set[int] = field(default_factory=set)
    interval: Interval = field(init=False)
    allocated_rate: float = 0.0
    baseline: Baseline | None = None
    search: WideSearch | None = None
    search_steps: int = 0
    has_searched: bool = False
    owner: Finding | None = None
    step: int = 0
    must_finish: bool = False
    _live: list[Census] = field(default_factory=list)

    @property
    def named_rate(self) -> float:
        """The gain a step in this process that the findings explain."""
        return sum(finding.rate for finding in self.findings if not finding.is_in_children)

    @property
    def rest(self) -> float:
        """The gain a step in this process that no finding explains yet."""
        return self.interval.rate - self.named_rate

    @property
    def has_many_shapes(self) -> bool:
        """Tell whether the batches' shapes vary enough for a cache of kernels to be filling."""
        return len(self.shapes) > _KERNEL_CACHE_SHAPES

    @property
    def traced_steps(self) -> int:
        """The usual number of steps for which lines are traced."""
        return self.whole_periods(TRACED_STEPS)

    @property
    def showing_steps(self) -> int:
        """The number of steps in which the growth surely shows."""
        return self.whole_periods(self.request.interval)

    def whole_periods(self, steps: int) -> int:
        """Round a number of steps up to whole periods of the growth's stairs, so that they see their share of it."""
        return math.ceil(steps / self.interval.period) * self.interval.period

    def wait(self, steps: int) -> Generator[None, None, int]:
        """Wait for so many steps, and return how many did pass. They are fewer if the run ends."""
        began = self.step
        for _ in range(steps):
            if self.must_finish:
                break
            yield
        return self.step - began

    def live_census(self, previous: Census, *, wide: bool = False) -> Census:
        """Take a census that keeps the program's objects until the diagnosis next waits."""
        census = self.program.live_census(previous=previous, wide=wide)
        self._live.append(census)
        return census

    def let_go(self) -> None:
        """Drop the references to the program's objects, as the program is about to run on."""
        while self._live:
            self._live.pop().let_go()
