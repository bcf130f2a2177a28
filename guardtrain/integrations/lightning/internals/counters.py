"""Lightning's counters, and how the guard rewrites them at a save and at a load.

**What Lightning counts.** Epochs, training batches and validation batches each have a `total` tracker, and a `current`
one that each run resets. A tracker has four counts, which go up one after the other:

==========  ===================================  ===========================================
Count       A training batch                     An epoch
==========  ===================================  ===========================================
ready       has been fetched                     has its data
started     has had `on_train_batch_start`       has had `on_train_epoch_start`
processed   has been run, with any update        has had its last batch and validation run
completed   has had `on_train_batch_end`         has had `on_train_epoch_end`
==========  ===================================  ===========================================

`_batches_that_stepped`, the loggers' x-axis, goes up later still, after the step's validation run.

Lightning stores no position. On a resume it tells where it was from how the counts differ, and that is reliable only
for the hooks in which its own `ModelCheckpoint` saves. The guard saves elsewhere: between steps, before or within a
validation run, and after a failed allocation. So it does two things.

**At a save**, `as_lightning_resumes` rewrites the counters for as long as the checkpoint is built, into a pattern from
which Lightning runs each later step and hook once. That is for a checkpoint which is loaded with no guard.

**For a load with a guard**, `place_now` is read before that rewriting, and is stored as a `Place`. `reset_to` then
takes the place of Lightning's own reset, and sets the counters from the `Place` alone. Once the data has been replayed,
`set_batches_done` counts the epoch's batches, and `end_step` runs what was left of the last step.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from guardtrain.integrations.lightning.internals import loops
from guardtrain.resume.position.follower import is_stateful
from guardtrain.resume.position.stored import Next, Place

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_COUNTS = ("ready", "started", "processed", "completed")

# Reading


def total_batches(trainer: "Trainer") -> int:
    """Return how many training batches the fit has fetched in all."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def is_in_step(trainer: "Trainer") -> bool:
    """Tell whether a training batch has been fetched, and has not been run to its end."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return bool(batches.processed < batches.ready)


def is_step_unfinished(trainer: "Trainer") -> bool:
    """Tell whether some batch has begun whose gradient is not in the weights yet."""
    return not _is_epoch_over(trainer) and (is_in_step(trainer) or loops.is_accumulating(trainer))


def has_stateful_loaders(trainer: "Trainer") -> bool:
    """Tell whether Lightning saves the position of every training loader by itself."""
    return all(map(is_stateful, loops.train_loaders(trainer)))


def would_lose_loader_state(trainer: "Trainer") -> bool:
    """Tell whether the next step is a better place to stop, since between epochs Lightning restores no loader."""
    has_next = trainer.num_training_batches > trainer.accumulate_grad_batches
    return loops.is_last_batch(trainer) and has_next and has_stateful_loaders(trainer)


def place_now(trainer: "Trainer", *, has_validated: bool, keeps_gradients: bool = False) -> Place:
    """Return the last place that a resume can start from. Batches whose gradients are not kept are run again."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = epoch_loop.batch_progress
    done = batches.current.ready
    is_last = epoch_loop._num_ready_batches_reached()
    repeats_batches = is_in_step(trainer) if keeps_gradients else is_step_unfinished(trainer)
    what: Next = "batch"
    if _is_epoch_over(trainer):
        what = "epoch_end" if epochs.completed < epochs.processed else "epoch"
    elif repeats_batches:
        done = min(batches.current.completed, done - 1)
        done -= done % trainer.accumulate_grad_batches
        is_last = False
    elif trainer.validating or batches.current.completed < done:
        what = "step_end" if trainer.validating and has_validated else "validation"
    return Place(
        next=what,
        epoch=epochs.processed,
        batches=done,
        total_batches=batches.total.ready - (batches.current.ready - done),
        steps=epoch_loop._batches_that_stepped,
        is_last=is_last,
        loaded_at=int(max(0, trainer.fit_loop._last_train_dl_reload_epoch)),
        monitored=_monitored_by_schedulers(trainer),
    )


def _monitored_by_schedulers(trainer: "Trainer") -> dict[str, float]:
    monitors = (config.monitor for config in trainer.lr_scheduler_configs if config.monitor)
    metrics = trainer._logger_connector._callback_metrics  # not `callback_metrics`, which may wait for other ranks
    return {name: float(metrics[name]) for name in monitors if name in metrics}


def _is_epoch_over(trainer: "Trainer") -> bool:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(epochs.processed >= epochs.started)


# At a save


@contextlib.contextmanager
def as_lightning_resumes(trainer: "Trainer") -> Iterator[None]:
    """Rewrite the counters meanwhile, so that Lightning's own resume runs each later step and hook once.

    The fit may be between steps, before or in a validation run, or in a batch whose weights are the last step's.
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
        for counter in counters:
            restore.callback(counter.load_state_dict, counter.state_dict())
        _rewrite_for_lightning(trainer)
        yield


def _rewrite_for_lightning(trainer: "Trainer") -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    batches: Any = epoch_loop.batch_progress
    validation: Any = epoch_loop.val_loop.batch_progress
    _set_counts(validation.total, validation.total.completed)
    has_stepped = not is_in_step(trainer) and not epoch_loop._should_accumulate()
    if has_stepped and trainer.validating:
        _repeat_validation(validation)
        return
    if has_stepped and batches.total.completed < batches.total.ready:
        return  # in `on_train_batch_end`, where Lightning's own checkpoints are made too
    if not has_stepped and has_stateful_loaders(trainer) and batches.current.ready:
        _pass_over_batches(trainer)
    is_epoch_over = _is_epoch_over(trainer)
    if is_epoch_over:
        _close_epoch(trainer)
    elif not has_stateful_loaders(trainer):
        _repeat_accumulated_batches(trainer)
    _count_step_once(trainer, is_epoch_over=is_epoch_over)


def _repeat_validation(validation: Any) -> None:
    """Count a validation batch as started and not finished, for which Lightning does the whole run again."""
    validation.reset_on_run()
    validation.total.increment_by(1)
    validation.total.processed = validation.total.ready - 1
    validation.total.completed = validation.total.ready - 1


def _pass_over_batches(trainer: "Trainer") -> None:
    """Count what the loader has given as done, or it would run out before Lightning saw the epoch's last batch."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for tracker in (epoch_loop.batch_progress.total, epoch_loop.batch_progress.current):
        _set_counts(tracker, tracker.ready)
    if epoch_loop._num_ready_batches_reached():  # only a failure in the last step comes here, so the fit is over
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        trainer.fit_loop.epoch_progress.increment_processed()


