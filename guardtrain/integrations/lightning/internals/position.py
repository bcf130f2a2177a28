"""The private Lightning names that a fit's position uses."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch

from guardtrain.integrations.lightning.internals.loops import is_a, is_accumulating, stops_early
from guardtrain.integrations.lightning.internals.saving import is_in_step, set_counts
from guardtrain.patching.wrapping import wrap
from guardtrain.resume.position.stored import Next, Place

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Around = Callable[[Callable[[], object]], None]


def hook_into_data(
    trainer: "Trainer", *, load: Around, before_iterating: Callable[[], None], run_epoch: Around
) -> list[Callable[[], None]]:
    """Returns their undoings.

    Args:
        load: Around the making of the training loaders, which ends with their first `iter`.
        before_iterating: Just before that `iter`.
        run_epoch: Around the start of an epoch's batches, which is where any later one comes.
    """
    fit_loop = trainer.fit_loop

    def setup_data(usual: Callable[[], None]) -> None:
        is_due = trainer.fit_loop._combined_loader is None or trainer.fit_loop._should_reload_train_dl
        load(usual) if is_due else usual()

    def load_states(usual: Callable[[], None]) -> None:
        usual()
        before_iterating()

    return [
        wrap(fit_loop, "setup_data", setup_data),
        wrap(fit_loop, "_load_combined_loader_states", load_states),
        wrap(fit_loop.epoch_loop, "on_run_start", lambda usual, fetcher: run_epoch(lambda: usual(fetcher))),
    ]


def hook_into_reset(trainer: "Trainer", reset: Around) -> Callable[[], None]:
    """Put `reset` around Lightning's working out where to resume. Return the undoing."""
    return wrap(trainer.fit_loop, "reset", reset)


def iterate_over(trainer: "Trainer", iterables: list[Any]) -> Callable[[], None]:
    """Until the undoing that it returns, an `iter` takes these for the loaders, and keeps them."""
    combined: Any = trainer.fit_loop._combined_loader
    loaders, combined._flattened = combined._flattened, iterables
    return lambda: setattr(combined, "_flattened", loaders)


def is_iterating_over(trainer: "Trainer", iterables: list[Any]) -> bool:
    combined: Any = trainer.fit_loop._combined_loader
    return combined is not None and getattr(combined._iterator, "iterables", None) is iterables


def hands_over_the_iterator(trainer: "Trainer") -> bool:
    """As it does to a `training_step` that takes `dataloader_iter`."""
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def fetches_ahead(trainer: "Trainer") -> bool:
    """One batch, to see the end of data that has no length."""
    return getattr(trainer.fit_loop._data_fetcher, "length", 0) is None


def is_step_unfinished(trainer: "Trainer") -> bool:
    return not _is_epoch_over(trainer) and (is_in_step(trainer) or is_accumulating(trainer))


