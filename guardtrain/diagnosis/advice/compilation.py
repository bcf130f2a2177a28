"""The words for growth that is inside compiled code, before and after a lower rung has ended it."""

from guardtrain.compiling.words import describe_label, describe_parts, describe_rungs
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Cure, Finding, Recompiles

_WITHOUT_CUDA_GRAPHS = "pad to a few fixed shapes, or use 'default' or 'max-autotune-no-cudagraphs'"
_CHANGES = {
    "shape": ("the shape of {} keeps changing", "pad to a few fixed shapes, or compile with dynamic=True"),
    "dtype": ("the dtype or grad mode of {} keeps changing", "keep the dtype and grad mode the same on every call"),
    "identity": ("{} is a new object or class each time", "build and compile the object once, then update it in place"),
    "length": ("the length of {} keeps changing", "keep the container out of the compiled code"),
    "value": ("the Python value {} keeps changing", "make the value a tensor, or keep it out of the compiled code"),
    "cache": (
        "its cache keeps being reset, or new functions keep being compiled",
        "compile once, and do not call torch.compiler.reset() while training",
    ),
}


def describe(finding: Finding) -> Words:
    """Describe how compiled code grows, or grew until its cure."""
    cure = finding.cure
    if cure is None:
        return _describe_measured(finding)
    culprit = _culprit(cure)
    where = _where(cure)
    if finding.recompiles is not None:
        reason, fix, _ = describe_recompiles(finding.recompiles)
        return Words(f"{culprit} keeps recompiling{where}: {reason}", f"{fix}. It recompiles because {reason}")
    if _drops_cuda_graphs(cure):
        explanation = f"the CUDA graphs of {culprit} keep taking memory{where}. Each new shape may record one"
        return Words(explanation, _WITHOUT_CUDA_GRAPHS)
    advice = f"use {describe_rungs(cure.sound)} from the start, or update torch and Triton (see `guardtrain doctor`)"
    return Words(f"{culprit} leaks as it runs{where}, and {describe_label(cure.sound[0].label)} does not", advice)


def _describe_measured(finding: Finding) -> Words:
    """Describe what was measured around compilations and compiled calls.

    Details:
        may_record_graphs: Whether the calls run as CUDA graphs, on batches of several shapes.
    """
    where = f" in {describe_parts(part.name for part in finding.parts)}" if finding.parts else ""
    if finding.recompiles is not None:
        reason, fix, _ = describe_recompiles(finding.recompiles)
        return Words(f"torch.compile keeps recompiling{where}: {reason}", f"{fix}. It recompiles because {reason}")
    explanation = f"compiled code keeps memory as it runs{where}"
    if finding.details.get("may_record_graphs"):
        return Words(f"{explanation}. Each new shape may record a CUDA graph", _WITHOUT_CUDA_GRAPHS)
    return Words(explanation, "use another backend, or update torch and Triton")


def describe_recompiles(recompiles: Recompiles) -> Words:
    """Say which change makes dynamo recompile, and how to avoid it."""
    reason, fix = _CHANGES[recompiles.change]
    return Words(reason.format(recompiles.value), fix)


def describe_regaining(finding: Finding) -> str:
    """Say what would win back the speed that the finding's cure has cost."""
    cure = finding.cure
    assert cure is not None
    again = f"{_culprit(cure)} can be used again{_where(cure)}"
    if cure.sound[0].placement.is_dynamic:
        return "pad inputs to a few fixed shapes. Each then gets its own kernels, which may be faster"
    if _drops_cuda_graphs(cure):
        return "with inputs padded to a few fixed shapes, CUDA graphs can be used again"
    if finding.recompiles and finding.recompiles.change == "shape":
        return f"with inputs padded to a few fixed shapes, {again}"
    if finding.recompiles is not None:
        return f"once it no longer recompiles (see Fix), {again}"
    return f"with a torch, Triton or backend that does not leak, {again}"


def _culprit(cure: Cure) -> str:
    return "your torch.compile" if cure.leaky.label == "user" else describe_rungs([cure.leaky])


def _where(cure: Cure) -> str:
    if not all(rung.parts for rung in cure.sound):
        return ""
    return f" in {describe_parts(name for rung in cure.sound for name in rung.parts)}"


def _drops_cuda_graphs(cure: Cure) -> bool:
    sound = cure.sound[0]
    return sound.placement.lacks_cuda_graphs or cure.leaky.label == f"{sound.label}:reduce-overhead"
