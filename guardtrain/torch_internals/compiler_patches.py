"""Changing for a while how dynamo behaves in the whole process."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

import torch

from guardtrain.patching import lookup
from guardtrain.patching.patches import Patches
from guardtrain.torch_internals.compiler import compiler_fault_since, frames_failed, may_run_backward
from guardtrain.torch_internals.cuda import tells_of_full_device

_config = lookup.find("torch._dynamo:config")

# With these a user asks dynamo to raise at a recompilation. Torch 2.6 calls the second one by the third name.
_STRICT_SETTINGS = [
    name
    for name in ("error_on_recompile", "fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")
    if hasattr(_config, name)
]
_LONGEST_REASON = 300
_ENTRIES = ("run", "compile_and_observe")  # the functions of this file through which `around_graphs` sends calls
_OBSERVED = "observed_graph"  # the attribute in which a stand-in has its graph

# Runs may overlap, and end in any order. The first applies these patches, and the last removes them.
_survival_patches = Patches()
_surviving_runs: list[Callable[[], bool]] = []  # the `has_intervened` of each run that is under way

_eager_stances: list[Any] = []  # the same stance, once for each caller of `force_eager` that has not released it


@contextlib.contextmanager
def changing_shapes_made_dynamic() -> Iterator[None]:
    """Undo ``dynamic=False`` for whatever is compiled within the context.

    That argument sets dynamo's config anew on each call, so the change is made as each compilation starts.
    """

    def compile_dynamically(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _config.patch(automatic_dynamic_shapes=True):
            return usual(*args, **kwargs)

    with Patches() as patches:
        patches.wrap(torch._dynamo.convert_frame, "_compile", compile_dynamically)
        yield


@contextlib.contextmanager
def frames_shown_to(note: Callable[[CodeType, Mapping[str, Any]], None]) -> Iterator[None]:
    """Give a function the code and the variables of each frame that dynamo begins to compile within the context."""

    def note_and_compile(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        match args:
            case (CodeType() as code, _, Mapping() as variables, *_):
                note(code, variables)
        return usual(*args, **kwargs)

    with Patches() as patches:
        patches.wrap(torch._dynamo.convert_frame, "_compile", note_and_compile)
        yield


def around_graphs(
    patches: Patches,
    *,
    compile_frame: Callable[[Callable[[], Any]], Any],
    run_graph: Callable[[Callable[..., Any], tuple[Any, ...]], Any],
) -> None:
    """Send every compilation, and every call of a graph, through a function. Nothing is compiled anew for that.

    Args:
        compile_frame: Gets a function that compiles a frame, and has to return its result.
        run_graph: Gets a graph and its arguments, and has to return its outputs.
    """

    def observe_graphs() -> None:
        for scope, name in graphs_in_sight():
            if not hasattr(scope[name], _OBSERVED):
                scope[name] = _observed(scope[name], run_graph)

    def leave_graphs() -> None:
        for scope, name in graphs_in_sight():
            scope[name] = getattr(scope[name], _OBSERVED, scope[name])

    def compile_and_observe(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled = compile_frame(partial(usual, *args, **kwargs))
        observe_graphs()
        return compiled

    patches.on_removal(leave_graphs)
    patches.wrap(torch._dynamo.convert_frame, "_compile", compile_and_observe)
    observe_graphs()


def graphs_in_sight() -> list[tuple[dict[str, Any], str]]:
    """List where dynamo keeps its graphs. Each is a global variable beside the function that it was built for."""
    owners = list(torch._dynamo.utils.CleanupManager.instance.values.values())
    variables = [(hook.scope, hook.name) for hooks in owners for hook in hooks]
    return [(scope, name) for scope, name in variables if name.startswith("__compiled_fn") and name in scope]


def is_entry_to_observed_code(filename: str, function: str) -> bool:
    """Tell whether a graph, a compilation or a backward pass runs within a call of this function.

    This holds under `around_graphs`. Unlike `may_run_compiled`, it leaves out the Python between two graphs.
    """
    return (filename == __file__ and function in _ENTRIES) or may_run_backward(filename, function)


def _observed(graph: Callable[..., Any], run_graph: Callable[[Callable[..., Any], tuple[Any, ...]], Any]) -> Any:
    def run(*args: Any) -> Any:
        return run_graph(graph, args)

    hidden_from_dynamo = torch.compiler.disable(run)
    setattr(hidden_from_dynamo, _OBSERVED, graph)
    return hidden_from_dynamo


def lenient_settings() -> Any:
    """Return a context in which dynamo raises neither for a failed compilation nor for a recompilation."""
    return _config.patch({"suppress_errors": True, **dict.fromkeys(_STRICT_SETTINGS, False)})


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
    with contextlib.ExitStack() as stack:
        if not _surviving_runs:
            _apply_survival_patches()
        _surviving_runs.append(has_intervened)
        stack.callback(_end_surviving_run, has_intervened)
        if backward_too:
            stack.enter_context(_backward_compiled_with_forward())
        yield


def _apply_survival_patches() -> None:
    converter = torch._dynamo.convert_frame.ConvertFrame
    usual = converter.__call__

    def convert_leniently(*args: Any, **kwargs: Any) -> Any:
        """Stand in for the method that compiles one frame, and that decides whether a failure is raised."""
        if not _should_survive():
            return usual(*args, **kwargs)
        failed_before = frames_failed()
        began = time.time()
        with lenient_settings():
            compiled = usual(*args, **kwargs)
        if frames_failed() != failed_before:
            _raise_if_device_was_full(since=began)
        return compiled

    _survival_patches.replace(converter, "__call__", convert_leniently)
    logger = logging.getLogger("torch._dynamo.convert_frame")
    logger.addFilter(_shorten_failure)
    _survival_patches.on_removal(partial(logger.removeFilter, _shorten_failure))


def _raise_if_device_was_full(*, since: float) -> None:
    """Do not pass a lack of memory off as a broken compiler. Eager, which would run instead, needs more."""
    reason = compiler_fault_since(since)
    if reason is not None and tells_of_full_device(reason):
        raise torch.OutOfMemoryError(reason)


def _end_surviving_run(has_intervened: Callable[[], bool]) -> None:
    _surviving_runs.remove(has_intervened)
    if not _surviving_runs:
        _survival_patches.remove()


def _should_survive() -> bool:
    if any(getattr(_config, name) for name in _STRICT_SETTINGS):
        return any(has_intervened() for has_intervened in _surviving_runs)
    return bool(_surviving_runs)  # under somebody else's patch, the stand-in outlasts the runs


def _backward_compiled_with_forward() -> Any:
    from torch._functorch import config

    # Lowering backward early breaks retain_graph=True unless buffers are not donated.
    settings = {"donated_buffer": False}
    if hasattr(config, "force_non_lazy_backward_lowering"):
        settings["force_non_lazy_backward_lowering"] = True
    return config.patch(settings)


def _shorten_failure(record: logging.LogRecord) -> bool:
    """Cut the hundreds of lines that dynamo logs for a failure that it survives. They would bury the user's error."""
    error = record.exc_info[1] if record.exc_info else None
    if error is not None and tells_of_full_device(error):
        return False  # it is about to be raised
    if error is not None and "WON'T CONVERT" in str(record.msg) and not _config.verbose:
        first_lines = str(error).strip().splitlines()[:2]
        reason = " ".join(first_lines)[:_LONGEST_REASON]
        record.msg = f"a frame failed to compile, and runs in eager (TORCHDYNAMO_VERBOSE=1 tells more): {reason}"
        record.args = ()
        record.exc_info = None
        record.exc_text = None
    return True


def force_eager() -> Callable[[], None]:
    """Run compiled code in eager until the result is called. Another stance may begin meanwhile, and end later."""
    if _eager_stances:
        _eager_stances.append(_eager_stances[0])
    else:
        _eager_stances.append(torch.compiler.set_stance("force_eager"))
    return _release_eager


def _release_eager() -> None:
    setter = _eager_stances.pop()
    if not _eager_stances:
        # Turning this stance into the one it replaced also serves whoever has saved it, to restore it later.
        vars(setter.stance).update(vars(setter.prev))
