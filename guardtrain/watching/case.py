"""One growth of one gauge, from its discovery to its end, and the words for it."""

import math
from dataclasses import dataclass, field

from guardtrain.diagnosis.findings import Finding
from guardtrain.diagnosis.probe import Probe
from guardtrain.events import Diagnosis
from guardtrain.growth.detector import Rise
from guardtrain.growth.forecast import Forecast
from guardtrain.outputs.cards import about, card, format_duration
from guardtrain.watching.gauge import Gauge

Key = tuple[str, str | None, str]


@dataclass
class Case:
    """Times are the detector's sample counts, except for `first_step`.

    Attributes:
        rate: The latest measure of the gain a step.
        probe: The last diagnosis that was finished.
        is_cleared: Whether it went on in eager, so that compilation is not its cause.
        level_since: When the curve was seen to be flat, and what was allocated then.
        survivors: The holders that went on growing past an epoch boundary, once that has been checked.
    """

    gauge: Gauge
    rise: Rise
    first_step: int
    rate: float = field(init=False)
    opened_at: int = field(init=False)
    limit_then: float = field(init=False)
    findings: list[Finding] = field(default_factory=list)
    probe: Probe | None = None
    probed_at: int = 0
    grown_when_probed: float = 0.0
    review_at: int = 0
    recount_at: int = 0
    level_since: tuple[int, float] | None = None
    survivors: set[str] | None = None
    was_tried: bool = False
    is_cleared: bool = False

    def __post_init__(self) -> None:
        self.rate, self.opened_at, self.limit_then = self.rise.rate, self.gauge.detector.count, self.gauge.limit

    @property
    def grown(self) -> float:
        return max(0.0, self.gauge.level - self.rise.base)

    @property
    def proven_rate(self) -> float:
        """The rate to expect from now on. The first rise may be steeper, as the heap spreads around what grows."""
        return min(self.rise.rate, sum(finding.rate for finding in self.findings) or math.inf)

    @property
    def most(self) -> float:
        """What it can still gain if every holder is bounded. A heap needs more than the bytes that it holds."""
        if not self.findings:
            return math.inf
        overhead = max(1.0, self.rise.rate / sum(finding.rate for finding in self.findings))
        return sum(finding.most for finding in self.findings) * overhead - (self.grown - self.grown_when_probed)

    def is_outrun_by(self, rise: Rise) -> bool:
        """Whether something new grows. A diagnosis or a change of rung takes memory once, and that is not it."""
        rate = min(rise.rate, self.gauge.detector.rate(3 * rise.block))
        return rate > 1.6 * self.rise.rate and rise.start > max(self.rise.start, self.probed_at)

    def key(self, finding: Finding) -> Key:
        """What makes two findings the same, across gauges and diagnoses."""
        return finding.cause, finding.path, self.gauge.device

    def forecast(self) -> Forecast:
        gauge = self.gauge
        # Ranks that share the limit and leak alike bring it down to meet this one.
        falls = (self.limit_then - gauge.limit) / max(1, gauge.detector.count - self.opened_at)
        rate = self.rate + min(max(0.0, falls), self.rate * (gauge.sharers - 1))
        return gauge.forecast(rate, since=self.rise.start, most=self.most if self.most > 0 else math.inf)

    def diagnosis(self, finding: Finding, *, is_cured: bool = False) -> Diagnosis:
        steps_left = math.inf if is_cured else self.forecast().steps_left
        is_count = self.gauge.resource == "descriptors"
        return Diagnosis(
            cause=finding.cause,
            device=self.gauge.device,
            holder=finding.holder,
            location=finding.location,
            bytes_per_step=float(finding.bytes_per_step or (0.0 if is_count else finding.rate)),
            steps_left=int(steps_left) if math.isfinite(steps_left) else None,
            advice=finding.advice,
        )

    def card(self, finding: Finding, verb: str, outlook: str | None) -> str:
        gauge = self.gauge
        so_far = f" (+{gauge.format(self.grown)} since step {self.first_step:,})" if self.grown else ""
        headline = f"{gauge.name} {verb} {gauge.format(finding.rate)} a step{so_far}."
        cause, held_by, made_at, fix = finding_rows(finding)
        return card(headline, [cause, held_by, made_at, ("Outlook", outlook), fix])

    def outlook(self, seconds_a_step: float | None, steps_to_go: float | None) -> str | None:
        steps = self.forecast().steps_left
        if math.isinf(steps):
            return "its holder is bounded, and fits" if math.isfinite(self.most) else None
        duration = f" ({format_duration(steps * seconds_a_step)})" if seconds_a_step else ""
        when = f"{self.gauge.describe_limit()} in about {about(steps)} steps{duration}"
        return f"the run ends first; it would reach {when}" if steps > (steps_to_go or math.inf) else f"reaches {when}"


def finding_rows(finding: Finding) -> list[tuple[str, str | None]]:
    return [
        ("Cause", finding.explanation),
        ("Held by", finding.holder),
        ("Kept at" if finding.is_kept_at else "Made at", finding.location),
        ("Fix", finding.advice),
    ]
