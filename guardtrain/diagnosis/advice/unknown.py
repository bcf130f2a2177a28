"""Growth that fits no cause, or whose suspect has not been tried yet."""

from guardtrain.diagnosis.advice.compilation import describe_recompiles
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

_RULED_OUT = {
    "containers": "the program's containers",
    "some_containers": "the containers that the guard had time to search, and reference cycles",
    "libraries": "the program's containers, libraries' globals and reference cycles",
    "objects": "tensors, Python objects and reference cycles",
    "heap": "tensors, Python objects, malloc and what malloc_trim gives back",
    "compilation": "compilation, and the program's containers",
}


def describe(finding: Finding) -> Words:
    """Details: ``child_process``, its name; or a key of `_RULED_OUT` as ``ruled_out``, ``in_compiled_code``, and
    ``counted``, the resource, if that is no memory.
    """
    if name := finding.details.get("child_process"):
        return Words(
            f"memory grows in the child process {name!r}, which no DataLoader started",
            f"look at what the child process {name!r} keeps. Or restart it now and then (maxtasksperchild in a Pool)",
        )
    if finding.recompiles is not None:
        reason, fix, _ = describe_recompiles(finding.recompiles)
        return Words(
            f"not proved yet, but torch.compile keeps recompiling: {reason}",
            f"{fix}. torch.compile keeps recompiling because {reason}",
        )
    advice = "trace a few steps with guardtrain.MemoryProfiler, or run the job under memray"
    if counted := finding.details.get("counted"):
        listing = "threading.enumerate()" if counted == "threads" else "psutil.Process().open_files()"
        advice = f"print {listing} after some steps, to see what stays"
    if not finding.details.get("has_memray", True):
        advice = "pip install memray and run again, to get the line and the library"
    if finding.details.get("in_compiled_code"):
        advice = "compiled code is the suspect. The guard tries the next rung when the growth passes max_growth"
    return Words("unknown", f"{advice}. Ruled out: {_RULED_OUT[str(finding.details['ruled_out'])]}")
