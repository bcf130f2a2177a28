"""What a diagnosis is asked, and what its stages have gathered so far."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.tagging import Tagging
from guardtrain.findings import Finding
from guardtrain.policy.actions import Diagnose
from guardtrain.resources.spec import Level, ResourceSpec

# It yields to wait for a step, and returns whether the diagnosis is complete.
Steps = Generator[None, None, bool]


@dataclass(frozen=True)
class Interval:
    """What changed between the first two censuses.

    Attributes:
        children: The gain in child processes. `whole` is that and all of this process's.
        own: This process's gain, less that of gradients and optimizer state.
        gain: The part of that which holders could account for.
        is_free_heap: Whether little of `own` is allocated.
        keeps_recompiling: Whether dynamo has built graph after graph since the growth began.
    """

    steps: int
    before: Level
    after: Level
    census: Census
    holders: list[Holder]
    children: float
    whole: float
    own: float
    gain: float
    is_free_heap: bool
    keeps_recompiling: bool

    @property
    def rate(self) -> float:
        return self.gain / self.steps


@dataclass
class DiagnosisContext:
    """The state that the stages of one diagnosis share.

    Attributes:
        level, allocated: Read the resource exactly.
        graphs_before: How many graphs had been compiled when the growth began.
        shapes: Hashes of the batch shapes that were seen meanwhile.
        last: The latest census, and whether it was a wide one.
        wide_census: The first census that took in libraries, and its step.
        library_holders: What gained entries among libraries' globals, once they have been searched.
        must_finish: Whether no more steps will come, so that it has to conclude from what there is.
    """

    program: Program
    request: Diagnose
    resource: ResourceSpec
    level: Callable[[], Level]
    allocated: Callable[[], float]
    graphs_before: int
    tagging: Tagging = field(default_factory=Tagging)
    findings: list[Finding] = field(default_factory=list)
    shapes: set[int] = field(default_factory=set)
    interval: Interval = field(init=False)
    allocated_rate: float = 0.0
    last: tuple[Census, bool] | None = None
    wide_census: tuple[Census, int] | None = None
    library_holders: list[Holder] | None = None
    step: int = 0
    must_finish: bool = False

    @property
    def named_rate(self) -> float:
        """The gain a step in this process that the findings explain."""
        return sum(each.rate for each in self.findings if not each.is_in_children)

    @property
    def rest(self) -> float:
        """And the gain that they do not."""
        return self.interval.rate - self.named_rate

    def wait(self, steps: int) -> Generator[None, None, int]:
        """Returns how many steps did pass."""
        began = self.step
        for _ in range(steps):
            if self.must_finish:
                break
            yield
        return self.step - began
