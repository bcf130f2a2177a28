"""The private Lightning names that watching a run uses."""

import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.patching.wrapping import wrap
from guardtrain.policy.observations import ValidationProgress

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a Lightning class of either namespace."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def trainer_being_built() -> "Trainer | None":
    """The Trainer that is asking its entry points for callbacks, which it does not tell them."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "on_trainer_init")
    return next((getattr(frame.f_locals.get("self"), "trainer", None) for frame in frames), None)


def guards_folder(trainer: "Trainer", dirpath: str | None) -> str:
    return dirpath or os.path.join(trainer.default_root_dir, "guardtrain")


def stops_early(trainer: "Trainer") -> bool:
    has_least_epochs = trainer.current_epoch >= (trainer.min_epochs or 0)
    return trainer.should_stop and has_least_epochs and trainer.global_step >= (trainer.min_steps or 0)


def is_finishing(trainer: "Trainer") -> bool:
    """Tell whether the fit has come so far that a resume from here would not end as the fit itself does."""
    is_past_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    return is_past_epochs or 0 <= trainer.max_steps <= trainer.global_step or stops_early(trainer)


def current_step(trainer: "Trainer") -> int:
    """The loggers' x-axis. Unlike `global_step`, it does not double with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def optimizer_steps_a_step(trainer: "Trainer") -> int:
    """With several optimizers, `global_step` runs faster than the x-axis."""
    return max(1, round(trainer.global_step / (current_step(trainer) + 1)))


def is_accumulating(trainer: "Trainer") -> bool:
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop.epoch_loop._should_accumulate()


def ending_step(trainer: "Trainer") -> int | None:
    """The `current_step`, unless it `is_accumulating`. It runs after every batch, so it calls neither."""
    loop = trainer.fit_loop.epoch_loop
    return None if trainer.accumulate_grad_batches > 1 and loop._should_accumulate() else loop._batches_that_stepped


def is_last_batch(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def batches_this_epoch(trainer: "Trainer") -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def evaluation_batches_to_go(trainer: "Trainer", stage: str) -> float:
    loop = getattr(trainer, f"{stage}_loop")
    return float(sum(loop.max_batches) - loop.batch_progress.current.ready)


def batches_to_validation(trainer: "Trainer") -> float:
    """Within a fit; infinite if none is in sight."""
    epoch_loop, every = trainer.fit_loop.epoch_loop, trainer.val_check_batch
    fetcher = trainer.fit_loop._data_fetcher
    if fetcher is None or not epoch_loop._should_check_val_epoch():  # the sanity check comes before the data
        return math.inf
    if every is None or math.isinf(every):  # by the clock, or at the end of a stream
        return 0 if epoch_loop._should_check_val_fx(fetcher) else math.inf
    progress = epoch_loop.batch_progress
    return -(progress.total if trainer.check_val_every_n_epoch is None else progress.current).ready % every


def ends_a_stream_unvalidated(trainer: "Trainer") -> bool:
    return math.isinf(trainer.num_training_batches) and is_last_batch(trainer) and batches_to_validation(trainer) > 0


def validation_progress(trainer: "Trainer") -> ValidationProgress:
    epoch_loop = trainer.fit_loop.epoch_loop
    batches_run = epoch_loop.val_loop.batch_progress.current.ready
    return ValidationProgress(batches_run, sum(epoch_loop.val_loop.max_batches) - batches_run)


def is_logging_step(trainer: "Trainer") -> bool:
    return trainer._logger_connector.should_update_logs


def tensorboard_logger(trainer: "Trainer") -> Any:
    return next((logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")), None)


def event_writer(logger: Any) -> Any:
    """The writer of a TensorBoardLogger's own file: TensorBoard may follow only one live file a folder."""
    return logger.experiment._get_file_writer().event_writer


def wandb_row(logger: Any, scalars: Mapping[str, float], step: int) -> dict[str, float]:
    """What a WandbLogger's `log_metrics` would commit."""
    prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR
    axis = {} if logger._wandb_init.get("sync_tensorboard") else {"trainer/global_step": step}
    return {prefix + tag: value for tag, value in scalars.items()} | axis


def train_loaders(trainer: "Trainer") -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def evaluation_loaders(trainer: "Trainer", stage: str) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop.val_loop if stage == "fit" else getattr(trainer, f"{stage}_loop")
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_stateful_loaders(trainer: "Trainer") -> bool:
    return all(map(is_stateful, train_loaders(trainer)))


def would_lose_loader_state(trainer: "Trainer") -> bool:
    """Whether the next step is a better place to stop: between epochs, Lightning does not restore a loader."""
    has_next = trainer.num_training_batches > trainer.accumulate_grad_batches
    return is_last_batch(trainer) and has_next and has_stateful_loaders(trainer)


def is_spawned(trainer: "Trainer") -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def is_a_ranks_stop(error: BaseException) -> bool:
    """Tell whether it is torch's report, in the parent, of a spawned rank that the guard has stopped."""
    return is_a(error, "ProcessRaisedException") and ".MemoryLimitReached: stopped after step" in str(error)


def report_failures(trainer: "Trainer", on_failure: Callable[[BaseException], None]) -> None:
    """Stand in for `on_exception` in a spawned rank: Lightning calls that hook in the parent only."""

    def advance(run_epoch: Callable[[], None]) -> None:
        try:
            run_epoch()
        except BaseException as error:
            on_failure(error)
            raise

    wrap(trainer.fit_loop, "advance", advance)


def after_this_step(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once all hooks of the current batch have run, and before the next batch is fetched.

    No hook lies there. After an epoch's last batch, it waits for the end of the epoch too.

    Returns:
        A function that cancels it.
    """

    def on_advance_end(finish_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        cancel()
        finish_step(*args, **kwargs)
        action()

    loop = trainer.fit_loop if is_last_batch(trainer) else trainer.fit_loop.epoch_loop
    cancel = wrap(loop, "on_advance_end", on_advance_end)
    return cancel


def before_each_validation(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` before any hook of each of a fit's validation runs. Returns a function that ends that."""
    return wrap(trainer.fit_loop.epoch_loop.val_loop, "run", partial(_run_after, action))


def around_each_validation(
    trainer: "Trainer", context: Callable[[], AbstractContextManager[None]]
) -> Callable[[], None]:
    """Enclose each of a fit's validation runs, and all its hooks. Return a function that ends that."""

    def run(usual: Callable[[], object]) -> object:
        with context():
            return usual()

    return wrap(trainer.fit_loop.epoch_loop.val_loop, "run", run)


def _run_after(action: Callable[[], None], run: Callable[[], object]) -> object:
    action()
    return run()
