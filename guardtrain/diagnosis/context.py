"""What a diagnosis is asked, and what its stages have gathered so far."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from guardtrain.compiling.parts import Parts
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.unheld_tensors import TensorCount
from guardtrain.policy.actions import Diagnose
from guardtrain.policy.findings import Finding
from guardtrain.sensing.resources.spec import Level, ResourceSpec

# It yields to wait for a step, and returns whether the diagnosis is complete.
Steps = Generator[None, None, bool]


class Gauge(NamedTuple):
    """Reads the resource: as the last step left it, which costs nothing; or exactly, now."""

    each_step: Callable[[], float]
    exact: Callable[[], Level]
    allocated: Callable[[], float]
    requested: Callable[[], float]


@dataclass(frozen=True)
class Interval:
    """What changed between the first two censuses.

    Attributes:
        steps: The steps that the gain belongs to: if it comes in stairs, a whole period for each jump.
        period: The steps from one such jump to the next, or 1.
        children: The gain in child processes. `whole` is that and all of this process's.
        own: This process's gain, less that of gradients and optimizer state.
        gain: The part of that which holders could account for.
        is_free_heap: Whether little of `own` is allocated.
        python_blocks: The gain in the number of Python's small objects.
        pools: The ranges of libraries' own allocators, if most of `own` is in those.
        keeps_recompiling: Whether dynamo has built graph after graph since the growth began.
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

    @property
    def rate(self) -> float:
        return self.gain / self.steps


@dataclass(frozen=True)
class Search:
    """The start of a wider search, which several stages conclude after one wait."""

    census: Census
    tensors: TensorCount


@dataclass
class DiagnosisContext:
    """The state that the stages of one diagnosis share.

    Attributes:
        graphs_before: How many graphs had been compiled when the growth began.
        parts: The compiled parts, if some of them may step down alone.
        shapes: Hashes of the batch shapes that were seen meanwhile.
        last: The latest census, and whether it was a wide one.
        has_searched: Whether the wider search has been concluded.
        owner: The holder of objects that may own native memory, if one stands out.
        must_finish: Whether no more steps will come, so that it has to conclude from what there is.
    """

    program: Program
    request: Diagnose
    resource: ResourceSpec
    gauge: Gauge
    graphs_before: int
    parts: Parts | None = None
    has_cuda_graphs: bool = False
    findings: list[Finding] = field(default_factory=list)
    shapes: set[int] = field(default_factory=set)
    interval: Interval = field(init=False)
    allocated_rate: float = 0.0
    last: tuple[Census, bool] | None = None
    search: Search | None = None
    search_steps: int = 0
    has_searched: bool = False
    owner: Finding | None = None
    step: int = 0
    must_finish: bool = False
    _live: list[Census] = field(default_factory=list)

    @property
    def named_rate(self) -> float:
        """The gain a step in this process that the findings explain."""
        return sum(each.rate for each in self.findings if not each.is_in_children)

    @property
    def rest(self) -> float:
        """And the gain that they do not."""
        return self.interval.rate - self.named_rate

    def census(self, previous: Census, *, wide: bool = False) -> Census:
        """One that has its objects until the diagnosis next waits."""
        self._live.append(self.program.live_census(previous=previous, wide=wide))
        return self._live[-1]

    def let_go(self) -> None:
        while self._live:
            self._live.pop().let_go()

    def whole_periods(self, steps: int) -> int:
        """At least that many steps, such that they see their share of the jumps."""
        return -(-steps // self.interval.period) * self.interval.period

    @property
    def watched_steps(self) -> int:
        return self.whole_periods(thresholds.WATCHED_STEPS)

    def wait(self, steps: int) -> Generator[None, None, int]:
        """Returns how many steps did pass."""
        began = self.step
        for _ in range(steps):
            if self.must_finish:
                break
            yield
        return self.step - began
