"""The words for each cause. `CAUSES`, at the end, lists them all.

Each function's docstring names the keys of `Finding.details` that it reads.
"""

from collections.abc import Callable

from guardtrain.common.sizes import format_size
from guardtrain.diagnosis.advice import compilation, kept, native_calls
from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding

_KEPT_OPEN = {
    "descriptors": Words("files or sockets are kept open", "close them, or open them in a with block"),
    "threads": Words("threads are kept running", "stop or shut down each one when its work is done, or reuse one"),
}
_RULED_OUT = {
    "containers": "the program's containers",
    "some_containers": "the containers that the guard had time to search, and reference cycles",
    "libraries": "the program's containers, libraries' globals and reference cycles",
    "objects": "tensors, Python objects and reference cycles",
    "heap": "tensors, Python objects, malloc and what malloc_trim gives back",
    "compiled_code": "compiled code, and the program's containers",
    "compilation": "compilation, and the program's containers",
}

_INSIDE_TORCH = {
    "autocast": Words(
        "an autocast block stays open. Until it ends, autocast keeps each new leaf tensor that it has cast",
        "enter autocast again in each step, around the forward pass. Or give it cache_enabled=False",
    ),
    "collectives": Words(
        "nothing waits for these collectives, so torch keeps their tensors",
        "call .wait() on each result, or wait_tensor() on it. Or leave out a collective whose result is not used",
    ),
    "profiler": Words(
        "native memory grows while torch's profiler is recording. The profiler keeps each event until it stops",
        "stop the profiler after a few steps, or give it a schedule with repeat=1",
    ),
}
# The ways to make a tensor and its graph own each other, by a word that shows each in the user's source.
SELF_OWNING_CALLS = {
    "saved_tensors_hooks": "have the pack hook of saved_tensors_hooks return .detach(), and not the tensor itself",
    "ctx.": "in an autograd Function, keep tensors with ctx.save_for_backward, and not as attributes of ctx",
    "register_hook": "let the hook refer only weakly (weakref) to its tensor, or to an object that has that tensor",
}
_LOOK_AT_THE_LINE = "look at the call that this line passes its tensors to, since that call keeps them"
_FEWER_CPU_KERNELS = (
    "pad batches to a few fixed shapes, or set ONEDNN_PRIMITIVE_CACHE_CAPACITY=16 and LRU_CACHE_CAPACITY=16"
)
_FEWER_CUDA_KERNELS = (
    "pad batches to a few fixed shapes. For attention, torch.backends.cuda.enable_cudnn_sdp(False) also works"
)

SEGMENTS_ADVICE = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes"
TOO_BIG_ADVICE = (
    "reduce each batch's output as it comes, use a metric that keeps sums, or write the outputs to disk. "
    "Or give the job more memory"
)


def describe_gathered(finding: Finding) -> Words:
    """Describe a holder that the end of the epoch or the stage empties or hands over, whatever its cause.

    Details:
        is_handed_over: Whether the caller is given what was gathered.
        pins_graphs: Whether a metric's state keeps autograd graphs alive.
    """
    if finding.details.get("is_handed_over"):
        return Words("each batch's output is gathered, to be returned at the end", TOO_BIG_ADVICE)
    explanation = "outputs are gathered until the epoch ends"
    advice = TOO_BIG_ADVICE
    if finding.cause == "metric_state":
        explanation = "a metric keeps every update until the epoch ends"
        advice = f"use {_smaller_metric(finding)}. Or give the job more memory"
    if finding.cause == "autograd_graph" or finding.details.get("pins_graphs"):
        return Words(f"{explanation}, with their autograd graphs", f"keep only detached tensors. Or {advice}")
    return Words(explanation, advice)


def _autograd_graph(finding: Finding) -> Words:
    """Describe tensors that are kept with their graphs.

    Details:
        from_backward: Whether a ``.grad`` has a graph.
        gains_entries: Whether the holder gets longer.
        calls: The keys of `SELF_OWNING_CALLS` that the user's source has.
    """
    if finding.details.get("from_backward"):
        return Words(
            "backward(create_graph=True) makes a tensor and its .grad own each other",
            "use torch.autograd.grad(..., create_graph=True), or set .grad = None after use",
        )
    if finding.path is None:
        fixes = [SELF_OWNING_CALLS[call] for call in str(finding.details.get("calls", "")).split()]
        return Words(
            "tensors stay alive with their autograd graphs. No variable leads to them, so they may own each other",
            ". Or ".join(fixes) or _without_a_holder(finding),
        )
    if finding.details.get("gains_entries"):
        return Words(
            "tensors are kept, and each keeps its autograd graph alive",
            f"store .detach() or .item(), and clear {kept.name_of(finding)} when it has been used",
        )
    advice = f"store only .detach() or .item() in {kept.name_of(finding)}, or update it under torch.no_grad()"
    if kept.is_filled_by_installed_code(finding):
        advice += ". If you cannot edit that line, replace the tensor by its .detach() after each step"
    return Words("each step's autograd graph is chained to the last one", advice)


