"""Changing for a while how dynamo behaves in the whole process."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from guardtrain.patching import lookup
from guardtrain.patching.patches import Patches

_config = lookup.find("torch._dynamo:config")

# With these a user asks dynamo to raise at a recompilation. Torch 2.6 calls the second one by the third name.
_STRICT_SETTINGS = [
    name
    for name in ("error_on_recompile", "fail_on_recompile_limit_hit", "fail_on_cache_limit_hit")
    if hasattr(_config, name)
]
_LONGEST_REASON = 300

# Runs may overlap, and end in any order. The first applies these patches, and the last removes them.
_survival_patches = Patches()
_surviving_runs: list[Callable[[], bool]] = []  # the `has_intervened` of each run that is under way

_eager_stances: list[Any] = []  # the same stance, once for each caller of `force_eager` that has not released it


@contextlib.contextmanager
def changing_shapes_made_dynamic() -> Iterator[None]:
    """Undo ``dynamic=False`` for whatever is compiled within the context.

    That argument sets dynamo's config anew on each call, so the change is made as each compilation starts.
    """
    handler = torch._dynamo.callback.callback_handler
    while_compiling = contextlib.ExitStack()

    def start(*_: object) -> None:
        while_compiling.enter_context(_config.patch(automatic_dynamic_shapes=True))

    def end(*_: object) -> None:
        while_compiling.close()

    with Patches() as patches:
        handler.register_start_callback(start)
        patches.on_removal(partial(_unregister, handler.remove_start_callback, start))
        handler.register_end_callback(end)
        patches.on_removal(partial(_unregister, handler.remove_end_callback, end))
        yield


def _unregister(remove: Callable[[Any], object], callback: object) -> None:
    with contextlib.suppress(ValueError):  # a reset of dynamo has dropped it
        remove(callback)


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
        with lenient_settings():
            return usual(*args, **kwargs)

    _survival_patches.replace(converter, "__call__", convert_leniently)
    logger = logging.getLogger("torch._dynamo.convert_frame")
    logger.addFilter(_shorten_failure)
    _survival_patches.on_removal(partial(logger.removeFilter, _shorten_failure))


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
