"""The callbacks that GUARDTRAIN adds to a Trainer. They give way to the script's own."""

import dataclasses
import logging
import uuid
from typing import TYPE_CHECKING, Any

from guardtrain.autoload.config_file import Config, read_config
from guardtrain.callbacks.auto_compile import AutoCompile
from guardtrain.callbacks.memory_guard import MemoryGuard
from guardtrain.callbacks.memory_monitor import MemoryMonitor
from guardtrain.common import console
from guardtrain.integrations.lightning import cli_config
from guardtrain.integrations.lightning.hooks import SessionCallback
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.supervisor.protocol import supervision

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_TOKEN = "_guardtrain_added"


class _Added(SessionCallback):
    _gives_way = True
    _stands_for = ""
    _unused: tuple[str, ...] = ()
    _is_in_charge = False
    _default_folder: str | None = None
    _token: str | None = None  # the Trainer that it was made for has the same, in its copies too
    _callers_list: list[Any] | None = None

    def belong_to(self, trainer: "Trainer") -> None:
        """Lightning is about to append it to the caller's own list, which a later Trainer may be given too."""
        self._token = vars(trainer)[_TOKEN] = uuid.uuid4().hex
        self._callers_list = trainer.callbacks  # type: ignore[attr-defined]
        if supervision() or self._options.resume:  # now, since this callback's `setup` comes after LightningCLI's
            cli_config.allow_own_config(trainer, self._options)

    def is_made_for(self, trainer: "Trainer") -> bool:
        return self._token in (None, vars(trainer).get(_TOKEN))

    @property
    def state_key(self) -> str:
        # Checkpoints are the same as with the script's own guard. But a Trainer refuses two callbacks with one key,
        # so this one takes it only once it is known to be alone.
        return self._stands_for if self._is_in_charge else f"{type(self).__name__}{id(self)}"

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        # Not sooner: `configure_callbacks` has only just run.
        others = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        callers_list, self._callers_list = self._callers_list, None
        if callers_list is not None:
            callers_list[:] = [each for each in callers_list if each is not self]
        if not self.is_made_for(trainer):
            trainer.callbacks = others  # type: ignore[attr-defined]
            self._forget_model()
            return
        strays = [each for each in others if isinstance(each, _Added) and not each.is_made_for(trainer)]
        rivals = [each for each in others if isinstance(each, SessionCallback) and each not in strays]
        self._is_in_charge = not rivals
        if rivals:
            trainer.callbacks = others  # type: ignore[attr-defined]  # a new list: Lightning is walking the old one
            if own := next((each for each in rivals if not each._gives_way), None):
                _tell_of_own(trainer, own)
            return
        if self._unused:
            _tell(trainer, f"GUARDTRAIN takes only the guard from its file, and not {', '.join(self._unused)}.")
            self._unused = ()
        if self._options.dirpath == self._default_folder:
            # The log is what the switch is for, so it is written under `logger=False` too.
            self._default_folder = lightning.guards_folder(trainer, None)
            self._options = dataclasses.replace(self._options, dirpath=self._default_folder)
        super().setup(trainer, pl_module, stage)


class AddedMemoryGuard(_Added, MemoryGuard):
    _stands_for = "MemoryGuard"


class AddedMemoryMonitor(_Added, MemoryMonitor):
    _stands_for = "MemoryMonitor"


class AddedAutoCompile(_Added, AutoCompile):
    _stands_for = "AutoCompile"


def added_callback(path: str | None) -> SessionCallback:
    """Read what the user passed.

    Raises:
        ValueError: Naming the file, and what is wrong in it.
    """
    kinds = {kind._stands_for: kind for kind in (AddedMemoryGuard, AddedMemoryMonitor, AddedAutoCompile)}
    try:
        config = Config() if path is None else read_config(path)
        callback: _Added = kinds[config.callback](**config.options)
    except ValueError as error:
        raise ValueError(f"GUARDTRAIN={path!r}: {error}") from None
    callback._unused = config.unused
    if (trainer := lightning.trainer_being_built()) is not None:
        callback.belong_to(trainer)
    return callback


def _tell_of_own(trainer: "Trainer", own: SessionCallback) -> None:
    has = f"the script has its own {type(own).__name__}"
    if (supervised := supervision()) is None:
        _tell(trainer, f"{has}, so GUARDTRAIN adds nothing.")
    elif not isinstance(own, MemoryGuard):
        _tell(trainer, f"{has}, which neither saves nor resumes. Remove it, or make it a MemoryGuard.")
    elif supervised.config is not None:
        _tell(
            trainer,
            f"{has}, which keeps its options, so {supervised.config} is not used. For a limit, use --host-limit.",
        )


def _tell(trainer: "Trainer", message: str) -> None:
    if trainer.is_global_zero:
        console.show(message, logging.INFO)
