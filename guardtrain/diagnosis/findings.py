"""One thing that grows, with the words for its cause and its fix."""

import math
import re
from dataclasses import dataclass, field

from guardtrain.diagnosis import source
from guardtrain.diagnosis.amounts import Resource
from guardtrain.diagnosis.holders import Holder
from guardtrain.diagnosis.releases import Release
from guardtrain.events import Cause

_PLAIN_KINDS = ("Tensor", "")
# Fabric's and torch.compile's wrappers pass attributes through, so nobody types these. DDP may lie within Fabric's.
_WRAPPERS = re.compile(r"\.(_forward_module(\.module)?|_original_module|_orig_mod)(?=\.)")


@dataclass
class Finding:
    """One thing that grows.

    Attributes:
        rate: The gain a step, in the resource's unit.
        kind: The type that multiplies.
        is_kept_at: Whether `location` is where the holder is filled, and not where the memory is made.
        most: How much more it can gain, if its holder is bounded.
        age: For how many steps its holder seems to have been filling.
        may_be_compile: Whether only a trial in eager can clear compilation.
        recompiles: For a storm of recompiles: the value that forces them, the reason, and the fix.
        is_patient: Whether a cache of kernels for each input shape would look the same for a while.
    """

    cause: Cause
    rate: float
    explanation: str
    advice: str
    path: str | None = None
    kind: str | None = None
    location: str | None = None
    is_kept_at: bool = False
    bytes_per_step: float | None = None
    most: float = math.inf
    age: float = math.inf
    is_never_harmless: bool = False
    may_be_compile: bool = False
    recompiles: tuple[str | None, str, str] | None = None
    is_patient: bool = False
    release: Release | None = field(default=None, repr=False)

    @property
    def holder(self) -> str | None:
        if self.path is None:
            return self.kind
        path = _WRAPPERS.sub("", self.path)
        return f"{path} ({self.kind})" if self.kind and self.kind not in _PLAIN_KINDS else path


def from_holder(holder: Holder, resource: Resource, steps: int) -> Finding:
    gained, node = holder.gained, holder.node
    memory: Resource = "device" if resource == "device" else "host"
    size = gained.of(memory)
    rate = gained.of(resource) / steps
    is_chain = False
    cause: Cause
    if holder.is_metric:
        cause, explanation = "metric_state", "a metric keeps every update, and is never reset"
        advice = "call .reset() after .compute(), log the metric object itself, or use a binned form (thresholds=)"
        if gained.graph(memory) >= size / 3:
            advice = "update it with detached tensors; " + advice
    elif gained.graph(memory) >= size / 3:
        cause, is_chain = "autograd_graph", not holder.added
        explanation = "each step's autograd graph is chained to the last one"
        advice = "update it under torch.no_grad(), or store .detach()"
        if not is_chain:
            explanation = "the tensors that are kept pin their autograd graphs"
            advice = "store .detach() or .item(), and clear it when it has been used"
    elif gained.tensors(memory) >= size / 2:
        cause, explanation = "retained_tensors", "tensors are kept and never let go"
        advice = "clear it when it has been used, keep only .item(), or bound it with deque(maxlen=...)"
        if not holder.added:
            advice = "clear it when it has been used, or keep only its latest part"
        if gained.shared >= size / 2 or resource != memory:
            explanation = "batches from DataLoader workers are kept; each pins shared memory and a file descriptor"
            advice = "keep only what you need of them, with .item() or .clone(), and clear it when it has been used"
    else:
        cause, explanation = "python_objects", "Python objects are kept and never let go"
        advice = "clear it when it has been used, write it to disk, or bound it"
        if resource == "descriptors":
            explanation, advice = "files or sockets are kept open", "close them, or open them in a with block"
    if node.kind == "_lru_cache_wrapper":
        advice = "give the cache a small maxsize, or remove it: tensors hash by identity, so they never hit"
    elif holder.path.startswith("trainer.predict_loop"):
        advice = "pass return_predictions=False, and write them out with a BasePredictionWriter"
    elif holder.path.endswith("_hooks"):
        advice = "register the hook once, or call .remove() on its handle"
    kind = holder.kinds.most_common(1)[0][0] if holder.kinds and not holder.is_metric and holder.added else None
    finding = Finding(cause, rate, explanation, advice, holder.path, kind, is_never_harmless=is_chain)
    finding.bytes_per_step = size / steps
    if holder.added and node.length:
        finding.age = node.length / holder.added * steps
    if node.bound is not None and node.length is not None:
        finding.most = gained.of(resource) / holder.added * (node.bound - node.length) if holder.added else 0.0
    return finding


