"""Every private Lightning name that guardtrain uses. tests/test_upstream.py fails when one moves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a Lightning class of either namespace."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def current_step(trainer: "Trainer") -> int:
    """The loggers' x-axis. Unlike `global_step`, it does not double with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_last_batch(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def batches_this_epoch(trainer: "Trainer") -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def evaluation_batches_to_go(trainer: "Trainer", stage: str) -> float:
    loop = getattr(trainer, f"{stage}_loop")
    return float(sum(loop.max_batches) - loop.batch_progress.current.ready)


def gathers_checkpoint(trainer: "Trainer") -> bool:
    """Whether a sharded model is gathered on rank 0 to be saved."""
    strategy = trainer.strategy
    return getattr(strategy, "_state_dict_type", "") == "full" or not getattr(
        strategy, "_save_distributed_checkpoint", True
    )


def is_logging_step(trainer: "Trainer") -> bool:
    return trainer._logger_connector.should_update_logs


def tensorboard_logger(trainer: "Trainer") -> Any:
    return next((logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")), None)


def event_writer(logger: Any) -> Any:
    """The writer of a TensorBoardLogger's own file: TensorBoard may follow only one live file a folder."""
    return logger.experiment._get_file_writer().event_writer


def train_loaders(trainer: "Trainer") -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def is_spawned(trainer: "Trainer") -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def after_this_step(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once all hooks of the current batch have run, and before the next batch is fetched.

    No hook lies there. After an epoch's last batch, it waits for the end of the epoch too.

    Returns:
        A function that cancels it.
    """
    loop: Any = trainer.fit_loop if is_last_batch(trainer) else trainer.fit_loop.epoch_loop
    finish_step = loop.on_advance_end

    def cancel() -> None:
        vars(loop).pop("on_advance_end", None)

    def on_advance_end(*args: Any, **kwargs: Any) -> None:
        cancel()
        finish_step(*args, **kwargs)
        action()

    loop.on_advance_end = on_advance_end
    return cancel


def save_between_steps(trainer: "Trainer", path: str) -> None:
    """Save a checkpoint from `after_this_step`, such that a resume runs every later step once."""
    epoch_loop = trainer.fit_loop.epoch_loop
    # If validation has just run in mid-epoch, a resume ends this step a second time, and would count it twice.
    counts_twice = not is_last_batch(trainer) and epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    epoch_loop._batches_that_stepped -= counts_twice
    try:
        trainer.save_checkpoint(path, weights_only=False)
    except Exception:
        trainer.strategy.barrier()  # where the ranks that did not fail are waiting
        raise
    finally:
        epoch_loop._batches_that_stepped += counts_twice
    if is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO"):
        trainer.strategy.checkpoint_io.teardown()  # waits for the write
