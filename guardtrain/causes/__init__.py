"""The words for each cause. A new cause is a file here and a row in `CAUSES`."""

from collections.abc import Callable

from guardtrain.causes import (
    allocator,
    autograd_graph,
    compilation,
    dataloader_workers,
    metric_state,
    native,
    python_objects,
    reference_cycles,
    retained_tensors,
    unknown,
)
from guardtrain.causes.words import Words, advice_for_holder
from guardtrain.findings import Finding

CAUSES: dict[str, Callable[[Finding], Words]] = {
    "compile": compilation.describe,
    "autograd_graph": autograd_graph.describe,
    "retained_tensors": retained_tensors.describe,
    "metric_state": metric_state.describe,
    "python_objects": python_objects.describe,
    "reference_cycles": reference_cycles.describe,
    "dataloader_workers": dataloader_workers.describe,
    "allocator": allocator.describe,
    "native": native.describe,
    "unknown": unknown.describe,
}
_BETWEEN_FITS = Words(
    "what earlier fits made is still held",
    "keep only each fit's results (numbers, paths), and not its model, Trainer or tensors",
)


def describe(finding: Finding) -> Words:
    if finding.details.get("between_fits"):
        return _BETWEEN_FITS
    words = CAUSES[finding.cause](finding)
    return words._replace(advice=advice_for_holder(finding) or words.advice)
