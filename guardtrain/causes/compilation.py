"""Growth that a lower rung has ended."""

from guardtrain.causes.words import Words
from guardtrain.findings import Finding, Recompiles

_CHANGES = {
    "shape": ("the shape of {} keeps changing", "pad to a few fixed shapes, or compile with dynamic=True"),
    "dtype": ("the dtype or grad mode of {} keeps changing", "keep it the same on every call"),
    "identity": ("{} is a new object or class each time", "build and compile it once, then update it in place"),
    "length": ("the length of {} keeps changing", "keep it out of the compiled code"),
    "value": ("the Python value {} keeps changing", "make it a tensor, or keep it out of the compiled code"),
    "cache": (
        "its cache is reset, or new functions are compiled, again and again",
        "compile once, and do not call torch.compiler.reset() while training",
    ),
}


def describe(finding: Finding) -> Words:
    """Details: the labels of the ``leaky`` rung and the ``sound`` one."""
    leaky, sound = finding.details["leaky"], finding.details["sound"]
    culprit = "your torch.compile" if leaky == "user" else repr(leaky)
    if finding.recompiles is None:
        advice = f"compile with {sound!r} from the start, or update torch and Triton (see `guardtrain doctor`)"
        return Words(f"{culprit} leaks as it runs, and {sound!r} does not", advice)
    reason, fix, _ = describe_recompiles(finding.recompiles)
    return Words(f"{culprit} keeps recompiling: {reason}", f"it recompiles because {reason}: {fix}")


def describe_recompiles(recompiles: Recompiles) -> Words:
    reason, fix = _CHANGES[recompiles.change]
    return Words(reason.format(recompiles.value), fix)
