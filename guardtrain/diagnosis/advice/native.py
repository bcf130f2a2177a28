"""Memory that no Python object or tensor accounts for."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    """Details: ``on_device``; ``counted``, the resource, if that is no memory; ``library``; ``has_memray``;
    ``is_profiling``; ``entries_get_heavier``.
    """
    if finding.details.get("is_profiling"):
        return Words(
            "native memory grows while torch's profiler is recording. The profiler keeps each event until it stops",
            "stop the profiler after a few steps, or give it a schedule with repeat=1",
        )
    if finding.details.get("on_device"):
        return Words(
            "memory grows outside torch's allocator: in NCCL, another CUDA library, or another process",
            "compare the processes in nvidia-smi, and update those libraries",
        )
    if counted := finding.details.get("counted"):
        what = "threads are started" if counted == "threads" else "files or sockets are opened"
        return Words(
            f"{what}{made_in(finding)} and never closed. No Python object holds them", "close what this line opens"
        )
    if finding.path is not None and finding.details.get("entries_get_heavier"):
        return Words(
            f"its entries take native memory{made_in(finding)} as they are used, and keep it",
            "keep paths or bytes in it. Open each entry only for as long as you use it",
        )
    if finding.path is not None:
        return Words(f"objects that own native memory{made_in(finding)} are kept", "close them, or let them go")
    return Words(
        f"native memory grows{made_in(finding)}, while no Python object or tensor does",
        advice(finding, "look for a result that you must close or free, or a cache or buffer to bound"),
    )


def made_in(finding: Finding) -> str:
    return f" (in {library})" if (library := finding.details.get("library")) else ""


def advice(finding: Finding, hint: str) -> str:
    if library := finding.details.get("library"):
        return f"{hint}. Or try another release of {library}"
    if not finding.details.get("has_memray", True):
        return f"{hint}. To get the line and the library, pip install memray and run again"
    return hint
