"""The words for each cause. A new cause is a file here and a row in `CAUSES`."""

from collections.abc import Callable

from guardtrain.diagnosis.advice import (
    allocator,
    autograd_graph,
    compilation,
    dataloader_workers,
    library_holders,
    metric_state,
    native,
    python_objects,
    reference_cycles,
    retained_tensors,
    unknown,
)
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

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
_SAMPLE_CACHE_ADVICE = (
    "remove it, bound it, or cache on disk. It helps only if samples are read again and all of them fit"
)
_BETWEEN_FITS = Words(
    "what earlier fits made is still held",
    "keep only each fit's results (numbers, paths), and not its model, Trainer or tensors",
)


def describe(finding: Finding) -> Words:
    if finding.details.get("between_fits"):
        return _BETWEEN_FITS
    if inside := finding.details.get("inside"):  # what a worker found in itself
        return dataloader_workers.around(finding, _describe_as(str(inside), finding))
    return _describe_as(finding.cause, finding)


def _describe_as(cause: str, finding: Finding) -> Words:
    words = CAUSES[cause](finding)
    if finding.is_sample_cache:
        return Words("a cache keeps each sample that has been read", _SAMPLE_CACHE_ADVICE)
    return words._replace(advice=library_holders.advice_for(finding) or words.advice)