def _retained_tensors(finding: Finding) -> Words:
    """Describe tensors that are kept.

    Details:
        from_workers: Whether the tensors lie in shared memory.
        torch_holder: A key of `_INSIDE_TORCH`.
    """
    if inside := finding.details.get("torch_holder"):
        return _INSIDE_TORCH[str(inside)]
    if finding.path is None:
        return Words("tensors stay alive. The guard found no Python object that holds them", _without_a_holder(finding))
    if finding.details.get("from_workers"):
        return Words(
            "batches from DataLoader workers are kept. Each holds shared memory and a file descriptor",
            "keep only what you need of them, with .item() or .clone(). Clear it when it has been used",
        )
    return Words("tensors are kept and never let go", kept.advise(finding))


def _without_a_holder(finding: Finding) -> str:
    return _LOOK_AT_THE_LINE if finding.line else "trace a few steps with guardtrain.MemoryProfiler, to get the line"


def _metric_state(finding: Finding) -> Words:
    """Describe a torchmetrics metric whose state keeps growing.

    Details:
        pins_graphs: Whether the metric's state keeps autograd graphs alive.
        is_reset: Whether the user's source has a call of its `reset`.
        reset_switch: The name of a setting that is off, and that keeps `reset` from emptying a part of the state.
    """
    name = kept.name_of(finding)
    if switch := finding.details.get("reset_switch"):
        explanation = f"a metric keeps every update, and with {switch}=False a reset does not empty it"
        advice = f"set {switch}=True, or give it those inputs only once"
    elif finding.details.get("is_reset"):
        explanation = "a metric keeps every update, and its reset() has not run"
        advice = f"move the reset() of {name} to where it runs once its value has been read, or at each epoch's end"
    else:
        explanation = "a metric keeps every update, and is never reset"
        advice = f"call .reset() on {name} each time that its value has been read. Or use {_smaller_metric(finding)}"
    if finding.details.get("pins_graphs"):
        advice = f"update it with detached tensors. Also {advice}"
    return Words(explanation, advice)


def _smaller_metric(finding: Finding) -> str:
    """Name a metric that keeps less.

    Details:
        has_thresholds: Whether the metric has a binned form.
    """
    return "its binned form (thresholds=)" if finding.details.get("has_thresholds") else "a metric that keeps sums"


def _python_objects(finding: Finding) -> Words:
    """Describe arrays, dicts, strings, open files or threads that are kept.

    Details:
        counted: The resource's name, if it is not memory.
        entries_get_heavier: Whether the holder grows while its length stays the same.
        library: The library that makes the objects.
        has_memray: Whether memray is installed.
    """
    counted = str(finding.details.get("counted"))
    if counted in _KEPT_OPEN:
        return _KEPT_OPEN[counted]
    if finding.path is None:
        return Words(
            f"small Python objects{_in_library(finding)} pile up. The guard found nothing that holds them",
            native_calls.advise(finding),
        )
    if finding.details.get("entries_get_heavier"):
        return Words("its length stays the same, but more and more is stored in its entries", kept.advise(finding))
    return Words("Python objects are kept and never let go", kept.advise(finding))


def _reference_cycles(finding: Finding) -> Words:
    """Describe garbage that waits for the collector.

    Details:
        is_collector_off: Whether the program has switched the garbage collector off.
    """
    break_it = "break the cycle (a weakref, or del the back reference)"
    if finding.details.get("is_collector_off"):
        return Words(
            "objects in reference cycles are never freed, since the garbage collector is off",
            f"leave the garbage collector on, or call gc.collect() every few steps. Or {break_it}",
        )
    return Words(
        "objects in reference cycles wait for a garbage collection that seldom comes",
        f"{break_it}, or call gc.collect() every few steps",
    )


def _dataloader_workers(finding: Finding) -> Words:
    """Describe growth in DataLoader workers, for which no worker has found a cause in itself.

    Details:
        by_copying: Whether the workers only copy the pages that they share with their parent.
    """
    if finding.details.get("by_copying"):
        return Words(
            "forked DataLoader workers copy the pages of each Python object that they read (copy-on-write)",
            "store the dataset in NumPy arrays, tensors or Arrow, not in lists or dicts of Python objects",
        )
    return Words(
        "memory grows inside the DataLoader workers",
        "look for a cache or list that the dataset or collate_fn fills. With num_workers=0 the guard can name it",
    )


