"""Stepping into a Trainer at the moments for which Lightning has no hook. Each patch is given to a `Patches`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.integrations.lightning.internals.loops import is_last_batch
from guardtrain.integrations.lightning.internals.saving import is_tuning
from guardtrain.patching.patches import Patches, Undo

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Action = Callable[[], None]
Around = Callable[[Callable[[], object]], object]  # is given Lightning's own method, and has to call it
Restore = Callable[[Any, bool | None], None]  # takes a checkpoint's path and `weights_only`

# Before training


def around_restoring(trainer: "Trainer", patches: Patches, around: Callable[[Restore, Any, bool | None], None]) -> None:
    """Have `around` load the fit's checkpoint. It is given Lightning's own way, and the arguments for that."""

    def restore(usual: Restore, path: Any = None, weights_only: bool | None = None) -> None:
        around(usual, path, weights_only)

    patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)


def after_optimizers(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` once the optimizers are made, and before `on_fit_start`."""

    def setup(usual: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        usual(trainer)
        action()

    patches.wrap(trainer.strategy, "setup", setup)


def around_reset(trainer: "Trainer", patches: Patches, around: Around) -> Undo:
    """Put `around` around the method in which Lightning works out where to resume."""
    return patches.wrap(trainer.fit_loop, "reset", around)


def before_first_epoch(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` after the last `on_train_start`."""
    patches.wrap(trainer.fit_loop, "on_run_start", partial(_after_unless_tuning, action))


# The data


def around_loading_data(trainer: "Trainer", patches: Patches, around: Around) -> None:
    """Put `around` around each making of the training loaders, which ends with their first `iter`."""

    def setup_data(usual: Action) -> None:
        if trainer.fit_loop._combined_loader is None or trainer.fit_loop._should_reload_train_dl:
            around(usual)
        else:
            usual()

    patches.wrap(trainer.fit_loop, "setup_data", setup_data)


def before_first_iteration(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` once the training loaders are made and have loaded their states, just before their first `iter`."""
    patches.wrap(trainer.fit_loop, "_load_combined_loader_states", partial(_after, action))


def around_starting_batches(trainer: "Trainer", patches: Patches, around: Around) -> None:
    """Put `around` around the start of each epoch's batches, which is where any later `iter` comes."""

    def on_run_start(usual: Callable[[Any], None], fetcher: Any) -> None:
        around(partial(usual, fetcher))

    patches.wrap(trainer.fit_loop.epoch_loop, "on_run_start", on_run_start)


def after_loading_validation_data(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` whenever the fit's validation loaders may have been made."""
    patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "setup_data", partial(_after, action))


# While training


def before_each_batch(trainer: "Trainer", patches: Patches, action: Action) -> Undo:
    """Run `action` before each batch is fetched."""
    return patches.wrap(trainer.fit_loop.epoch_loop, "advance", partial(_before_unless_tuning, action))


def after_this_step(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` once, when all hooks of the current batch have run, and before the next batch is fetched.

    After an epoch's last batch, it waits for the end of the epoch too.
    """

    def on_advance_end(usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        undo()
        usual(*args, **kwargs)
        action()

    loop = trainer.fit_loop if is_last_batch(trainer) else trainer.fit_loop.epoch_loop
    undo = patches.wrap(loop, "on_advance_end", on_advance_end)


def around_each_validation(trainer: "Trainer", patches: Patches, around: Around) -> None:
    """Put `around` around each of a fit's validation runs, and all its hooks."""
    patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", around)


def after_each_epoch(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` after the last hook of each epoch."""
    patches.wrap(trainer.fit_loop, "on_advance_end", partial(_after_unless_tuning, action))


def after_last_epoch(trainer: "Trainer", patches: Patches, action: Action) -> None:
    """Run `action` before the first `on_train_end`."""
    patches.wrap(trainer.fit_loop, "on_run_end", partial(_before_unless_tuning, action))


def after_each_dump(trainer: "Trainer", patches: Patches, action: Callable[[dict[str, Any]], None]) -> None:
    """Show `action` each checkpoint, once all hooks have added to it."""

    def dump(usual: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
        checkpoint = usual(*arguments, **options)
        action(checkpoint)
        return checkpoint

    patches.wrap(trainer._checkpoint_connector, "dump_checkpoint", dump)


def on_failure(trainer: "Trainer", patches: Patches, action: Callable[[BaseException], None]) -> None:
    """Run `action` if an epoch raises. It stands for `on_exception`, which a spawned rank does not get."""

    def advance(usual: Action) -> None:
        try:
            usual()
        except BaseException as error:
            action(error)
            raise

    patches.wrap(trainer.fit_loop, "advance", advance)


def _after(action: Action, usual: Action) -> None:
    usual()
    action()


def _after_unless_tuning(action: Action, usual: Action) -> None:
    usual()
    if not is_tuning(None):
        action()


def _before_unless_tuning(action: Action, usual: Callable[..., None], *arguments: Any) -> None:
    if not is_tuning(None):
        action()
    usual(*arguments)
