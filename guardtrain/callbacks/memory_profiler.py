"""`MemoryProfiler`: `trace` over chosen training steps, logged to TensorBoard."""

import numbers
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from guardtrain.common.dirpaths import check_dirpath
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import describe_fault
from guardtrain.integrations.lightning.base import Callback
from guardtrain.integrations.lightning.internals.loops import (
    current_step,
    event_writer,
    is_accumulating,
    namespace_of,
    tensorboard_logger,
)
from guardtrain.log.write.writers import EventFile
from guardtrain.patching import lookup
from guardtrain.profiling.publish import profile_event
from guardtrain.profiling.tracing import TraceRecorder

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class MemoryProfiler(Callback):
    """Trace chosen training steps, and log tables by module, operator and line, and a chart, under ``profile/``.

    A compiled model runs in eager during those steps. Every rank traces, and rank 0 logs.

    Args:
        steps: A step, or several, as on the logger's x-axis, which starts at 0. A step is all the batches that go
            into one optimizer step.
        dirpath: The folder of the log if there is no TensorBoardLogger. None: ``default_root_dir/guardtrain/profile``.

    Raises:
        ValueError: If `steps` is empty, or holds anything but whole numbers from 0 up, or `dirpath` is not a folder.

    Example:
        >>> trainer = Trainer(callbacks=[MemoryProfiler(steps=[0, 100])])
    """

    def __init__(
        self, *, steps: int | list[int] | Iterable[int], dirpath: str | os.PathLike[str] | None = None
    ) -> None:
        self._dirpath = None if dirpath == "" else check_dirpath(dirpath)
        self._steps = _check_steps(steps)
        self._recorder: TraceRecorder | None = None
        self._step: int | None = None
        self._is_on = True

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._step = None
        faults = Faults(lambda feature, error: warnings.warn(describe_fault(feature, error), stacklevel=1))
        needed = (Feature.WATCHING, Feature.TRACING)
        self._is_on = all(lookup.require(feature, faults, namespace_of(trainer)) for feature in needed)

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if not self._is_on:
            return
        step = current_step(trainer)
        if step != self._step:
            self._finish(trainer)
        if step not in self._steps:
            return
        if self._recorder is None:
            self._recorder = TraceRecorder(pl_module)
            self._step = step
            for optimizer in trainer.optimizers:
                self._recorder.note_optimizer(optimizer)
        self._recorder.stop()  # a batch that the module skipped may have had no end
        self._recorder.origins.outer_phase = "forward"  # training_step is not called as a module is
        self._recorder.start()

    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: Any) -> None:
        if self._recorder is not None and pl_module.automatic_optimization:
            self._recorder.origins.outer_phase = "other"

    def on_train_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        if self._recorder is not None:
            self._recorder.stop()
            if not is_accumulating(trainer):
                self._finish(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._recorder is not None:
            self._recorder.stop()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._finish(trainer)
        if self._is_on and self._step is None and trainer.is_global_zero:
            warnings.warn(
                f"MemoryProfiler traced nothing. This run took none of steps={self._steps!r}, and ended before step "
                f"{current_step(trainer)}. Steps are counted from 0.",
                stacklevel=1,
            )

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        # A step that ran out of memory is the one whose trace is wanted most.
        self._finish(trainer)

    def _finish(self, trainer: "Trainer") -> None:
        """End the trace that is under way, if one is, and log it."""
        recorder = self._recorder
        self._recorder = None
        if recorder is None or self._step is None:
            return
        recorder.stop()
        if not trainer.is_global_zero:
            return
        event = profile_event(recorder, self._step)
        if (logger := tensorboard_logger(trainer)) is not None:
            writer = event_writer(logger)
            writer.add_event(event)
            writer.flush()
            return
        folder = self._dirpath or os.path.join(trainer.default_root_dir, "guardtrain", "profile")
        try:
            EventFile(folder, f".profile{self._step}").write([event])
        except OSError as error:
            warnings.warn(f"MemoryProfiler could not log step {self._step}. Training goes on. {error}", stacklevel=1)


def _check_steps(steps: Any) -> range | list[int]:
    if isinstance(steps, range) and steps and min(steps[0], steps[-1]) >= 0:
        return steps
    is_list = isinstance(steps, Iterable) and not isinstance(steps, (str, bytes, range))
    given = list(steps) if is_list else [steps]
    whole = [int(step) for step in given if isinstance(step, numbers.Integral) and not isinstance(step, bool)]
    if not whole or len(whole) < len(given) or min(whole) < 0:
        raise ValueError(f"steps={steps!r} must be one or more whole numbers from 0 up, such as [0, 100] or range(3).")
    return sorted(set(whole))
