"""Giving each checkpoint of a fit its state file, at a moment from which the fit can be resumed.

The guard saves between steps, so its state file is written at once. A `ModelCheckpoint` saves from within a hook, when
other hooks have yet to run. Its state file waits for the next batch, validation run or epoch.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.checkpoint import files
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common.faults import Feature, is_strict
from guardtrain.common.file_tree import remove_file
from guardtrain.diagnosis.program import TrainingState
from guardtrain.integrations.lightning.features import StageFeatures
from guardtrain.integrations.lightning.internals import counters, moments, saving
from guardtrain.integrations.lightning.resume.follow_state import TrainerStateFollower
from guardtrain.patching.patches import Patches, Undo
from guardtrain.resume import refusals, state_files
from guardtrain.resume.attempt import current
from guardtrain.resume.exact.follower import InCheckpoint
from guardtrain.resume.keeper import RecordKeeper
from guardtrain.resume.state.pickling import CannotSave

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOST_OF_FREE_DISK = 0.1  # for the end of one fit, so that a long sweep never fills the disk


class _Dump(NamedTuple):
    """A checkpoint that still needs its state file."""

    path: str
    step: int
    tensors: list[InCheckpoint]


class StateSaver:
    """Writes one rank's state files, from just before the first epoch until training ends.

    Args:
        writer: What saves the guard's checkpoints.

    Attributes:
        flaw: Why a resume from the latest checkpoint would not be exact, or None if it would be.
    """

    def __init__(
        self,
        trainer: "Trainer",
        state: TrainerStateFollower,
        keeper: RecordKeeper,
        writer: CheckpointWriter | None,
        features: StageFeatures,
        patches: Patches,
    ) -> None:
        self._trainer = trainer
        self._state = state
        self._keeper = keeper
        self._writer = writer
        self._features = features
        self._patches = patches
        self.flaw: str | None = None
        self._has_told = False
        self._saving: str | None = None
        self._is_users = False
        self._due: _Dump | None = None
        self._first_step: int | None = trainer.global_step
        self._stop_waiting: Undo | None = None
        moments.after_each_dump(trainer, patches, self._note_dump)
        moments.after_each_epoch(trainer, patches, self._after_epoch)
        if keeper.job.supervised is not None and not keeper.had_finished:
            moments.after_last_epoch(trainer, patches, self._save_finished_fit)
        self._wait_for_next_batch()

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

    def before_validation(self) -> None:
        """Remember the program before any hook of a validation run, and write the state file that is due."""
        self._state.isolate(self._state.note_validation)
        self._write_for_user()

    def after_validation(self) -> None:
        """Forget how the program was. Do not call it after an error, since the guard may yet save."""
        self._state.forget_validation()

    def _note_dump(self, checkpoint: dict[str, Any]) -> None:
        if self._saving is None or "optimizer_states" not in checkpoint:
            return
        step = self._trainer.global_step
        self._due = _Dump(self._saving, step, self._state.find_in(checkpoint, is_saved_later=self._is_users))
        if self._is_users:  # it may overwrite a checkpoint of the same step
            remove_file(self._keeper.state_path(self._saving, step, self._trainer.global_rank))

    def _wait_for_next_batch(self) -> None:
        if self._stop_waiting is None:
            self._stop_waiting = moments.before_each_batch(self._trainer, self._patches, self._before_batch)

    def _before_batch(self) -> None:
        self._write_for_user()
        if self._first_step is not None and self._trainer.global_step > self._first_step:
            self._first_step = None
            self._state.isolate(self._state.note_lengths)  # much is filled once, in the first step
        if self._first_step is None and self._stop_waiting is not None:
            self._stop_waiting()  # so that a healthy step costs nothing
            self._stop_waiting = None

    def _after_epoch(self) -> None:
        self._state.isolate(self._state.end_passes)
        self._write_for_user()

    def _write_for_user(self) -> None:
        """Write the state file that is due. The checkpoint is whole, so the fit survives if there is no room."""
        try:
            self._write()
        except OSError as error:
            text = f"a restart cannot resume from your latest checkpoint, since its state was not saved: {error}"
            self._features.tell(text)

    def _write(self) -> None:
        trainer = self._trainer
        dump = self._due
        self._due = None
        if dump is None:
            return
        path = self._keeper.state_path(dump.path, dump.step, trainer.global_rank)
        self.flaw = self._save(path, dump)
        if self.flaw is not None:
            state_files.write_flaw(path, trainer.world_size, self.flaw)
        state_files.prune(path)
        self._keeper.note_state(dump.step, self.flaw)
        reason = self.flaw
        if reason is None and (obstacle := current.restart_obstacle()):
            reason = f"{obstacle}."
        is_lasting = not counters.is_in_step(trainer) and not state_files.is_finished(dump.path)
        if reason is not None and is_lasting and not self._has_told:
            self._has_told = True
            self._features.tell(f"a restart from here would be refused, since {reason}")

    def _save(self, path: str, dump: _Dump) -> str | None:
        """Write the state file. Return the flaw instead, if there is one."""
        if dump.step != self._trainer.global_step and not saving.is_replicated(self._trainer):
            return refusals.SHARDED_BEFORE_A_STEP
        try:
            self._state.save(path, dump.tensors)
        except CannotSave as flaw:
            return str(flaw)
        except OSError:
            raise
        except Exception as error:
            if is_strict():
                raise
            return refusals.save_failed(error)
        return None

    # The end of the fit

    def _save_finished_fit(self) -> None:
        """Save the fit as it has ended, so that a restart in a later fit need not train it again."""
        choice = self._keeper.choice
        if choice is None or not self._trainer.strategy.broadcast(self._may_save_finished_fit()):
            return
        path = state_files.finished_path(self._keeper.job.folder, choice.record.name)
        self._features.faults.isolate(Feature.FINISHED_FIT, self._write_finished_fit, path)

    def _write_finished_fit(self, path: str) -> None:
        assert self._writer is not None
        if "://" not in path:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self._writer.write(path)
        if self._trainer.is_global_zero:
            self._keeper.note_checkpoint(path, self._trainer.global_step)

    def _may_save_finished_fit(self) -> bool:
        """Tell whether the save is harmless to a healthy job: it needs no memory, little disk, and no user's writer."""
        folder = self._keeper.job.folder
        if self._writer is None or not self._writer.streams or current.restart_obstacle() is not None:
            return False
        if "://" in folder:
            return True
        size = TrainingState(self._trainer.lightning_module, list(self._trainer.optimizers)).checkpoint_bytes
        return os.path.isdir(folder) and size <= _MOST_OF_FREE_DISK * shutil.disk_usage(folder).free