def _close_epoch(trainer: "Trainer") -> None:
    """Count the epoch as completed, and the next as having no batch yet."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epochs: Any = trainer.fit_loop.epoch_progress
    for tracker in (epochs.total, epochs.current):
        _set_counts(tracker, tracker.processed)
    # Or else a run with max_steps would resume into an empty epoch.
    epoch_loop.batch_progress.reset_on_run()
    epoch_loop.scheduler_progress.reset_on_run()
    epoch_loop.automatic_optimization.optim_progress.reset_on_run()


def _repeat_accumulated_batches(trainer: "Trainer") -> None:
    """Count the batches that have only added to the gradients as not done, since gradients are not saved."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    done = batches.current.completed
    again = 0 if done == trainer.num_training_batches else done % trainer.accumulate_grad_batches
    _set_counts(batches.total, batches.total.completed - again)
    _set_counts(batches.current, done - again)
    batches.is_last_batch = False


def _count_step_once(trainer: "Trainer", *, is_epoch_over: bool) -> None:
    """Take one step off the x-axis where a validation run seems due, since a resume then ends this step again."""
    epoch_loop = trainer.fit_loop.epoch_loop
    resumes_in_epoch = trainer.max_steps >= 0 if is_epoch_over else not epoch_loop._should_accumulate()
    if resumes_in_epoch and epoch_loop._should_check_val_fx(loops.fetcher_of(trainer)):
        epoch_loop._batches_that_stepped -= 1


# At a load


def reset_to(trainer: "Trainer", place: Place) -> None:
    """Set the counters to a place. Lightning's own reset may leave out a validation, an epoch's end or a scheduler."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    torch.set_grad_enabled(True)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()
    monitored = {name: torch.tensor(value) for name, value in place.monitored.items()}
    trainer._logger_connector._callback_metrics.update(monitored)
    if place.next == "epoch_end" and place.is_last:
        # Lightning steps these schedulers after the epoch's hooks, in one of which the checkpoint was saved.
        _set_epochs(trainer, place.epoch - 1)
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    _set_epochs(trainer, place.epoch)
    _set_counts(epoch_loop.batch_progress.total, place.total_batches)
    epoch_loop._batches_that_stepped = place.steps
    fit_loop._last_train_dl_reload_epoch = place.loaded_at
    if place.is_between_epochs:
        return
    fit_loop.epoch_progress.increment_ready()
    fit_loop.epoch_progress.increment_started()
    stages: Any = sys.modules[type(fit_loop).reset.__module__].RestartStage
    fit_loop._restart_stage = stages.RESTARTED_MID_EPOCH  # so no on_train_epoch_start
    fit_loop._resuming_from_checkpoint = True  # so no second `iter`


def follow_accumulation_schedule(trainer: "Trainer") -> None:
    """Apply a `GradientAccumulationScheduler`, which Lightning does not in an epoch that it resumes."""
    for scheduler in loops.callbacks_of(trainer, "GradientAccumulationScheduler"):
        scheduler.on_train_epoch_start(trainer)


def set_batches_done(trainer: "Trainer", batches: int, *, is_last: bool) -> None:
    """Count that many of this epoch's batches as done."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    _set_counts(progress.current, batches)
    progress.is_last_batch = is_last
    loops.fetcher_of(trainer).fetched += batches


def begin_epoch_again(trainer: "Trainer", place: Place) -> None:
    """Begin the epoch's data anew. Lightning's first `iter` came before the sampler was told the epoch."""
    if place.next != "batch":  # the end of the last step is left out, and would have counted it
        trainer.fit_loop.epoch_loop._batches_that_stepped += 1
    iter(loops.fetcher_of(trainer))


def end_step(trainer: "Trainer", *, has_validated: bool) -> None:
    """Run what follows a step's last batch: a validation run if one is due and has not run, and the counting."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop._skip_next_val = has_validated
    epoch_loop.on_advance_end(loops.fetcher_of(trainer))


def finish_last_epoch(trainer: "Trainer") -> None:
    """Run what is left of an epoch, if Lightning takes the fit for done and would leave that out."""
    loop = trainer.fit_loop
    has_run_all_steps = 0 <= trainer.max_steps <= trainer.global_step
    if has_run_all_steps or loops.stops_early(trainer):
        loop.on_advance_start()
        loop.advance()
        loop.on_advance_end()
        loop.on_iteration_done()


def _set_epochs(trainer: "Trainer", count: int) -> None:
    for tracker in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        _set_counts(tracker, count)


def _set_counts(tracker: object, count: int) -> None:
    vars(tracker).update(dict.fromkeys(_COUNTS, count))