def _native(finding: Finding) -> Words:
    """Describe growth that no Python object or tensor accounts for.

    Details:
        torch_holder: A key of `_INSIDE_TORCH`.
        on_device: Whether a device's memory grows outside torch's allocator.
        counted: The resource's name, if it is not memory.
        entries_get_heavier: Whether the holder grows while its length stays the same.
        library: The library that allocates.
        has_memray: Whether memray is installed.
        uses_cuda: Whether the kernels that may be cached are for a CUDA device.
    """
    if inside := finding.details.get("torch_holder"):
        return _INSIDE_TORCH[str(inside)]
    if finding.details.get("on_device"):
        return _outside_the_allocator(finding)
    where = _in_library(finding)
    if counted := finding.details.get("counted"):
        what = "threads are started" if counted == "threads" else "files or sockets are opened"
        return Words(f"{what}{where} and never closed. No Python object holds them", "close what this line opens")
    if finding.may_be_kernel_cache:
        return Words(
            f"native memory grows{where} while batch shapes vary. Torch caches kernels for each shape",
            _FEWER_CUDA_KERNELS if finding.details.get("uses_cuda") else _FEWER_CPU_KERNELS,
        )
    if finding.path is None:
        return Words(f"native memory grows{where}, while no Python object or tensor does", native_calls.advise(finding))
    if finding.details.get("entries_get_heavier"):
        return Words(
            f"its entries take native memory{where} as they are used, and keep it",
            "keep paths or bytes in it. Open each entry only for as long as you use it",
        )
    return Words(
        f"objects that own native memory{where} are kept",
        kept.advise(finding),
    )


def _outside_the_allocator(finding: Finding) -> Words:
    if finding.may_be_kernel_cache:
        return Words(
            "memory grows outside torch's allocator while batch shapes vary. cuDNN may keep kernels for each shape",
            f"{_FEWER_CUDA_KERNELS}. If it goes on, compare the processes in nvidia-smi",
        )
    return Words(
        "memory grows outside torch's allocator: in NCCL, another CUDA library, or another process",
        "compare the processes in nvidia-smi, and update those libraries",
    )


def _unknown(finding: Finding) -> Words:
    """Describe growth that fits no cause, or for which compilation is suspected but has not been tried yet.

    Details:
        child_process: The name of the process that grows, if it is no DataLoader worker.
        ruled_out: A key of `_RULED_OUT`.
        in_compiled_code: Whether compiled code may have made the allocations.
        has_memray: Whether memray is installed.
        counted: The resource's name, if it is not memory.
    """
    if name := finding.details.get("child_process"):
        return Words(
            f"memory grows in the child process {name!r}, which no DataLoader started",
            f"look at what the child process {name!r} keeps. Or restart it now and then (maxtasksperchild in a Pool)",
        )
    if finding.recompiles is not None:
        reason, fix, _ = compilation.describe_recompiles(finding.recompiles)
        return Words(
            f"not proved yet, but torch.compile keeps recompiling: {reason}",
            f"{fix}. torch.compile keeps recompiling because {reason}",
        )
    if finding.details.get("in_compiled_code"):
        advice = "compiled code is the suspect. Run it in eager to check, unless the guard falls back by itself"
    elif not finding.details.get("has_memray", True):
        advice = "pip install memray and run again, to get the line and the library"
    elif counted := finding.details.get("counted"):
        listing = "threading.enumerate()" if counted == "threads" else "psutil.Process().open_files()"
        advice = f"print {listing} after some steps, to see what stays"
    else:
        advice = "trace a few steps with guardtrain.MemoryProfiler, or run the job under memray"
    ruled_out = _RULED_OUT[str(finding.details["ruled_out"])]
    return Words("unknown", f"{advice}. Ruled out: {ruled_out}")


def _in_library(finding: Finding) -> str:
    library = finding.details.get("library")
    return f" (in {library})" if library else ""


def _allocator(finding: Finding) -> Words:
    """Describe a fragmented heap, or fragmented blocks on a device.

    Details:
        stranded: The free bytes inside a device's blocks.
        pinned_by: The holder of the small tensors that lie between the heap's holes.
    """
    stranded = finding.details.get("stranded")
    if isinstance(stranded, (int, float)):
        return Words(f"{format_size(stranded)} is free inside blocks that are partly in use", SEGMENTS_ADVICE)
    advice = "set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc"
    if pinned_by := finding.details.get("pinned_by"):
        advice = f"keep numbers (.item(), .tolist()) and not small tensors in {pinned_by}. Or {advice}"
    return Words("malloc keeps freed memory that it cannot reuse (a fragmented heap)", advice, is_routine=True)


CAUSES: dict[str, Callable[[Finding], Words]] = {
    "compile": compilation.describe,
    "autograd_graph": _autograd_graph,
    "retained_tensors": _retained_tensors,
    "metric_state": _metric_state,
    "python_objects": _python_objects,
    "reference_cycles": _reference_cycles,
    "dataloader_workers": _dataloader_workers,
    "allocator": _allocator,
    "native": _native,
    "unknown": _unknown,
}