class UsersCheckpoints:
    """Follows each `Trainer.save_checkpoint` that the user's code calls, so that a resume may trust those files too.

    Args:
        around: Encloses each save, and is given its path.
        after: Called with the path of each checkpoint that a fit can resume from, once that is written.
    """

    def __init__(
        self,
        trainer: "Trainer",
        patches: Patches,
        *,
        around: Callable[[str], contextlib.AbstractContextManager[None]],
        after: Callable[[str], None],
    ) -> None:
        self._trainer = trainer
        self._around = around
        self._after = after
        self._expected: set[str] = set()
        self._async_writer = saving.async_writer(trainer)
        patches.wrap(trainer, "save_checkpoint", self._save)
        if self._async_writer is not None:
            patches.wrap(self._async_writer.checkpoint_io, "save_checkpoint", self._write)

    def wait(self) -> None:
        """Wait for a write that is under way, as Lightning is about to, so that it is listed too."""
        if self._async_writer is not None and self._expected:
            with contextlib.suppress(Exception):  # the writer keeps its error, and Lightning raises it
                self._async_writer.teardown()

    def _save(self, usual: Callable[..., None], filepath: Any, *arguments: Any, **options: Any) -> None:
        path = str(filepath)
        if files.is_guards(path) or state_files.is_finished(path) or saving.is_tuning(None):
            usual(filepath, *arguments, **options)
            return
        if self._trainer.is_global_zero:
            self._expected.add(path)
        with self._around(path):
            usual(filepath, *arguments, **options)
        if self._async_writer is None:
            self._note_written(path)

    def _write(self, usual: Callable[..., None], checkpoint: Any, path: Any, *arguments: Any, **options: Any) -> None:
        usual(checkpoint, path, *arguments, **options)
        self._note_written(str(path))

    def _note_written(self, path: str) -> None:
        if path in self._expected:
            self._expected.discard(path)
            self._after(path)
