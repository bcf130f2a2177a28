"""The private Lightning names that loading a checkpoint uses."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint import find, mapped
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.patching.wrapping import wrap
from guardtrain.resume.given import Given

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Restore = Callable[[Any, bool | None], None]  # takes a path and `weights_only`

KEPT_BY_LIGHTNING = ("trainer", "_trainer", "_hparams", "_hparams_initial")  # attributes of a module or a data module


def is_under_slurm() -> bool:
    """Where Lightning saves in `default_root_dir` on a signal, and resumes from there if it has no `ckpt_path`."""
    return "SLURM_NTASKS" in os.environ


def given_checkpoint(trainer: "Trainer", path: Any) -> Given | None:
    """Describe the path that Lightning is about to load."""
    if not path:
        return None
    path = str(path)
    savers: list[Any] = [saver for saver in trainer.checkpoint_callbacks if hasattr(saver, "_find_last_checkpoints")]
    is_last = any(path in saver._find_last_checkpoints(trainer) for saver in savers)
    return Given(path, is_last=is_last)


def is_picked_for_slurm(trainer: "Trainer", path: Any) -> bool:
    """Tell whether Lightning is known to have picked this checkpoint by itself. In doubt, it is the user's."""
    if not (path and is_under_slurm() and find.HPC_NAME.fullmatch(os.path.basename(str(path)))):
        return False
    # Lightning keeps no note of what it was given.
    calls = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
    was_given_none = any(call.get("self") is trainer and call.get("ckpt_path") is None for call in calls)
    return was_given_none and not trainer._checkpoint_connector._user_managed


def training_data_source(trainer: "Trainer") -> object:
    """The loaders that the fit was given, or the module that will make them."""
    return trainer.fit_loop._data_source.instance


def is_a_search(trainer: "Trainer") -> bool:
    """Whether this fit is only the Tuner's way into one."""
    return any(getattr(each, "_early_exit", False) is True for each in trainer.callbacks)  # type: ignore[attr-defined]


def around_restoring(trainer: "Trainer", around: Callable[[Restore, Any, bool | None], None]) -> Callable[[], None]:
    """Have `around` load the fit's checkpoint. It gets the usual way, and its arguments. Return the undoing."""

    def restore(usual: Restore, path: Any = None, weights_only: bool | None = None) -> None:
        around(usual, path, weights_only)

    return wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)


def after_optimizers(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once the optimizers are made, and before `on_fit_start`. Return the undoing."""

    def setup(usual: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        usual(trainer)
        action()

    return wrap(trainer.strategy, "setup", setup)


def unload_training_data(trainer: "Trainer") -> None:
    """Have the loaders made again, which `estimated_stepping_batches` may have made before the checkpoint was read."""
    fit_loop = trainer.fit_loop
    if fit_loop._data_fetcher is not None:
        fit_loop._data_fetcher.teardown()
    fit_loop._combined_loader = fit_loop._data_fetcher = None


@contextlib.contextmanager
def mapping_into_memory(trainer: "Trainer", path: str, *, copies_optimizers: bool = False) -> Iterator[None]:
    """Have Lightning's `TorchCheckpointIO` map that file. It would read all of it into memory, on every rank.

    Args:
        copies_optimizers: Whether the caller copies the optimizers' state out of the checkpoint by itself.
    """
    is_on_the_host = trainer.strategy.root_device.type == "cpu" and not copies_optimizers
    with contextlib.ExitStack() as restore:
        for home in lightning_saving.homes_of_default_writer(trainer) if mapped.can_be_mapped(path) else ():
            names = vars(sys.modules[home])
            usual = names["pl_load"]

            def load(wanted: Any, *, usual: Callable[..., Any] = usual, **options: Any) -> Any:
                if str(wanted) != path:
                    return usual(wanted, **options)
                return mapped.load(path, optimizes_on_the_host=is_on_the_host, **options)

            restore.callback(names.__setitem__, "pl_load", usual)
            names["pl_load"] = load
        yield
