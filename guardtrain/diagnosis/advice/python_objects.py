"""Arrays, dicts, strings, open files or threads that are kept."""

from guardtrain.diagnosis.advice import native
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

_COUNTED = {
    "descriptors": Words("files or sockets are kept open", "close them, or open them in a with block"),
    "threads": Words("threads are kept running", "stop or shut down each one when its work is done, or reuse one"),
}


def describe(finding: Finding) -> Words:
    """Details: ``counted``, the resource, if that is no memory; ``entries_get_heavier``; those of `native`."""
    if words := _COUNTED.get(str(finding.details.get("counted"))):
        return words
    if finding.path is None:
        return Words(
            f"small Python objects{native.made_in(finding)} pile up. The guard found nothing that holds them",
            native.advice(finding, "an extension may fail to release them"),
        )
    if finding.details.get("entries_get_heavier"):
        return Words(
            "its length stays the same, but more and more is stored in its entries",
            "copy an entry before you add to it, or drop what was added once it has been used",
        )
    return Words(
        "Python objects are kept and never let go", "clear it when it has been used, write it to disk, or bound it"
    )
