"""The callbacks that GUARDTRAIN adds to a Trainer.

Lightning appends the added callback while it builds the Trainer, before the model's `configure_callbacks` has run. So
only `setup` can tell whether the script has a guard of its own. If it has, the added callback leaves the Trainer.

Lightning appends to the very list that the caller gave it, and the caller may give that list to a later Trainer. So the
callback takes itself out of the caller's list, and knows its own Trainer by a token that both hold.
"""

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
from guardtrain.integrations.lightning.internals import loops
from guardtrain.supervisor.protocol import supervision

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_TOKEN_ATTRIBUTE = "_guardtrain_added"


class _Added(SessionCallback):
    """A callback that serves only the Trainer that it was made for, and only if that has no other guard."""

    _gives_way = True
    _stands_for = ""  # the name of the public callback
    _unused_keys: tuple[str, ...] = ()
    _is_in_charge = False
    _default_folder: str | None = None
    _token: str | None = None  # unlike a reference, a token still matches in a copy of the Trainer
    _callers_list: list[Any] | None = None

    def belong_to(self, trainer: "Trainer") -> None:
        """Tie this callback to the Trainer that is being built."""
        self._token = uuid.uuid4().hex
        vars(trainer)[_TOKEN_ATTRIBUTE] = self._token
        self._callers_list = trainer.callbacks  # type: ignore[attr-defined]
        if supervision() or self._options.resume:
            # This cannot wait for `setup`, which comes after that of LightningCLI's callback.
            cli_config.allow_own_config(trainer, self._options)

    def is_made_for(self, trainer: "Trainer") -> bool:
        """Tell whether this callback may serve `trainer`. A callback that is tied to no Trainer serves any."""
        return self._token is None or self._token == vars(trainer).get(_TOKEN_ATTRIBUTE)

    @property
    def state_key(self) -> str:
        # Checkpoints are the same as with the script's own guard. But a Trainer refuses two callbacks with one key,
        # so this callback takes the key only once it is known to be alone.
        if self._is_in_charge:
            return self._stands_for
        return f"{type(self).__name__}{id(self)}"

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._leave_callers_list()
        if not self.is_made_for(trainer):
            self._leave_trainer(trainer)
            self._forget_model()
            return
        rivals = self._rivals(trainer)
        self._is_in_charge = not rivals
        if rivals:
            self._leave_trainer(trainer)
            _explain_giving_way(trainer, rivals)
            return
        self._tell_of_unused_keys(trainer)
        self._choose_default_folder(trainer)
        super().setup(trainer, pl_module, stage)

    def _leave_callers_list(self) -> None:
        if self._callers_list is not None:
            self._callers_list[:] = self._without_self(self._callers_list)
            self._callers_list = None

    def _leave_trainer(self, trainer: "Trainer") -> None:
        # The Trainer gets a new list, because Lightning is walking the old one.
        trainer.callbacks = self._without_self(trainer.callbacks)  # type: ignore[attr-defined]

    def _without_self(self, callbacks: list[Any]) -> list[Any]:
        return [callback for callback in callbacks if callback is not self]

    def _rivals(self, trainer: "Trainer") -> list[SessionCallback]:
        """List the Trainer's other guards, except added ones that were made for another Trainer and will leave."""
        rivals = []
        for callback in self._without_self(trainer.callbacks):  # type: ignore[attr-defined]
            is_stray = isinstance(callback, _Added) and not callback.is_made_for(trainer)
            if isinstance(callback, SessionCallback) and not is_stray:
                rivals.append(callback)
        return rivals

    def _tell_of_unused_keys(self, trainer: "Trainer") -> None:
        if self._unused_keys:
            _tell(trainer, f"GUARDTRAIN takes only the guard from its file, and not {', '.join(self._unused_keys)}.")
            self._unused_keys = ()

    def _choose_default_folder(self, trainer: "Trainer") -> None:
        """Set `dirpath` unless the user has, so that the log is written under ``logger=False`` too."""
        if self._options.dirpath == self._default_folder:
            self._default_folder = loops.guards_folder(trainer, None)
            self._options = dataclasses.replace(self._options, dirpath=self._default_folder)


class AddedMemoryGuard(_Added, MemoryGuard):
    """A `MemoryGuard` that GUARDTRAIN added."""

    _stands_for = "MemoryGuard"


class AddedMemoryMonitor(_Added, MemoryMonitor):
    """A `MemoryMonitor` that GUARDTRAIN added."""

    _stands_for = "MemoryMonitor"


class AddedAutoCompile(_Added, AutoCompile):
    """An `AutoCompile` that GUARDTRAIN added."""

    _stands_for = "AutoCompile"


_CLASSES = {kind._stands_for: kind for kind in (AddedMemoryGuard, AddedMemoryMonitor, AddedAutoCompile)}


def added_callback(path: str | None) -> SessionCallback:
    """Make the callback that the config file at `path` asks for, or a default guard if there is no file.

    Raises:
        ValueError: If the file is not valid. The message names the file, and what is wrong in it.
    """
    try:
        config = Config() if path is None else read_config(path)
        callback: _Added = _CLASSES[config.callback](**config.options)
    except ValueError as error:
        raise ValueError(f"GUARDTRAIN={path!r}: {error}") from None
    callback._unused_keys = config.unused
    trainer = loops.trainer_being_built()
    if trainer is not None:
        callback.belong_to(trainer)
    return callback


def _explain_giving_way(trainer: "Trainer", rivals: list[SessionCallback]) -> None:
    """Tell the user what follows if one of the rivals is the script's own callback."""
    own = next((rival for rival in rivals if not rival._gives_way), None)
    if own is None:
        return
    fact = f"the script has its own {type(own).__name__}"
    supervised = supervision()
    if supervised is None:
        _tell(trainer, f"{fact}, so GUARDTRAIN adds nothing.")
    elif not isinstance(own, MemoryGuard):
        _tell(trainer, f"{fact}, which neither saves nor resumes. Remove it, or make it a MemoryGuard.")
    elif supervised.config is not None:
        _tell(
            trainer,
            f"{fact}, which keeps its options, so {supervised.config} is not used. For a limit, use --host-limit.",
        )


def _tell(trainer: "Trainer", message: str) -> None:
    if trainer.is_global_zero:
        console.show(message, logging.INFO)
