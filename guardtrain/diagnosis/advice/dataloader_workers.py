"""Growth in DataLoader workers."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``by_copying``."""
    if finding.details.get("by_copying"):
        return Words(
            "forked DataLoader workers copy the pages of each Python object that they read (copy-on-write)",
            "store the dataset in NumPy arrays, tensors or Arrow, not in lists or dicts of Python objects",
        )
    return Words(
        "memory grows inside the DataLoader workers",
        "look for a cache or list that the dataset or collate_fn fills. With num_workers=0 the guard can name it",
    )


def around(finding: Finding, inside: Words) -> Words:
    """What a worker found in itself."""
    own_copy = ". Each worker fills a copy of its own" if finding.path else ""
    return Words(f"in the DataLoader workers, {inside.explanation}{own_copy}", inside.advice)
