"""Loading a checkpoint: which one Lightning would load, and its loading, piece by piece."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint import find, mapped
from guardtrain.integrations.lightning.internals import loops, saving
from guardtrain.patching.patches import Patches
from guardtrain.resume.choosing.given import Given

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


KEPT_BY_LIGHTNING = ("trainer", "_trainer", "_hparams", "_hparams_initial")  # attributes of a module or a data module


def is_under_slurm() -> bool:
    """Tell whether Lightning saves in `default_root_dir` at a signal, and resumes from there without a `ckpt_path`."""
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
    """Return the loaders that the fit was given, or the module that will make them."""
    return trainer.fit_loop._data_source.instance


def is_a_search(trainer: "Trainer") -> bool:
    """Tell whether this fit is only the Tuner's way into a search."""
    return any(getattr(callback, "_early_exit", False) is True for callback in loops.callbacks_of(trainer))


@contextlib.contextmanager
def mapping_into_memory(trainer: "Trainer", path: str, *, copies_optimizers: bool = False) -> Iterator[None]:
    """Have Lightning's `TorchCheckpointIO` map that file. It would read all of it into memory, on every rank.

    Args:
        copies_optimizers: Whether the caller copies the optimizers' state out of the checkpoint by itself.
    """
    is_on_the_host = trainer.strategy.root_device.type == "cpu" and not copies_optimizers

    def load(usual: Callable[..., Any], wanted: Any, **options: Any) -> Any:
        if str(wanted) != path:
            return usual(wanted, **options)
        return mapped.load(path, optimizes_on_the_host=is_on_the_host, **options)

    with Patches() as patches:
        if mapped.can_be_mapped(path):
            for module in saving.modules_of_default_writer(trainer):
                patches.replace(module, "pl_load", partial(load, module.pl_load))
        yield


def read_checkpoint(trainer: "Trainer", path: str, *, weights_only: bool) -> dict[str, Any]:
    """Have Lightning read a checkpoint and keep it for the functions below, until `release_checkpoint`."""
    trainer._checkpoint_connector.resume_start(path, weights_only=weights_only)
    return trainer._checkpoint_connector._loaded_checkpoint


def call_load_hooks(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Call the hooks with which the model, the data module and the callbacks load their own state."""
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    trainer._checkpoint_connector.restore_datamodule()
    trainer._checkpoint_connector.restore_callbacks()


def load_weights(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Load the model's weights in the strategy's way."""
    trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)


def load_optimizers(trainer: "Trainer") -> None:
    """Load the optimizers' state, unless the strategy has done so as it read the checkpoint."""
    if trainer.strategy.lightning_restore_optimizer:
        trainer._checkpoint_connector.restore_optimizers()


def release_checkpoint(trainer: "Trainer", origin: str | None) -> None:
    """Let go of the checkpoint. Leave `ckpt_path` as the fit first had it, which a `ModelCheckpoint` never prunes."""
    trainer._checkpoint_connector.resume_end()
    trainer._checkpoint_connector._ckpt_path = origin
