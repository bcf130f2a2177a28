"""Putting a finding into words: what its cause is, and how to fix it.

To add a cause:

1. In `causes`, write a function from a `Finding` to `Words`, and give it a row in `CAUSES`.
2. Have a finding name that row. For a kind of holder, add a case to `_cause_of` in `probes.holder_findings`, since a
   holder that explains the growth ends the diagnosis. For anything else, write a probe that appends
   ``Finding("the row's name", rate, details)``, and give it a row in `guardtrain.diagnosis.runner.PROBES`.

No code outside the diagnosis has to change. The manual needs a section of that name in docs/reference/causes.md.

Advice for one library's own container is no new cause, but a row in `library_holders`. Where a library owns the
holder, that module's advice takes the place of the cause's.
"""

import math

from guardtrain.diagnosis.advice import library_holders
from guardtrain.diagnosis.advice.causes import CAUSES, describe_gathered
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

_SAMPLE_CACHE = Words(
    "a cache keeps each sample that has been read",
    "remove it, bound it, or cache on disk. It helps only if samples are read again and all of them fit",
)
_TRAINED = Words(
    "a trained parameter is replaced by larger ones, as when a method adds points or rows",
    "nothing is wrong if that is intended. To use less memory, end its growth at a smaller size",
)
_BOUNDED = Words(
    "a container with a size limit is filling up",
    "nothing is wrong if it fits. To use less memory, lower its size limit",
)
_BETWEEN_FITS = Words(
    "what earlier fits made is still held",
    "keep only each fit's results (numbers, paths), and not its model, Trainer or tensors",
)


def describe(finding: Finding) -> Words:
    """Return the explanation and the advice for a finding."""
    if finding.details.get("between_fits"):
        return _BETWEEN_FITS
    cause_in_worker = finding.details.get("inside")
    if not cause_in_worker:
        return _describe_as(finding.cause, finding)
    words = _describe_as(str(cause_in_worker), finding)
    own_copy = ". Each worker fills a copy of its own" if finding.path else ""
    return Words(f"in the DataLoader workers, {words.explanation}{own_copy}", words.advice)


def _describe_as(cause: str, finding: Finding) -> Words:
    if finding.is_sample_cache:
        return _SAMPLE_CACHE
    if function := finding.details.get("stranded_in"):
        return Words(
            f"more and more threads run {function}() and never end. Each keeps its variables",
            "have each return once its work is not wanted, with a stop Event and a timeout on what it waits for",
        )
    if finding.is_trained:
        return _TRAINED
    if math.isfinite(finding.remaining_bound) and not finding.is_gathered and cause != "autograd_graph":
        return _BOUNDED
    words = describe_gathered(finding) if finding.is_gathered else CAUSES[cause](finding)
    return words._replace(advice=library_holders.advice_for(finding) or words.advice)
