"""The private Lightning names that saving uses."""

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from guardtrain.integrations.lightning.internals.loops import has_stateful_loaders, is_a, optimizer_steps_a_step
from guardtrain.torch_internals import sharded_save_error

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_BROADCAST_THEIR_PATH = ("FSDPStrategy", "ModelParallelStrategy")
_SHARDING = (*_BROADCAST_THEIR_PATH, "DeepSpeedStrategy")
_COUNTS = ("ready", "started", "processed", "completed")


def gathers_checkpoint(trainer: "Trainer") -> bool:
    """Whether a sharded model is gathered on rank 0 to be saved."""
    strategy = trainer.strategy
    return getattr(strategy, "_state_dict_type", "") == "full" or not getattr(
        strategy, "_save_distributed_checkpoint", True
    )


def is_replicated(trainer: "Trainer") -> bool:
    """Whether each rank has the whole checkpoint. A strategy that shards it has a `save_checkpoint` of its own."""
    saves_as_usual = _defines(trainer.strategy, "save_checkpoint").__name__ == "Strategy"
    return saves_as_usual and not any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers)


def shards_the_model(trainer: "Trainer") -> bool:
    return any(is_a(trainer.strategy, name) for name in _SHARDING)


def saves_to_paths_only(trainer: "Trainer") -> bool:
    """Tell whether the strategy would take a URL for the name of a local folder."""
    strategy = _defines(trainer.strategy, "save_checkpoint")
    resolves_urls = "_resolve_path" in vars(sys.modules[strategy.__module__])  # after Lightning 2.6
    return strategy.__name__ in _SHARDING and not resolves_urls


def loads_rank_zeros_path(trainer: "Trainer") -> bool:
    return _defines(trainer.strategy, "load_checkpoint").__name__ in _BROADCAST_THEIR_PATH


def has_default_writer(trainer: "Trainer") -> bool:
    writers = (_defines(each, "save_checkpoint").__name__ for each in _writers(trainer))
    return all(each in ("TorchCheckpointIO", "AsyncCheckpointIO") for each in writers)


def homes_of_default_writer(trainer: "Trainer") -> set[str]:
    """Name the modules of Lightning's `TorchCheckpointIO`, where the Trainer's writers are or extend that."""
    kinds = (kind for writer in _writers(trainer) for kind in type(writer).__mro__)
    return {kind.__module__ for kind in kinds if kind.__name__ == "TorchCheckpointIO"}


def async_writer(trainer: "Trainer") -> Any:
    """Return the Trainer's `AsyncCheckpointIO`, which calls its own `checkpoint_io` on a thread, or None."""
    return next((writer for writer in _writers(trainer) if is_a(writer, "AsyncCheckpointIO")), None)


def steps_since_users_checkpoint(trainer: "Trainer") -> float:
    """Of those that can be resumed from."""
    full = (each for each in trainer.checkpoint_callbacks if not getattr(each, "save_weights_only", True))
    saved = max((getattr(each, "_last_global_step_saved", 0) for each in full), default=0)
    return (trainer.global_step - saved) / optimizer_steps_a_step(trainer) if saved else math.inf


def is_tuning(error: BaseException | None) -> bool:
    """Whether this is within a search for a batch size or a learning rate, or `error` came out of one."""
    # From the caller on, since a frame that lists itself would keep all the others' variables until a collection.
    frames = [*traceback.walk_stack(sys._getframe(1)), *traceback.walk_tb(error.__traceback__ if error else None)]
    return any(frame.f_code.co_name in ("_scale_batch_size", "_lr_find") for frame, _ in frames)


def is_in_step(trainer: "Trainer") -> bool:
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return bool(batches.processed < batches.ready)


@contextlib.contextmanager
def writing_with(trainer: "Trainer", write: Callable[[Any, str], None], path: str) -> Iterator[None]:
    """Have Lightning's `TorchCheckpointIO`, which builds a file in memory, use `write` for `path`, and wait for it.

    A user's own `CheckpointIO` runs as it is. If it calls Lightning's, that streams too.
    """
    writers = list(_writers(trainer))
    with contextlib.ExitStack() as restore:
        for names in (vars(sys.modules[each]) for each in homes_of_default_writer(trainer)):
            restore.callback(names.__setitem__, "_atomic_save", usual := names.get("_atomic_save"))
            # One of the user's own may be under way in a thread.
            names["_atomic_save"] = lambda data, to, usual=usual: (write if str(to) == path else usual)(data, to)
        for writer in (each for each in reversed(writers) if is_a(each, "AsyncCheckpointIO")):
            if _defines(writer, "save_checkpoint").__name__ == "AsyncCheckpointIO":  # it would clone every tensor
                vars(writer)["save_checkpoint"] = writer.checkpoint_io.save_checkpoint
                restore.callback(vars(writer).pop, "save_checkpoint")
            else:
                restore.callback(setattr, writer, "_error", writer._error)  # or the user's next save would raise ours
                restore.callback(writer.teardown)
        yield


