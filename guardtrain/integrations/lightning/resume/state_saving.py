"""Giving each checkpoint of a fit its state file, at a moment from which the fit can be carried on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.common.faults import is_strict
from guardtrain.common.file_tree import remove_file
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import position as lightning_position
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.integrations.lightning.resume.fit_state import FitState, InCheckpoint
from guardtrain.resume import state_files
from guardtrain.resume.attempt import current
from guardtrain.resume.journal import Journal
from guardtrain.resume.state.pickling import CannotSave

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Dump(NamedTuple):
    """A checkpoint that still needs its state file."""

    path: str
    step: int
    tensors: list[InCheckpoint]


class StateSaving:
    """Steps into one fit on each rank, from just before its first epoch.

    The guard saves between steps, so its state file is written at once. A `ModelCheckpoint` saves from within a hook,
    when other hooks have yet to run. Its state file waits for the next batch, validation run or epoch.

    Args:
        tell: Shows a notice.

    Attributes:
        flaw: Why a resume from the latest checkpoint would not be exact, if so.
    """

    def __init__(self, trainer: "Trainer", state: FitState, journal: Journal, tell: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._state = state
        self._journal = journal
        self._tell = tell
        self.flaw: str | None = None
        self._has_told = False
        self._saving: str | None = None
        self._is_users = False
        self._due: _Dump | None = None
        self._first_step: int | None = trainer.global_step
        self._stop_waiting: Callable[[], None] | None = None
        self._undo = [
            lightning_state.after_each_dump(trainer, self._note_dump),
            lightning_state.after_each_epoch(trainer, self._after_epoch),
            lightning.around_each_validation(trainer, self._validating),
        ]
        self._wait_for_next_batch()

    def close(self) -> None:
        self._no_longer_wait()
        while self._undo:
            self._undo.pop()()

    @contextlib.contextmanager
    def saving(self, path: str, *, is_users: bool) -> Iterator[None]:
        """Enclose the save of a checkpoint."""
        if not is_users:
            self._due = None  # this one has come further
        self._saving = path
        self._is_users = is_users
        try:
            yield
        except BaseException:
            self._due = None
            raise
        finally:
            self._saving = None
        if is_users:
            self._wait_for_next_batch()
        else:
            self._write()

    def _note_dump(self, checkpoint: dict[str, Any]) -> None:
        if self._saving is None or "optimizer_states" not in checkpoint:
            return
        step = self._trainer.global_step
        self._due = _Dump(self._saving, step, self._state.find_in(checkpoint, is_saved_later=self._is_users))
        if self._is_users:  # it may overwrite a checkpoint of the same step
            remove_file(self._journal.state_path(self._saving, step, self._trainer.global_rank))

    def _wait_for_next_batch(self) -> None:
        if self._stop_waiting is None:
            self._stop_waiting = lightning_state.before_each_batch(self._trainer, self._before_batch)

    def _no_longer_wait(self) -> None:
        stop_waiting, self._stop_waiting = self._stop_waiting, None
        if stop_waiting is not None:
            stop_waiting()

    def _before_batch(self) -> None:
        self._write_for_user()
        if self._first_step is not None and self._trainer.global_step > self._first_step:
            self._first_step = None
            self._state.look(self._state.note_lengths)  # much is filled once, in the first step
        if self._first_step is None:
            self._no_longer_wait()

    def _after_epoch(self) -> None:
        self._state.look(self._state.end_passes)
        self._write_for_user()

    @contextlib.contextmanager
    def _validating(self) -> Iterator[None]:
        self._state.look(self._state.note_validation)
        self._write_for_user()
        yield  # after an error, the guard may yet save
        self._state.forget_validation()

    def _write_for_user(self) -> None:
        """The user's checkpoint is whole, so the fit goes on even if there is no room for its state."""
        try:
            self._write()
        except OSError as error:
            self._tell(f"a restart cannot carry on from your latest checkpoint, since its state was not saved: {error}")

    def _write(self) -> None:
        trainer = self._trainer
        dump, self._due = self._due, None
        if dump is None:
            return
        path = self._journal.state_path(dump.path, dump.step, trainer.global_rank)
        self.flaw = self._save(path, dump)
        if self.flaw is not None:
            state_files.write_flaw(path, trainer.world_size, self.flaw)
        state_files.prune(path)
        self._journal.note_state(dump.step, self.flaw)
        self.flaw = self.flaw or ((obstacle := current.restart_obstacle()) and f"{obstacle}.")
        is_lasting = not (lightning_saving.is_in_step(trainer) or state_files.is_finished(dump.path))
        if self.flaw is not None and is_lasting and not self._has_told:
            self._has_told = True
            self._tell(f"a restart from here would be refused, since {self.flaw}")

    def _save(self, path: str, dump: _Dump) -> str | None:
        """Return the flaw, if there is one."""
        trainer = self._trainer
        if dump.step != trainer.global_step and not lightning_saving.is_replicated(trainer):
            return "it was saved before a step, and its weights are sharded."
        try:
            place = lightning_position.place_now(trainer, has_validated=False, keeps_gradients=True)
            self._state.save(path, place, dump.tensors)
        except CannotSave as flaw:
            return str(flaw)
        except OSError:
            raise
        except Exception as error:
            if is_strict():
                raise
            return f"the program's state could not be saved ({type(error).__name__}: {error})."
        return None
