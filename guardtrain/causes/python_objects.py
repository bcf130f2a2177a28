"""Arrays, dicts, strings or open files that are kept."""

from guardtrain.causes.words import Words
from guardtrain.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``are_files``."""
    if finding.details.get("are_files"):
        return Words("files or sockets are kept open", "close them, or open them in a with block")
    return Words(
        "Python objects are kept and never let go", "clear it when it has been used, write it to disk, or bound it"
    )
