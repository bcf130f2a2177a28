"""The hooks by which `MemoryGuard` and `AutoCompile` are in a checkpoint."""

from typing import TYPE_CHECKING, Any

from guardtrain.integrations.lightning.hooks import SessionCallback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class StatefulCallback(SessionCallback):
    """Keeps the job's name, its verdict on compilation and its position in checkpoints, as plain data."""

    def state_dict(self) -> dict[str, Any]:
        if self._session is not None:
            return self._session.state()
        return dict(self._state) if isinstance(self._state, dict) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        if self._fit is not None and isinstance(state_dict, dict):
            self._state = self._fit.load(state_dict)

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.keep_users_folders(checkpoint["callbacks"])

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        # Not in `state_dict`, which one rank may call alone.
        if self._fit is not None and self.state_key in checkpoint["callbacks"]:
            self._fit.add_to(checkpoint["callbacks"][self.state_key])
