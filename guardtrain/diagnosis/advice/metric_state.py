"""A torchmetrics metric that is never reset."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``pins_graphs``."""
    advice = "call .reset() after .compute(). Or log the metric object itself, or use a binned form (thresholds=)"
    if finding.details.get("pins_graphs"):
        advice = f"update it with detached tensors. Also {advice}"
    return Words("a metric keeps every update, and is never reset", advice)
