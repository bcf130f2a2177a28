"""`MemoryGuard`, the callback that tracks, diagnoses, falls back, saves and resumes."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from guardtrain.compiling.rungs import RungSpec
from guardtrain.engine.options import check_options
from guardtrain.events import Event
from guardtrain.integrations.lightning.hooks import StatefulCallback
from guardtrain.supervisor.protocol import supervision


class _BeforeLoggersOpen:
    """Stands in for a hook. Lightning gives each callback the module's `log_dict` just before it opens the loggers."""

    def __set__(self, guard: "MemoryGuard", log_dict: Any) -> None:
        vars(guard)["log_dict"] = log_dict
        module = getattr(log_dict, "__self__", None)
        if module is not None and (guard._options.resume or supervision()):
            from guardtrain.resume.loggers.runs import before_loggers_open

            before_loggers_open(module.trainer.loggers)


class MemoryGuard(StatefulCallback):
    """Tracks memory each step, names a leak, falls back from a leaky compiler, and saves the job before its limit.

    Args:
        compile: None or False compiles nothing. Otherwise True, or a rung: ``"eager"``, a mode, a backend,
            ``"backend:mode"``, or a dict of ``torch.compile`` arguments.
        fallback: A rung, or a list of them, which the whole model follows; [] is never. None tries the smallest cure
            first, part by part, and then inductor, aot_eager and eager, from below `compile`.
        max_growth: The sustained growth, on host or device, that triggers a fallback: a size, or a share of the limit.
        host_limit: Bounds this rank's unreclaimable memory, workers included. None is the tightest of container,
            scheduler and machine.
        device_limit: Bounds peak allocated memory plus what lies outside torch's allocator. None is the most that this
            process could have.
        on_limit: ``"stop"`` saves checkpoints as a limit nears, and at it raises `MemoryLimitReached`; ``"warn"``
            never saves, recycles workers, spills or stops.
        on_oom: After a failed allocation, ``"raise"`` saves if that is safe, and lets the error through; ``"skip"``
            drops the batch, and trains on.
        resume: Text is the job's name, and a fit resumes the interrupted fit of that name. True resumes only a
            fit that started exactly as this one does. Either way, SIGTERM saves after the step under way.
        spill: True moves the tensors and arrays that the program keeps to a local disk when the host limit nears, so
            that the job goes on. A path is the folder to move them to. False never moves them.
        ignore: Glob patterns of holders that grow on purpose. They are forecast, but never called a leak.
        dirpath: For checkpoints, and for the log if there is no TensorBoardLogger. None is ``guardtrain`` in the
            Trainer's `default_root_dir`.
        on_event: Called with each `Event`, on the rank that saw it; with a `checkpoint` or a `stop` that the ranks make
            together, on every rank, after the save.

    Raises:
        ValueError: If an option is not valid; or, as a run starts, if `compile` is given for a compiled model.

    Example::

        trainer = L.Trainer(callbacks=[MemoryGuard(compile="max-autotune")])
    """

    log_dict = _BeforeLoggersOpen()

    def __init__(
        self,
        *,
        compile: bool | RungSpec | None = None,
        fallback: RungSpec | Sequence[RungSpec] | None = None,
        max_growth: float | str = "10%",
        host_limit: float | str | None = None,
        device_limit: float | str | None = None,
        on_limit: str = "stop",
        on_oom: str = "raise",
        resume: bool | str = False,
        spill: bool | str | os.PathLike[str] = True,
        ignore: str | Sequence[str] = (),
        dirpath: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        super().__init__(check_options(locals()))