def save_finished_steps(trainer: "Trainer", path: str, *, alone: bool) -> None:
    """Save such that a resume runs each later step and hook once. The Trainer is left as it was.

    It may be between steps, before or in a validation run, or in a batch whose weights are the last step's.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    counters = (
        trainer.fit_loop.epoch_progress,
        epoch_loop.batch_progress,
        epoch_loop.scheduler_progress,
        epoch_loop.automatic_optimization.optim_progress,
        epoch_loop.val_loop.batch_progress,
    )
    with contextlib.ExitStack() as restore:
        restore.callback(setattr, epoch_loop, "_batches_that_stepped", epoch_loop._batches_that_stepped)
        for each in counters:
            restore.callback(each.load_state_dict, each.state_dict())
        _set_progress(trainer)
        if alone:
            trainer.strategy.checkpoint_io.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(False), path)
            return
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except (Exception, sharded_save_error()):
            trainer.strategy.barrier()  # where the ranks that did not fail are waiting
            raise


def _set_progress(trainer: "Trainer") -> None:
    """Lightning tells where to resume from how its counters differ."""
    epoch_loop = trainer.fit_loop.epoch_loop
    progress = (trainer.fit_loop.epoch_progress, epoch_loop.batch_progress, epoch_loop.val_loop.batch_progress)
    epochs, batches, validation = cast("tuple[Any, Any, Any]", progress)
    set_counts(validation.total, validation.total.completed)
    has_stepped = not is_in_step(trainer) and not epoch_loop._should_accumulate()
    if has_stepped and trainer.validating:
        _repeat_validation(validation)
        return
    if has_stepped and batches.total.completed < batches.total.ready:
        return  # in `on_train_batch_end`, where Lightning's own checkpoints are made too
    if not has_stepped and has_stateful_loaders(trainer) and batches.current.ready:
        _pass_over_batches(trainer, epochs, batches)
    is_epoch_over = epochs.current.processed >= epochs.current.started
    if is_epoch_over:
        _close_epoch(trainer, epochs, batches)
    elif not has_stateful_loaders(trainer):
        _repeat_accumulated_batches(trainer, batches)
    _count_step_once(trainer, is_epoch_over=is_epoch_over)


def _repeat_validation(validation: Any) -> None:
    """With a batch that has started, the run is done again, whole."""
    validation.reset_on_run()
    validation.total.increment_by(1)
    validation.total.processed = validation.total.completed = validation.total.ready - 1


def _close_epoch(trainer: "Trainer", epochs: Any, batches: Any) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    for each in (epochs.total, epochs.current):
        set_counts(each, each.processed)
    # Or else a run with max_steps would resume into an empty epoch.
    batches.reset_on_run()
    epoch_loop.scheduler_progress.reset_on_run()
    epoch_loop.automatic_optimization.optim_progress.reset_on_run()


def _repeat_accumulated_batches(trainer: "Trainer", batches: Any) -> None:
    """Gradients are not saved, so the batches that have only added to them are run again."""
    done = batches.current.completed
    again = 0 if done == trainer.num_training_batches else done % trainer.accumulate_grad_batches
    set_counts(batches.total, batches.total.completed - again)
    set_counts(batches.current, done - again)
    batches.is_last_batch = False


def _count_step_once(trainer: "Trainer", *, is_epoch_over: bool) -> None:
    """Where validation seems due, a resume ends this step a second time, and would count it twice."""
    epoch_loop = trainer.fit_loop.epoch_loop
    fetcher: Any = trainer.fit_loop._data_fetcher
    resumes_in_epoch = trainer.max_steps >= 0 if is_epoch_over else not epoch_loop._should_accumulate()
    epoch_loop._batches_that_stepped -= resumes_in_epoch and epoch_loop._should_check_val_fx(fetcher)


def _pass_over_batches(trainer: "Trainer", epochs: Any, batches: Any) -> None:
    """Count what the loader has given as done, or it would run out before Lightning saw the epoch's last batch."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for each in (batches.total, batches.current):
        set_counts(each, each.ready)
    if epoch_loop._num_ready_batches_reached():  # only a failure in the last step comes here, so the fit is over
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        epochs.increment_processed()


def set_counts(tracker: Any, count: int) -> None:
    vars(tracker).update(dict.fromkeys(_COUNTS, count))


def _writers(trainer: "Trainer") -> Iterator[Any]:
    """The Trainer's `CheckpointIO`, and those that it wraps."""
    writer: Any = trainer.strategy.checkpoint_io
    while writer is not None:
        yield writer
        writer = writer.checkpoint_io if is_a(writer, "_WrappingCheckpointIO") else None


def _defines(value: object, method: str) -> type:
    return next(kind for kind in type(value).__mro__ if method in vars(kind))
