"""The private Lightning names that choosing a checkpoint uses. tests/test_upstream.py fails when one moves."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from guardtrain.callbacks.wrapping import wrap

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_under_slurm() -> bool:
    """Where Lightning saves in `default_root_dir` on a signal, and resumes from there if it has no `ckpt_path`."""
    return "SLURM_NTASKS" in os.environ


def given_checkpoint(trainer: "Trainer") -> Any:
    """The `ckpt_path` that the user has given, which may be a word such as "last". None if Lightning has picked one."""
    fits = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
    given = next((each.get("ckpt_path") for each in fits if each.get("self") is trainer), None)
    return trainer.ckpt_path if given is None and trainer._checkpoint_connector._user_managed else given


def training_data_source(trainer: "Trainer") -> object:
    """The loaders that the fit was given, or the module that will make them."""
    return trainer.fit_loop._data_source.instance


def is_a_search(trainer: "Trainer") -> bool:
    """Whether this fit is only the Tuner's way into one."""
    return any(getattr(each, "_early_exit", False) is True for each in trainer.callbacks)  # type: ignore[attr-defined]


def before_loading(trainer: "Trainer", choose: Callable[[Any], tuple[Any, bool]]) -> Callable[[], None]:
    """Have `choose` give the checkpoint that this fit loads, from the one that it would load, or None.

    It also tells whether that is trusted, and so may have any object in it unless the user has ruled that out.

    Returns:
        The undoing.
    """

    def restore(load: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        path, is_trusted = choose(path)
        load(path, False if is_trusted and weights_only is None else weights_only)

    return wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)