def locate(finding: Finding, holder: Holder, tagged: Holder | None) -> None:
    """Give the finding the line that made its tensors, or else the line that keeps them."""
    if tagged is not None and tagged.lines and finding.cause != "python_objects":
        finding.location = tagged.lines.most_common(1)[0][0]
    else:
        filled_at = holder.node.defined_at or source.find_filling_line(
            holder.path, holder.owner.kind, is_metric=holder.is_metric
        )
        finding.location, finding.is_kept_at = filled_at, True


def in_workers(rate: float, *, by_copying: bool, holder: str | None) -> Finding:
    if by_copying:
        explanation = "forked DataLoader workers copy the pages of each Python object that they read (copy-on-write)"
        advice = "store the dataset in NumPy arrays, tensors or Arrow, not in lists or dicts of Python objects"
        return Finding("dataloader_workers", rate, explanation, advice, holder)
    advice = "look for a cache or list that the dataset or collate_fn fills: each worker fills its own copy"
    return Finding("dataloader_workers", rate, "memory grows inside the DataLoader workers", advice)


def in_cycles(rate: float, kind: str | None, release: Release) -> Finding:
    explanation = "objects in reference cycles wait for a garbage collection that seldom or never comes"
    advice = "break the cycle (a weakref, or del the back reference), and leave the garbage collector on"
    return Finding("reference_cycles", rate, explanation, advice, kind=kind, release=release)


def in_heap(rate: float, pinned_by: str | None) -> Finding:
    explanation = "malloc keeps freed memory that it cannot reuse (a fragmented heap)"
    advice = "set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc"
    if pinned_by:
        advice = f"keep numbers (.item(), .tolist()) and not small tensors in {pinned_by}; or {advice}"
    return Finding("allocator", rate, explanation, advice, release=Release())


def in_orphans(rate: float, line: str | None, *, from_backward: bool) -> Finding:
    if from_backward:
        explanation = "backward(create_graph=True) makes a tensor and its .grad own each other"
        advice = "use torch.autograd.grad(..., create_graph=True), or set .grad = None after use"
        return Finding("autograd_graph", rate, explanation, advice, location=line, is_never_harmless=True)
    explanation = "tensors stay alive, though no Python object that was searched refers to them"
    advice = "look for an autograd Function that stores its output on ctx, a long-lived cycle, or an extension"
    return Finding("retained_tensors", rate, explanation, advice, location=line)


def in_native(rate: float, phase: str | None, *, on_device: bool, can_name_line: bool) -> Finding:
    if on_device:
        explanation = "memory grows outside torch's allocator: in NCCL, another CUDA library, or another process"
        return Finding("native", rate, explanation, "compare the processes in nvidia-smi, and update those libraries")
    where = f" in the {phase} phase" if phase else ""
    explanation = f"native memory grows{where}, while no Python object or tensor does"
    advice = f"look for a C library{where and ' called' + where} whose results have to be closed or freed"
    return Finding("native", rate, explanation, advice + ("" if can_name_line else "; the memray extra names the line"))


def unexplained(rate: float, ruled_out: str, advice: str = "") -> Finding:
    advice = advice or "trace a few steps with guardtrain.MemoryProfiler, or run the job under memray"
    return Finding("unknown", rate, "unknown", f"{advice} (ruled out: {ruled_out})")


def in_recompiles(rate: float, recompiles: tuple[str | None, str, str]) -> Finding:
    _, reason, fix = recompiles
    explanation = f"not proved yet, but torch.compile keeps recompiling: {reason}"
    advice = f"torch.compile keeps recompiling because {reason}: {fix}"
    return Finding("unknown", rate, explanation, advice, may_be_compile=True, recompiles=recompiles)


def in_compilation(rate: float, leaky: str, sound: str, recompiles: tuple[str | None, str, str] | None) -> Finding:
    culprit = "your torch.compile" if leaky == "user" else repr(leaky)
    if recompiles is None:
        advice = f"compile with {sound!r} from the start, or update torch and Triton (see `guardtrain doctor`)"
        return Finding("compile", rate, f"{culprit} leaks as it runs, and {sound!r} does not", advice)
    value, reason, fix = recompiles
    return Finding(
        "compile", rate, f"{culprit} keeps recompiling: {reason}", f"it recompiles because {reason}: {fix}", value
    )


def clear_of_compilation(finding: Finding) -> None:
    """Revise a finding whose growth went on in eager."""
    if finding.cause == "unknown":
        revised = unexplained(finding.rate, "compilation, and the program's containers")
        finding.explanation, finding.advice, finding.recompiles = revised.explanation, revised.advice, None
