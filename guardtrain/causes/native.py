"""Memory that no Python object or tensor accounts for."""

from guardtrain.causes.words import Words
from guardtrain.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``on_device``; ``phase``; ``has_memray``."""
    if finding.details.get("on_device"):
        return Words(
            "memory grows outside torch's allocator: in NCCL, another CUDA library, or another process",
            "compare the processes in nvidia-smi, and update those libraries",
        )
    where = f" in the {phase} phase" if (phase := finding.details.get("phase")) else ""
    advice = f"look for a C library{where and ' called' + where} whose results have to be closed or freed"
    if not finding.details.get("has_memray"):
        advice += "; the memray extra names the line"
    if finding.path is not None:
        return Words("objects that own native memory are kept and never let go", f"close them or let them go; {advice}")
    return Words(f"native memory grows{where}, while no Python object or tensor does", advice)
