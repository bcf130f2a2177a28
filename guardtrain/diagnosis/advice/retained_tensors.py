"""Tensors that are kept."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``from_workers``; ``gains_entries``, if its holder is a ``container`` that gets longer."""
    if finding.path is None:
        return Words(
            "tensors stay alive. The guard found no Python object that holds them",
            "look for an extension, a hook or a thread that is given them",
        )
    if finding.details.get("from_workers"):
        return Words(
            "batches from DataLoader workers are kept. Each holds shared memory and a file descriptor",
            "keep only what you need of them, with .item() or .clone(). Clear it when it has been used",
        )
    advice = "clear it when it has been used, or keep only its latest part"
    if finding.details.get("gains_entries") and str(finding.details.get("container")).lower().endswith("dict"):
        advice = "clear it when it has been used. Or keep only the latest or the best few, or save them to disk"
    elif finding.details.get("gains_entries"):
        advice = "clear it when it has been used. Or keep only .item(), or bound it with deque(maxlen=...)"
    return Words("tensors are kept and never let go", advice)
