"""Asking dynamo and inductor what they have compiled, and making their backends."""

import os
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from guardtrain.patching import lookup

_eval_frame = lookup.find("torch._dynamo:eval_frame")
_exc = lookup.find("torch._dynamo:exc")
_utils = lookup.find("torch._dynamo:utils")

# The attribute in which `Module.compile` puts its function. Modules leave it out of their pickles and copies.
COMPILED_CALL = "_compiled_call_impl"
# The ways from a compiled module to its backend. Lightning adds the last.
BACKEND_ATTRIBUTES = (f".{COMPILED_CALL}", ".dynamo_ctx", "._compile_kwargs")

# The code of the method that every call of an uncompiled module goes through. It has the variables `self` and `args`.
MODULE_CALL_CODE = getattr(lookup.find("torch.nn:Module._call_impl"), "__code__", None)

# Dynamo steers itself with these, or turns them into graph breaks, so a backend wrapper has to let them through.
DYNAMO_SIGNALS: tuple[type[Exception], ...] = (
    lookup.find("torch._dynamo.exc:RestartAnalysis"),
    lookup.find("torch._dynamo.exc:SkipFrame"),
    *getattr(_exc, "exceptions_allowed_to_be_fallback", ()),
)
TRACING_ERRORS: tuple[type[Exception], ...] = (
    lookup.find("torch._dynamo.exc:TorchDynamoException"),
    lookup.find("torch._dynamo.exc:FailOnRecompileLimitHit"),
)
_COMPILER_FAULTS = ("BackendCompilerFailed", "InductorError", "InternalTorchDynamoError")
_DOCUMENTED_MODES = ("default", "reduce-overhead", "max-autotune-no-cudagraphs", "max-autotune")

# Compiled code runs within calls of these two files and of this function.
_DYNAMO_ENTRY_FILE = getattr(_eval_frame, "__file__", None)
_AOT_RUNTIME_FILE = os.path.join("_aot_autograd", "runtime_wrappers.py")
_RUN_BACKWARD = "_engine_run_backward"

# Sets the function that dynamo gives each new frame to on this thread, and returns the last. None is no function.
set_frame_compiler: Callable[[Any], Any] = lookup.find("torch._C:_dynamo.eval_frame.set_eval_frame")


def is_compiled(value: object) -> bool:
    """Tell whether a module or a function came out of ``torch.compile``."""
    if issubclass(type(value), _eval_frame.OptimizedModule):
        return not isinstance(vars(value)["dynamo_ctx"], _eval_frame.DisableContext)
    if type(value) is not FunctionType:
        return False
    marks = vars(value)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module within one that ``torch.compile`` has wrapped, or else the module itself."""
    return module._orig_mod if isinstance(module, _eval_frame.OptimizedModule) else module


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Return the method that runs a module's hooks and its forward, uncompiled."""
    return module._call_impl


def graphs_compiled() -> int:
    """Count the graphs that dynamo has built in this process."""
    return _utils.counters["stats"].get("unique_graphs", 0)  # type: ignore[no-any-return]


def frames_seen() -> int:
    """Count the frames that dynamo has tried to compile in this process."""
    return _utils.counters["frames"].get("total", 0)  # type: ignore[no-any-return]


def frames_failed() -> int:
    """Count the frames that dynamo has failed to compile in this process."""
    frames: dict[str, int] = _utils.counters["frames"]
    return frames.get("total", 0) - frames.get("ok", 0)


def compiler_fault_since(timestamp: float) -> str | None:
    """Return the reason of the latest failure that was the compiler's, and not the traced program's."""
    for record in reversed(_utils.get_compilation_metrics()):
        is_recent = (record.start_time or 0) >= timestamp
        kind = record.fail_type or ""
        if is_recent and any(name in kind for name in _COMPILER_FAULTS):
            return str(record.fail_reason or kind)
    return None


def seconds_compiling() -> float:
    """Return the time that dynamo has spent on compiling since its last reset."""
    spent: dict[str, float] = _utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


def guard_failures() -> dict[int, list[Any]]:
    """Return why the graphs of each recompiled function did not fit, by the id of the function's code."""
    return {id(code): reasons for code, reasons in list(_utils.guard_failures.items())}


def most_recompiled() -> tuple[CodeType | None, list[Any]]:
    """Return the code of the function that was recompiled most, and why its graphs did not fit."""
    return max(list(_utils.guard_failures.items()), key=lambda item: len(item[1]), default=(None, []))


def make_backend(backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> Any:
    """Return the callable that ``torch.compile`` would hand to dynamo."""
    if backend == "inductor":
        return lookup.find("torch:_TorchCompileInductorWrapper")(mode, options, dynamic)
    return lookup.find("torch:_TorchCompileWrapper")(backend, mode, options, dynamic)


def backends_in_use() -> list[tuple[Any, str | None, dict[str, Any] | None]]:
    """List the backend, the mode and the options of each call of ``torch.compile`` since the last reset."""
    settings: list[tuple[Any, str | None, dict[str, Any] | None]] = []
    for wrapper in list(_eval_frame.cached_backends.values()):
        if isinstance(wrapper, torch._TorchCompileInductorWrapper):
            settings.append(("inductor", None, dict(wrapper.config)))
        elif isinstance(wrapper, torch._TorchCompileWrapper):
            backend = "cudagraphs" if wrapper.compiler_name == "cudagraphs" else wrapper.compiler_fn
            settings.append((backend, wrapper.kwargs.get("mode"), wrapper.kwargs.get("options")))
    return settings


def inductor_modes() -> dict[str, dict[str, Any]]:
    """Return the modes of ``torch.compile``, with the options that each stands for if torch tells them."""
    try:
        return dict(lookup.find("torch._inductor:list_mode_options")())
    except lookup.MissingNames:  # `compile=` is read before any feature can be switched off
        return {mode: {} for mode in _DOCUMENTED_MODES}


def is_in_compiled_region() -> bool:
    """Tell whether a compiled function is running on this thread, be it between two of its graphs."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def runs_backward(function: str) -> bool:
    """Tell whether a function of this name is the one within which a backward pass runs."""
    return function == _RUN_BACKWARD


def may_run_backward(filename: str, function: str) -> bool:
    """Tell whether a compiled backward pass may run within a call of this function.

    A device's backward pass runs on threads of its own, whose stacks have only the runtime of AOT autograd.
    """
    return runs_backward(function) or filename.endswith(_AOT_RUNTIME_FILE)


def may_run_compiled(filename: str, function: str) -> bool:
    """Tell whether compiled code may run within a call of this function."""
    return filename == _DYNAMO_ENTRY_FILE or may_run_backward(filename, function)


def stance_forbids_compiling() -> bool:
    """Tell whether the user has set a stance under which a compilation raises, as is done after a warm-up."""
    stance = _eval_frame._stance
    return stance.stance == "fail_on_recompile" or stance.skip_guard_eval_unsafe  # type: ignore[no-any-return]


def never_compile_frame(code: CodeType) -> None:
    """Have dynamo pass over a function's own frames. This is called at import, so it does nothing if torch cannot."""
    if hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


def forget_compiled(code: CodeType) -> None:
    """Drop the graphs that dynamo has built for one function."""
    _eval_frame.reset_code(code)


def cuda_graph_marks() -> Any:
    """Return the object whose `mark_step_counter` tells CUDA graphs that a new batch has begun."""
    from torch._inductor.cudagraph_trees import MarkStepBox

    return MarkStepBox


def cpp_compiler() -> str:
    """Return the compiler that inductor would use for CPU kernels, or raise if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()
