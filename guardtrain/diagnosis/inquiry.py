"""What a diagnosis is asked, and what it has gathered so far."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass

from guardtrain.diagnosis import findings, native, source
from guardtrain.diagnosis.amounts import Resource
from guardtrain.diagnosis.census import Census
from guardtrain.diagnosis.findings import Finding
from guardtrain.diagnosis.holders import Holder
from guardtrain.diagnosis.subject import Subject
from guardtrain.diagnosis.tags import LineTagger

Steps = Generator[None, None, None]

WORTH_HUNTING = 0.4  # of the growth


@dataclass(frozen=True)
class Level:
    """One exact reading of a resource.

    Attributes:
        allocated: What this process has asked for and not freed.
        workers_resident: The workers' RSS, which copy-on-write does not move.
        sees_heap: Whether `allocated` comes from malloc, and is not merely `used` again.
    """

    used: float
    allocated: float
    workers: float = 0.0
    workers_resident: float = 0.0
    address_space: float | None = None
    sees_heap: bool = False


@dataclass(frozen=True)
class Growth:
    """What is to be explained: `rate` a step, `total` so far, and seen surely in `interval` steps."""

    resource: Resource
    rate: float
    total: float
    interval: int
    level: Callable[[], Level]
    allocated: Callable[[], float]
    graphs: int  # how many had been compiled when it began


class Inquiry:
    """The state that the stages of one diagnosis share.

    Attributes:
        findings: Empty if the growth has faded, or is only the first touch of older memory.
        shapes: Hashes of the batch shapes that were seen meanwhile.
        last: The latest census, and whether it was a wide one.
        is_hurried: Whether no more steps will come, so that it has to conclude from what there is.
    """

    def __init__(self, subject: Subject, growth: Growth, *, is_compiled: bool) -> None:
        self.subject, self.growth, self.resource, self.is_compiled = subject, growth, growth.resource, is_compiled
        self.findings: list[Finding] = []
        self.shapes: set[int] = set()
        self.tagger: LineTagger | None = None
        self.phases: native.PhaseMeter | None = None
        self.last: tuple[Census, bool] | None = None
        self.step = self.tagged_steps = 0
        self.is_hurried = False

    def wait(self, steps: int) -> Steps:
        for _ in range(steps):
            if self.is_hurried:
                return
            yield

    def add(self, finding: Finding, holder: Holder, tagged: Holder | None, most: float) -> None:
        if finding.rate > 1.5 * most:  # pages that are allocated but never touched, or an unlucky sample
            finding.rate, finding.bytes_per_step = most, None
        findings.locate(finding, holder, tagged)
        node = holder.node
        length = node.length if holder.added else node.rows if finding.cause == "retained_tensors" else None
        if length and math.isinf(finding.most):
            bound = source.find_bound(holder.path, holder.owner.kind, holder.owner.numbers or {})
            size, count = (holder.gained, holder.added) if holder.added else (node.total, length)
            if bound >= length:
                finding.most = size.of(self.resource) / count * (bound - length)
        self.findings.append(finding)
