"""Dynamo and inductor."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import convert_frame, eval_frame, exc, utils

# Dynamo steers itself with these, or turns them into graph breaks, so a backend wrapper has to let them through.
DYNAMO_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)
TRACING_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
_COMPILER_FAULTS = ("BackendCompilerFailed", "InductorError", "InternalTorchDynamoError")


def is_compiled(value: object) -> bool:
    """Whether a module or function came out of ``torch.compile``."""
    if issubclass(type(value), eval_frame.OptimizedModule):
        return not isinstance(vars(value)["dynamo_ctx"], eval_frame.DisableContext)
    if type(value) is not type(is_compiled):
        return False
    marks = vars(value)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def graphs_compiled() -> int:
    return utils.counters["stats"].get("unique_graphs", 0)


def frames_seen() -> int:
    return utils.counters["frames"].get("total", 0)


def frames_failed() -> int:
    frames = utils.counters["frames"]
    return frames.get("total", 0) - frames.get("ok", 0)


def compiler_fault_since(timestamp: float) -> str | None:
    """The reason of the latest failure that was the compiler's and not the traced program's."""
    for record in reversed(utils.get_compilation_metrics()):
        if (record.start_time or 0) >= timestamp and any(name in (record.fail_type or "") for name in _COMPILER_FAULTS):
            return record.fail_reason or record.fail_type
    return None


def seconds_compiling() -> float:
    """Since the last reset."""
    spent = utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


def guard_failures() -> dict[int, list[Any]]:
    """For each function that was recompiled, by its code's id: why each of its graphs did not fit, each time."""
    return {id(code): reasons for code, reasons in list(utils.guard_failures.items())}


def make_backend(backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> Any:
    """The callable that ``torch.compile`` would hand to dynamo."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def backends_in_use() -> list[tuple[Any, str | None, dict[str, Any] | None]]:
    """The backend, mode and options of the calls of ``torch.compile`` since the last reset."""
    settings: list[tuple[Any, str | None, dict[str, Any] | None]] = []
    for each in list(eval_frame.cached_backends.values()):
        if isinstance(each, torch._TorchCompileInductorWrapper):
            settings.append(("inductor", None, dict(each.config)))
        elif isinstance(each, torch._TorchCompileWrapper):
            backend = "cudagraphs" if each.compiler_name == "cudagraphs" else each.compiler_fn
            settings.append((backend, each.kwargs.get("mode"), each.kwargs.get("options")))
    return settings


def inductor_modes() -> dict[str, dict[str, Any]]:
    """With the options that each stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options())


def is_in_compiled_region() -> bool:
    """Whether a compiled function is running on this thread, be it between two of its graphs."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


@contextlib.contextmanager
def changing_shapes_made_dynamic() -> Iterator[None]:
    """Undo ``dynamic=False`` for whatever is compiled meanwhile. That sets dynamo's config anew on each call, so the
    change is made as each compilation starts.
    """
    handler, patches = torch._dynamo.callback.callback_handler, contextlib.ExitStack()

    def start(*_: object) -> None:
        patches.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=True))

    def end(*_: object) -> None:
        patches.close()

    handler.register_start_callback(start)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a reset drops them
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


def never_compile_frame(code: CodeType) -> None:
    eval_frame.skip_code(code)


# Sets the function that dynamo gives each new frame to on this thread, and returns the last. None is no function.
set_frame_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame

_DYNAMO_ENTRY, _AOT_RUNTIME = eval_frame.__file__, os.path.join("_aot_autograd", "runtime_wrappers.py")
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__name__


def may_run_compiled(filename: str, function: str) -> bool:
    """Whether compiled code may run within a call of it. A device's backward pass runs on threads of its own."""
    return function == _RUN_BACKWARD or filename == _DYNAMO_ENTRY or filename.endswith(_AOT_RUNTIME)


def forget_compiled(code: CodeType) -> None:
    eval_frame.reset_code(code)  # type: ignore[attr-defined]


# With these a user asks dynamo to raise at a recompilation. Torch 2.6 calls the second one by the third name.
_STRICT_SETTINGS = [
    name
    for name in ("error_on_recompile", "fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")
    if hasattr(torch._dynamo.config, name)
]
_usual_convert = convert_frame.ConvertFrame.__call__
_surviving_runs: list[Callable[[], bool]] = []  # the `has_intervened` of each run that is under way


