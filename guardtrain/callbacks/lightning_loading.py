"""The private Lightning names that choosing a checkpoint uses. tests/test_upstream.py fails when one moves."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_under_slurm() -> bool:
    """Where Lightning saves in `default_root_dir` on a signal, and resumes from there if it has no `ckpt_path`."""
    return "SLURM_NTASKS" in os.environ


def was_given_a_checkpoint(trainer: "Trainer") -> bool:
    """Whether the user has named one, and not Lightning."""
    fits = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
    given = next((each.get("ckpt_path") for each in fits if each.get("self") is trainer), None)
    return given is not None or trainer._checkpoint_connector._user_managed


def before_loading(trainer: "Trainer", choose: Callable[[Any], Any]) -> None:
    """Have `choose` give the checkpoint that this fit loads, from the one that it would load, or None."""
    load = trainer._checkpoint_connector._restore_modules_and_callbacks

    def restore(path: Any = None, *args: Any, **kwargs: Any) -> None:
        load(choose(path), *args, **kwargs)

    vars(trainer._checkpoint_connector)["_restore_modules_and_callbacks"] = restore


def cancel_before_loading(trainer: "Trainer") -> None:
    vars(trainer._checkpoint_connector).pop("_restore_modules_and_callbacks", None)
