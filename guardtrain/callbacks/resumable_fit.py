"""What makes a fit resumable: its record, and its position in each checkpoint."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from guardtrain import messages
from guardtrain.agreement.gathering import gather
from guardtrain.callbacks import fit_identity, lightning_loading, lightning_position, lightning_saving
from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.callbacks.carrying_on import CarryOn
from guardtrain.callbacks.fit_data import FitData
from guardtrain.callbacks.resuming import ResumeCheck
from guardtrain.checkpoint import find
from guardtrain.faults import Faults, Part
from guardtrain.options import Options
from guardtrain.outputs.cards import Card
from guardtrain.position.stored import Place, Position, as_plain_data, read_position, read_rank
from guardtrain.resume import records
from guardtrain.supervisor.protocol import supervision

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.session import Session


class ResumableFit:
    """One fit's, from its `setup` to its `teardown`.

    Attributes:
        notices: Those from before there was a session.
        has_validated: Whether the validation run that is under way has come to its last hook.
    """

    KEYS = ("fit", "position")  # what it adds to the guard's state

    def __init__(self, trainer: "Trainer", options: Options, folder: str) -> None:
        run = supervision()
        self._is_supervised = run is not None
        self._placed_by_lightning = [
            each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None
        ]
        self._trainer, self._options, self._folder = trainer, options, folder
        self.notices: list[str] = []
        self.has_validated = False
        self._faults = Faults(self._tell_of_fault)
        self._session: Session | None = None
        self._resumes = options.resumes and not getattr(trainer, "fast_dev_run", False)
        self._check = ResumeCheck(trainer, folder, self._faults, self.notices, resumes=self._resumes, run=run)
        self.data = FitData(trainer, self._faults, is_thorough=self._resumes)
        self._carry_on: CarryOn | None = None
        self._pointer = find.Pointer()
        self._loaded_from: object = None  # the name of the fit whose checkpoint it has loaded
        self._own_save: tuple[Place | None, bool] | None = None  # and whether this rank is alone in it
        self._is_recorded = False
        self._unhook: Callable[[], None] | None = None

    @property
    def record(self) -> records.FitRecord | None:
        return self._check.choice.record if self._check.choice else None

    def keep_users_folders(self, states: dict[str, Any]) -> None:
        """A restart has a new logger version. In that folder, a `ModelCheckpoint` would forget its best model."""
        for saver in self._placed_by_lightning if self._check.choice and self._check.choice.path else ():
            if isinstance(earlier := states.get(saver.state_key, {}).get("dirpath"), str):
                vars(saver)["dirpath"] = earlier

    def load(self, state: dict[str, Any]) -> None:
        """The guard's state from the checkpoint that the fit resumes."""
        if self._carry_on is not None or lightning_saving.is_tuning(None):
            return
        self._loaded_from = state.get("fit")
        if "position" not in state:
            return
        try:
            position = read_position(state["position"])
        except ValueError as error:
            self.notices.append(f"the checkpoint's position {error}, so the data starts again from its first batch.")
            return
        if position.is_guards or self._resumes:
            stops = self._resumes and self._options.stops
            parts = (self._trainer, self.data, position, self._faults, lambda: self._session)
            self._carry_on = CarryOn(*parts, stops_if_endless=stops)

    def begin(self, session: "Session", pointer: find.Pointer) -> None:
        """Call once the fit has a session."""
        self._check.close()
        self._session, self._pointer = session, pointer
        self._unhook = lightning.before_each_validation(self._trainer, self._before_validation)
        if self._resumes and self._trainer.is_global_zero:
            self._write_record()

    def tell_of_resume(self) -> None:
        choice, session = self._check.choice, self._session
        if choice is not None and choice.path is not None and session is not None:
            headline = f"carrying on this job's interrupted fit, at step {lightning.current_step(self._trainer):,}."
            data = (
                None
                if self._carry_on
                else "that checkpoint does not have the loader's position, so the data may start again"
            )
            card = Card.of(headline, [("From", choice.path), ("Data", data)])
            session.tell(
                messages.Message("resume", card, level=logging.INFO, checkpoint=choice.path, on_all_ranks=True)
            )

    @contextlib.contextmanager
    def saving(self, *, alone: bool) -> Iterator[None]:
        """Around a save of the guard's own, which changes Lightning's counters while it lasts."""
        self._own_save = (self._faults.attempt(Part.POSITION, self._place, has_validated=False), alone)
        try:
            yield
        finally:
            self._own_save = None
        if alone or self._trainer.is_global_zero:
            self._write_record()

    def add_to(self, state: dict[str, Any]) -> None:
        """The guard's state in a checkpoint that is being saved."""
        if self._session is None or not (self._own_save or self._resumes) or lightning_saving.is_tuning(None):
            return
        if (record := self.record) is not None:
            state["fit"] = record.name
        if position := self._faults.attempt(Part.POSITION, self._position, self._session):
            state["position"] = as_plain_data(position)

    def caveat(self) -> str | None:
        """What a resume from here would not restore."""
        if self._loses_batches():
            return "the loader has moved past the batches of the unfinished step, so their gradients are lost"
        is_over = lightning.is_last_batch(self._trainer) and not lightning_position.is_step_unfinished(self._trainer)
        if is_over or (obstacle := self.data.obstacle) is None:
            return None
        return f"{obstacle}. For the rest of this epoch, the data will start again from its first batch"

    def stop_watching_validation(self) -> None:
        unhook, self._unhook = self._unhook, None
        if unhook is not None:
            unhook()

    def close(self) -> None:
        """Call when training ends, in whatever way."""
        self._check.close()
        self.data.close()
        if self._carry_on is not None:
            self._carry_on.close()
        self._session = self._carry_on = None

    def finish(self) -> None:
        """Call after the last hook of a fit that has finished."""
        if (record := self.record) is not None:
            fit_identity.note_over(record.identity, self._folder)
            may_have_one = self._resumes or self._is_recorded or self._loaded_from or self._trainer.world_size > 1
            if may_have_one and self._trainer.is_global_zero:
                self._faults.attempt(Part.RECORD, self._remove_records, record, (record.name, self._loaded_from))

    def fail(self, error: BaseException) -> None:
        if type(error).__name__.endswith("Pruned"):  # a tuner has ended it for good
            self.finish()
        elif self._is_supervised and self.record is not None:  # restarts are new processes, so the next fit is another
            fit_identity.note_over(self.record.identity, self._folder)

    def _before_validation(self) -> None:
        self.has_validated = False
        self._faults.attempt(Part.POSITION, self.data.note_validation)

    def _place(self, *, has_validated: bool) -> Place | None:
        if self._loses_batches() or not lightning.train_loaders(self._trainer):
            return None
        return lightning_position.place_now(self._trainer, has_validated=has_validated)

    def _loses_batches(self) -> bool:
        has_state = any(map(lightning.is_stateful, lightning.train_loaders(self._trainer)))
        return has_state and lightning_position.is_step_unfinished(self._trainer)

    def _position(self, session: "Session") -> Position | None:
        trainer = self._trainer
        place, alone = self._own_save or (self._place(has_validated=self.has_validated), False)
        if place is None:
            return None
        own, rank, world_size = self.data.position_at(place), trainer.global_rank, trainer.world_size
        ranks = [own if at == rank else None for at in range(world_size)]
        if world_size > 1 and not alone and session.are_ranks_together:
            gathered = gather("position", [place.steps, place.next], as_plain_data(own), rank, world_size)
            ranks = [each and read_rank(each) for each in gathered]
        return Position(place, ranks, is_guards=self._own_save is not None)

    def _write_record(self) -> None:
        record, pointer = self.record, self._pointer
        if record is not None and not self._is_recorded:
            self._is_recorded = True
            folders = sorted({*record.folders, *map(find.absolute, pointer.folders)})
            hpc_folders = [find.absolute(self._trainer.default_root_dir)] * lightning_loading.is_under_slurm()
            record = replace(record, folders=folders, hpc_folders=hpc_folders)
            self._faults.attempt(Part.RECORD, records.write, self._folder, record)
            self._faults.attempt(Part.RECORD, self._remove_records, record, ())

    def _remove_records(self, own: records.FitRecord, names: tuple[object, ...]) -> None:
        """Those with these names, and any earlier start of the same fit."""
        for each in records.interrupted(self._folder):
            is_earlier = each.name != own.name and each.identity == own.identity
            if is_earlier or each.name in names:
                records.remove(self._folder, each.name)
        for folder in set(own.folders) - {self._folder} if names else ():  # where an earlier attempt had its record
            records.remove(folder, own.name)

    def _tell_of_fault(self, part: Part, error: Exception) -> None:
        text = messages.describe_fault(part, error)
        self.notices.append(text) if self._session is None else self._session.tell(messages.notice(text))
