"""Lightning's share in restoring a fit's state. `guardtrain.resume.exact.restorer` explains the order of the steps."""

import posixpath
from typing import TYPE_CHECKING, Any

from guardtrain.common.file_tree import list_folder, locate
from guardtrain.integrations.lightning.internals import counters, data, loading, loop_state, saving
from guardtrain.integrations.lightning.resume.follow_data import TrainerDataFollower
from guardtrain.integrations.lightning.resume.pick_checkpoint import Postponed
from guardtrain.resume import refusals, snapshot
from guardtrain.resume.exact.follower import StateFollower
from guardtrain.resume.exact.restorer import StateRestorer
from guardtrain.resume.keeper import Kinship, RecordKeeper
from guardtrain.resume.position.stored import Position, read_position
from guardtrain.resume.state.hidden import load_unseen
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.walk import Walk

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerStateRestorer(StateRestorer):
    """Restores a Trainer and all that its fit had changed, just before the first epoch."""

    _data: TrainerDataFollower

    def __init__(
        self, trainer: "Trainer", state: StateFollower, follower: TrainerDataFollower, keeper: RecordKeeper
    ) -> None:
        super().__init__(state, follower, keeper, trainer.global_rank, trainer.world_size)
        self._trainer = trainer

    @property
    def _is_replicated(self) -> bool:
        return saving.is_replicated(self._trainer)

    @property
    def _loads_weights(self) -> bool:
        """Tell whether Lightning loads the weights. Otherwise the state file restores them, like any other tensor."""
        return self._kinship is Kinship.EDITED or not self._is_replicated

    def restore(self, start: Walk, checkpoint: Postponed, spill: bool | str) -> Position:
        """Restore all but the data's position, and return that. `start` is the walk that made the baseline.

        Args:
            spill: The guard's option. What was too big for memory at the save goes to disk again.

        Raises:
            JobRefused: On every rank, if the resume would not be exact on any.
        """
        trainer = self._trainer
        with snapshot.reading(self._usable_state_file()) as reader:
            self._take_first_start(start, reader.facts, trainer.strategy.barrier)
            self._data.stop()
            before_hooks = Memento(self._state.walk(), self._state.nodes)
            with loading.mapping_into_memory(trainer, checkpoint.path, copies_optimizers=self._is_replicated):
                loaded = loading.read_checkpoint(trainer, checkpoint.path, weights_only=checkpoint.weights_only)
            self._load(reader, start, loaded, spill)
            self._let_lightning_load(loaded, start, before_hooks)
            position = read_position(self._saved.loop["position"])
            loop_state.load_counters(trainer, self._saved.loop)
            counters.reset_to(trainer, position.place)
            self._write_changes(start, reader.facts)
        self._refuse_dropped_state()
        if self._loads_weights:
            loop_state.load_optimizer_settings(trainer, self._saved.loop)
        loop_state.load_clocks(trainer, self._saved.loop)
        data.fetch_from_current_loaders(trainer)
        self._follow_loaders()
        self._refuse_on_all_ranks(self._lost_best_model())
        loading.release_checkpoint(trainer, self.keeper.choice.origin if self.keeper.choice else None)
        return position

    def _let_lightning_load(self, checkpoint: dict[str, Any], start: Walk, before_hooks: Memento) -> None:
        trainer = self._trainer
        loading.call_load_hooks(trainer, checkpoint)
        if self._is_replicated:
            load_unseen(trainer.lightning_module, checkpoint["state_dict"], start)
        self._undo(before_hooks)
        if self._loads_weights:
            loading.load_weights(trainer, checkpoint)  # which also says if the layers no longer fit
        if not self._is_replicated:
            loading.load_optimizers(trainer)

    def _lost_best_model(self) -> str | None:
        """Return the refusal if a folder of checkpoints has been emptied, as by the top of the script."""
        if not self._trainer.is_global_zero:
            return None
        for saver in self._trainer.checkpoint_callbacks:
            best = getattr(saver, "best_model_path", "")
            if best and getattr(saver, "monitor", None) and not list_folder(*locate(posixpath.dirname(best))):
                return refusals.best_model_gone(best)
        return None

    def _iterate_anew(self) -> None:
        with self._data.beginning_epoch():
            loop_state.begin_pass(self._trainer, self._saved.loop)

    def _fetched_ahead(self) -> list[Any]:
        return data.fetched_ahead(self._trainer)