def lenient_settings() -> Any:
    """Return a context in which dynamo raises neither for a failed compilation nor for a recompilation."""
    return torch._dynamo.config.patch({"suppress_errors": True, **dict.fromkeys(_STRICT_SETTINGS, False)})


@contextlib.contextmanager
def compile_errors_survivable(*, backward_too: bool, has_intervened: Callable[[], bool]) -> Iterator[None]:
    """Make dynamo finish a frame in eager when it fails to compile.

    Dynamo's config is changed only while a frame is being compiled. So the user's code never meets a value that it
    did not set, and may change any setting at any time.

    Args:
        backward_too: Whether backward is compiled with forward, so that it fails with forward too.
        has_intervened: Tells whether the guard has caused compilations of its own. Until then, a user who has asked
            for an error at a recompilation gets it.
    """
    aot = torch._functorch.config
    with contextlib.ExitStack() as stack:
        _surviving_runs.append(has_intervened)
        stack.callback(_end_surviving_run, has_intervened)
        convert_frame.ConvertFrame.__call__ = _convert_leniently  # type: ignore[method-assign]
        logger = logging.getLogger("torch._dynamo.convert_frame")
        logger.addFilter(_shorten_failure)
        stack.callback(logger.removeFilter, _shorten_failure)
        if backward_too:
            # Lowering backward early breaks retain_graph=True unless buffers are not donated.
            stack.enter_context(aot.patch(donated_buffer=False))
            if hasattr(aot, "force_non_lazy_backward_lowering"):
                stack.enter_context(aot.patch(force_non_lazy_backward_lowering=True))
        yield


def _end_surviving_run(has_intervened: Callable[[], bool]) -> None:
    _surviving_runs.remove(has_intervened)
    if not _surviving_runs:
        convert_frame.ConvertFrame.__call__ = _usual_convert  # type: ignore[method-assign]


def _convert_leniently(*args: Any, **kwargs: Any) -> Any:
    """Stand in for the method of dynamo's that compiles one frame, and that decides whether a failure is raised."""
    is_strict = any(getattr(torch._dynamo.config, name) for name in _STRICT_SETTINGS)
    if is_strict and not any(has_intervened() for has_intervened in _surviving_runs):
        return _usual_convert(*args, **kwargs)
    with lenient_settings():
        return _usual_convert(*args, **kwargs)


def stance_forbids_compiling() -> bool:
    """Tell whether the user has set a stance under which a compilation raises, as is done after a warm-up."""
    stance = eval_frame._stance
    return stance.stance == "fail_on_recompile" or stance.skip_guard_eval_unsafe


def _shorten_failure(record: logging.LogRecord) -> bool:
    """Dynamo logs hundreds of lines for a failure that it survives, which would bury the user's own error."""
    error = record.exc_info[1] if record.exc_info else None
    if error is not None and "WON'T CONVERT" in str(record.msg) and not torch._dynamo.config.verbose:
        reason = " ".join(str(error).strip().splitlines()[:2])[:300]
        record.msg = f"a frame failed to compile, and runs in eager (TORCHDYNAMO_VERBOSE=1 tells more): {reason}"
        record.args, record.exc_info, record.exc_text = (), None, None
    return True


_eager_holders: list[Any] = []


def force_eager() -> Callable[[], None]:
    """Run compiled code in eager until the result is called. Another stance may begin meanwhile, and end later."""
    _eager_holders.append(_eager_holders[0] if _eager_holders else torch.compiler.set_stance("force_eager"))

    def release() -> None:
        holder = _eager_holders.pop()
        if not _eager_holders:
            # Turning this stance into the one it replaced also serves whoever has saved it, to restore it later.
            vars(holder.stance).update(vars(holder.prev))

    return release


def cuda_graph_marks() -> Any:
    from torch._inductor.cudagraph_trees import MarkStepBox

    return MarkStepBox


def cpp_compiler() -> str:
    """The compiler that inductor would use for CPU kernels. Raises if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()