def place_now(trainer: "Trainer", *, has_validated: bool, keeps_gradients: bool = False) -> Place:
    """Return the last place that a resume can start from. Batches whose gradients are not kept are run again."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epochs, batches = cast("tuple[Any, Any]", (trainer.fit_loop.epoch_progress.current, epoch_loop.batch_progress))
    done, is_last = batches.current.ready, epoch_loop._num_ready_batches_reached()
    what: Next = "batch"
    if _is_epoch_over(trainer):
        what = "epoch_end" if epochs.completed < epochs.processed else "epoch"
    elif is_in_step(trainer) if keeps_gradients else is_step_unfinished(trainer):
        done = min(batches.current.completed, done - 1)
        done, is_last = done - done % trainer.accumulate_grad_batches, False
    elif trainer.validating or batches.current.completed < done:
        what = "step_end" if trainer.validating and has_validated else "validation"
    monitors = (each.monitor for each in trainer.lr_scheduler_configs if each.monitor)
    metrics = trainer._logger_connector._callback_metrics  # not `callback_metrics`, which may wait for other ranks
    return Place(
        what,
        epochs.processed,
        done,
        batches.total.ready - (batches.current.ready - done),
        epoch_loop._batches_that_stepped,
        is_last,
        int(max(0, trainer.fit_loop._last_train_dl_reload_epoch)),
        {name: float(metrics[name]) for name in monitors if name in metrics},
    )


def reset_to(trainer: "Trainer", place: Place) -> None:
    """In place of Lightning's own restart, which leaves out a validation, an epoch's end or a scheduler's step."""
    epoch_loop, fit_loop = trainer.fit_loop.epoch_loop, trainer.fit_loop
    torch.set_grad_enabled(True)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()
    trainer._logger_connector._callback_metrics.update({name: torch.tensor(at) for name, at in place.monitored.items()})
    _set_epochs(trainer, place.epoch - (place.next == "epoch_end"))
    if place.next == "epoch_end" and place.is_last:
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    _set_epochs(trainer, place.epoch)
    set_counts(epoch_loop.batch_progress.total, place.total_batches)
    epoch_loop._batches_that_stepped = place.steps
    trainer.fit_loop._last_train_dl_reload_epoch = place.loaded_at
    if place.is_between_epochs:
        return
    fit_loop.epoch_progress.increment_ready()
    fit_loop.epoch_progress.increment_started()
    stages: Any = sys.modules[type(fit_loop).reset.__module__].RestartStage
    trainer.fit_loop._restart_stage = stages.RESTARTED_MID_EPOCH  # so no on_train_epoch_start
    trainer.fit_loop._resuming_from_checkpoint = True  # so no second `iter`


def follow_accumulation_schedule(trainer: "Trainer") -> None:
    """Lightning does not, in an epoch that it resumes."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if is_a(callback, "GradientAccumulationScheduler"):
            callback.on_train_epoch_start(trainer)


def set_batches_done(trainer: "Trainer", batches: int, *, is_last: bool) -> None:
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, cast("Any", trainer.fit_loop._data_fetcher)
    set_counts(epoch_loop.batch_progress.current, batches)
    epoch_loop.batch_progress.is_last_batch = is_last
    fetcher.fetched += batches


def begin_epoch_again(trainer: "Trainer", place: Place) -> None:
    """Its data only. The sampler has been told the epoch since Lightning's first `iter`."""
    trainer.fit_loop.epoch_loop._batches_that_stepped += place.next != "batch"
    iter(cast("Any", trainer.fit_loop._data_fetcher))


def refetch(trainer: "Trainer", repeats: list[bool]) -> None:
    """After the loaders have moved. Each of them `repeats` if it has run out in this epoch already."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    combined = fetcher.iterator._iterator
    if hasattr(combined, "_consumed"):
        combined._consumed = repeats
    if fetches_ahead(trainer):
        fetcher.batches, fetcher.done = [], False
        try:
            fetcher.batches.append(next(fetcher))
        except StopIteration:
            fetcher.done = True


def end_step(trainer: "Trainer", *, has_validated: bool) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop._skip_next_val = has_validated
    epoch_loop.on_advance_end(cast("Any", trainer.fit_loop._data_fetcher))


def finish_last_epoch(trainer: "Trainer") -> None:
    """Run what is left of an epoch, if Lightning takes the fit for done and would leave that out."""
    loop = trainer.fit_loop
    has_run_all_steps = 0 <= trainer.max_steps <= trainer.global_step
    if has_run_all_steps or stops_early(trainer):
        loop.on_advance_start()
        loop.advance()
        loop.on_advance_end()
        loop.on_iteration_done()


def after_loading_validation_data(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` whenever the fit's validation loaders may have been made. Return the undoing."""

    def setup_data(usual: Callable[[], None]) -> None:
        usual()
        action()

    return wrap(trainer.fit_loop.epoch_loop.val_loop, "setup_data", setup_data)


def load_validation_data(trainer: "Trainer") -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def _is_epoch_over(trainer: "Trainer") -> bool:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(epochs.processed >= epochs.started)


def _set_epochs(trainer: "Trainer", count: int) -> None:
    for each in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        set_counts(each, count)
