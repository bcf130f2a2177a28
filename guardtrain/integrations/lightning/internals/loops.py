"""Reading where a Trainer's loops are, and what the Trainer has."""

import math
import os
import sys
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from guardtrain.policy.observations import ValidationProgress

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def is_a(value: object, class_name: str) -> bool:
    """Tell whether the value is an instance of a class with that name, and so of either namespace's."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


# What the Trainer has


def trainer_being_built() -> "Trainer | None":
    """Find on the stack the Trainer that is asking its entry points for callbacks. Lightning does not tell them."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "on_trainer_init")
    return next((getattr(frame.f_locals.get("self"), "trainer", None) for frame in frames), None)


def namespace_of(trainer: "Trainer") -> str:
    """Name the package that the Trainer comes from: ``lightning.pytorch`` or ``pytorch_lightning``."""
    modules = [kind.__module__ for kind in type(trainer).__mro__]
    found = (name for name in NAMESPACES for module in modules if module.startswith(f"{name}."))
    return next(found, NAMESPACES[0])


def guards_folder(trainer: "Trainer", dirpath: str | None) -> str:
    """Return the folder in which a guard with that `dirpath` keeps its files."""
    return dirpath or os.path.join(trainer.default_root_dir, "guardtrain")


def callbacks_of(trainer: "Trainer", class_name: str = "object") -> list[Any]:
    """List the Trainer's callbacks, or only those of one class."""
    return [callback for callback in trainer.callbacks if is_a(callback, class_name)]  # type: ignore[attr-defined]


def checkpoint_folders(trainer: "Trainer") -> list[str]:
    """List the folders of the user's checkpoint callbacks, as far as they are known."""
    folders = (getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)
    return [str(folder) for folder in folders if folder]


def train_loaders(trainer: "Trainer") -> list[Any]:
    """List the training loaders. There are none before Lightning has made them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def evaluation_loaders(trainer: "Trainer", stage: str) -> list[Any]:
    """List the loaders of a stage that does not train, or a fit's validation loaders."""
    loop = trainer.fit_loop.epoch_loop.val_loop if stage == "fit" else getattr(trainer, f"{stage}_loop")
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def fetcher_of(trainer: "Trainer") -> Any:
    """Return the object that fetches the training batches, or None before the loaders are made."""
    return trainer.fit_loop._data_fetcher


def is_spawned(trainer: "Trainer") -> bool:
    """Tell whether the ranks are processes that this call of the Trainer has spawned or forked."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def is_a_ranks_stop(error: BaseException) -> bool:
    """Tell whether the error is torch's report, in the parent, of a spawned rank that the guard has stopped."""
    return is_a(error, "ProcessRaisedException") and ".MemoryLimitReached: stopped after step" in str(error)


# Where the loops are


def current_step(trainer: "Trainer") -> int:
    """Return the step on the loggers' x-axis. Unlike `global_step`, it does not double with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def optimizer_steps_a_step(trainer: "Trainer") -> int:
    """Estimate how far `global_step` goes in one step of the x-axis, which is further with several optimizers."""
    return max(1, round(trainer.global_step / (current_step(trainer) + 1)))


def is_accumulating(trainer: "Trainer") -> bool:
    """Tell whether the current batch only adds to the gradients."""
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop.epoch_loop._should_accumulate()


def ending_step(trainer: "Trainer") -> int | None:
    """Return the `current_step`, or None while it `is_accumulating`. It runs after every batch, so it calls neither."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.accumulate_grad_batches > 1 and loop._should_accumulate():
        return None
    return loop._batches_that_stepped


def is_last_batch(trainer: "Trainer") -> bool:
    """Tell whether the current batch is its epoch's last."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def batches_this_epoch(trainer: "Trainer") -> int:
    """Count the batches that this epoch has fetched."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def stops_early(trainer: "Trainer") -> bool:
    """Tell whether something has set `should_stop`, and `min_epochs` and `min_steps` allow that."""
    has_least_epochs = trainer.current_epoch >= (trainer.min_epochs or 0)
    return trainer.should_stop and has_least_epochs and trainer.global_step >= (trainer.min_steps or 0)


def is_finishing(trainer: "Trainer") -> bool:
    """Tell whether the fit has come so far that a resume from here would not end as the fit itself does."""
    is_past_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    return is_past_epochs or 0 <= trainer.max_steps <= trainer.global_step or stops_early(trainer)


def evaluation_batches_to_go(trainer: "Trainer", stage: str) -> float:
    """Count the batches that are left of a stage that does not train."""
    loop = getattr(trainer, f"{stage}_loop")
    return float(sum(loop.max_batches) - loop.batch_progress.current.ready)


def batches_to_validation(trainer: "Trainer") -> float:
    """Count the training batches before the fit's next validation run. They are infinite if none is in sight."""
    epoch_loop = trainer.fit_loop.epoch_loop
    every = trainer.val_check_batch
    fetcher = fetcher_of(trainer)
    if fetcher is None or not epoch_loop._should_check_val_epoch():  # the sanity check comes before the data
        return math.inf
    if every is None or math.isinf(every):  # by the clock, or at the end of a stream
        return 0 if epoch_loop._should_check_val_fx(fetcher) else math.inf
    progress = epoch_loop.batch_progress
    counted = progress.total if trainer.check_val_every_n_epoch is None else progress.current
    return -counted.ready % every


def ends_a_stream_unvalidated(trainer: "Trainer") -> bool:
    """Tell whether the current batch is a stream's last, with no validation run after it."""
    return math.isinf(trainer.num_training_batches) and is_last_batch(trainer) and batches_to_validation(trainer) > 0


def validation_progress(trainer: "Trainer") -> ValidationProgress:
    """Return how far the fit's current validation run has come."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    batches_run = loop.batch_progress.current.ready
    return ValidationProgress(batches_run, sum(loop.max_batches) - batches_run)


# The loggers


def is_logging_step(trainer: "Trainer") -> bool:
    """Tell whether Lightning logs this step, by `log_every_n_steps`."""
    return trainer._logger_connector.should_update_logs


def tensorboard_logger(trainer: "Trainer") -> Any:
    """Return the Trainer's first TensorBoardLogger, or None."""
    return next((logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")), None)


def event_writer(logger: Any) -> Any:
    """Return the writer of a TensorBoardLogger's own file. TensorBoard may follow only one live file in a folder."""
    return logger.experiment._get_file_writer().event_writer


def wandb_row(logger: Any, scalars: Mapping[str, float], step: int) -> dict[str, float]:
    """Return the row that a WandbLogger's `log_metrics` would commit."""
    prefix = logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""
    row = {prefix + tag: value for tag, value in scalars.items()}
    if not logger._wandb_init.get("sync_tensorboard"):
        row["trainer/global_step"] = step
    return row
