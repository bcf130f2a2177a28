"""Following the state of a program that has a Trainer, and adding Lightning's own to each state file."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.common.faults import Faults
from guardtrain.integrations.lightning.internals import counters, loop_state, loops, metrics, saving, state
from guardtrain.integrations.lightning.resume.follow_data import TrainerDataFollower
from guardtrain.resume import refusals
from guardtrain.resume.exact.follower import InCheckpoint, StateDraft, StateFollower, storages_in
from guardtrain.resume.loggers.runs import LoggerRuns
from guardtrain.resume.position.stored import Place, Position, as_plain_data
from guardtrain.resume.state import kinds
from guardtrain.resume.state.hidden import check_recurrent_dropout
from guardtrain.resume.state.nodes import Rules
from guardtrain.resume.state.pickling import CannotSave
from guardtrain.resume.state.settings import TorchSettings
from guardtrain.resume.state.walk import readable

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ONLY_CHANGED_BETWEEN_STEPS = ("trainer", "optimizer", "scheduler")


class TrainerStateFollower(StateFollower):
    """Follows all that a Trainer's fit can change, on one rank."""

    _data: TrainerDataFollower

    def __init__(self, trainer: "Trainer", data: TrainerDataFollower, loggers: LoggerRuns, faults: Faults) -> None:
        self._trainer = trainer
        self._settings = TorchSettings()
        kinds.adopt([trainer.lightning_module, getattr(trainer, "datamodule", None), *loops.callbacks_of(trainer)])
        super().__init__(data, loggers, faults)

    def _roots(self) -> dict[str, object]:
        return state.roots(self._trainer, self._settings)

    def _rules(self) -> Rules:
        return state.rules(self._trainer)

    def _batches_run(self) -> int:
        return counters.total_batches(self._trainer)

    def find_in(self, checkpoint: dict[str, Any], *, is_saved_later: bool) -> list[InCheckpoint]:
        """List this rank's storages that a checkpoint has, so that the state file need not have them again."""
        trainer = self._trainer
        if not self.is_readable or not saving.is_replicated(trainer):
            return []
        entries = {name: checkpoint.get(name) for name in ("state_dict", "optimizer_states", "callbacks")}
        if not trainer.is_global_zero:  # the file is rank 0's, whose buffers and callbacks may differ from this rank's
            weights = dict(trainer.lightning_module.named_parameters())
            entries["state_dict"] = {name: value for name, value in checkpoint["state_dict"].items() if name in weights}
            del entries["callbacks"]
        return storages_in(entries, is_saved_later=is_saved_later)

    def save(self, path: str, in_checkpoint: list[InCheckpoint]) -> None:
        """Write this rank's state file. Raise `CannotSave` if a resume from it would not be exact."""
        trainer = self._trainer
        if not self.is_readable:
            raise CannotSave(refusals.STATE_UNREADABLE)
        place = counters.place_now(trainer, has_validated=False, keeps_gradients=True)
        self._check_place(place)
        check_recurrent_dropout(trainer.lightning_module)
        is_in_step = counters.is_in_step(trainer)
        draft = self._draft(in_checkpoint, is_in_step=is_in_step, repeats_validation=place.next == "validation")
        if is_in_step:
            self._check_failed_step(draft)
        if is_in_step or not self._has_pending_gradients():
            draft.drop_gradients(trainer.optimizers)
        folders = loops.checkpoint_folders(trainer)
        saves_at_once = saving.async_writer(trainer) is None
        facts = partial(self._facts, draft, folders, trainer.default_root_dir, saves_at_once=saves_at_once)
        self._write(path, trainer.world_size, draft, self._loop_state(place), facts)

    def _loop_state(self, place: Place) -> dict[str, Any]:
        trainer = self._trainer
        # Each rank reads only its own file, so its own position can stand for every rank's.
        ranks = [self._data.position_at(place)] * trainer.world_size
        position = Position(replace(place, monitored={}), list(ranks), is_guards=True)
        return {
            **loop_state.read(trainer),
            "position": as_plain_data(position),
            "before_last_fetch": self._data.before_last_fetch(place),
            "validation_workers": self._data.validation_workers(is_validating=trainer.validating),
        }

    def _check_place(self, place: Place) -> None:
        """Raise `CannotSave` if the data cannot be taken back to the place."""
        data = self._data
        if data.with_own_state and counters.is_in_step(self._trainer):
            raise CannotSave(refusals.LOADER_MOVED_IN_STEP)
        if place.is_last or place.is_between_epochs:
            return
        if obstacle := data.obstacle:
            raise CannotSave(refusals.not_replayable(obstacle))
        if data.with_own_state and data.tracked and math.isinf(self._trainer.num_training_batches):
            raise CannotSave(refusals.SOME_LOADERS_STATEFUL)

    def _check_failed_step(self, draft: StateDraft) -> None:
        """Raise `CannotSave` unless the failed step is known to have changed nothing, since no step ever has."""
        if metrics.epoch_sums(self._trainer):
            raise CannotSave(refusals.LOGGED_IN_STEP)
        for path in draft.changed_beside_weights(self._trainer.lightning_module):
            root = draft.walk.roots.get(path.partition(".")[0])
            is_lightnings = root is not None and state.is_lightnings(root)
            if not is_lightnings and not path.startswith(_ONLY_CHANGED_BETWEEN_STEPS):
                raise CannotSave(refusals.changed_in_step(readable(path)))

    def _has_pending_gradients(self) -> bool:
        """Tell whether the next step may add to the gradients, and does not begin by clearing them."""
        model = self._trainer.lightning_module
        clears_its_own_way = not state.is_lightnings_method(model, "optimizer_zero_grad")
        return not model.automatic_optimization or clears_its_own_way or loops.is_accumulating(self._trainer)
