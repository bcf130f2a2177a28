"""Giving a restart the result of an uninterrupted run, for a fit with `resume` or under `guardtrain run`."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common import console
from guardtrain.common.faults import Faults, Feature
from guardtrain.diagnosis.program import TrainingState
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.integrations.lightning.resume.fit_data import FitData
from guardtrain.integrations.lightning.resume.fit_state import FitState
from guardtrain.integrations.lightning.resume.logger_runs import LoggerRuns
from guardtrain.integrations.lightning.resume.restoring import Postponed, Restoring
from guardtrain.integrations.lightning.resume.state_saving import StateSaving
from guardtrain.integrations.lightning.resume.users_checkpoints import UsersCheckpoints
from guardtrain.resume import state_files, words
from guardtrain.resume.attempt import current
from guardtrain.resume.job import JobRefused
from guardtrain.resume.journal import Journal
from guardtrain.resume.position.stored import Position
from guardtrain.resume.state import left_behind

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOST_OF_FREE_DISK = 0.1  # for the end of one fit, so that a long sweep never fills the disk


class ExactFit:
    """Restores and saves the program's state for one fit, on one rank.

    Args:
        tell: Shows a notice.

    Attributes:
        restoring: None unless the fit is resumed from a state file.
        writer: What saves the guard's checkpoints, once the fit has a session.
    """

    def __init__(
        self, trainer: "Trainer", data: FitData, journal: Journal, faults: Faults, tell: Callable[[str], None]
    ) -> None:
        self._trainer = trainer
        self._data = data
        self._journal = journal
        self._faults = faults
        self._tell = tell
        self._loggers = LoggerRuns(trainer, journal.job, faults)
        self._state = FitState(trainer, data, self._loggers, faults)
        self.restoring: Restoring | None = None
        self.writer: CheckpointWriter | None = None
        self._saving: StateSaving | None = None
        self._while_training = contextlib.ExitStack()
        self._until_teardown = contextlib.ExitStack()
        self._until_teardown.callback(self._loggers.close)

    def take_baseline(self) -> None:
        self._data.forget_sanity_check()
        self._state.look(self._state.begin)

    def restore(self, checkpoint: Postponed) -> Position:
        """Take the baseline, and then restore all but the data's position. Raise `JobRefused` if that is not exact."""
        journal = self._journal
        self._data.forget_sanity_check()
        self.restoring = Restoring(self._trainer, self._state, self._data, self._loggers, journal)
        try:
            return self.restoring.restore(self._state.begin(), checkpoint)
        except JobRefused:
            raise
        except Exception:
            if journal.choice is not None and self._trainer.is_global_zero:
                console.show(
                    words.not_loadable(checkpoint.path, journal.choice.record, journal.changes), logging.WARNING
                )
            raise

    def begin(self, rooms: Mapping[str, float], note_users_checkpoint: Callable[[str], None]) -> None:
        """Call once the fit is ready to train."""
        trainer = self._trainer
        self._state.rooms = rooms
        self._saving = StateSaving(trainer, self._state, self._journal, self._tell)
        self._while_training.callback(self._saving.close)
        users = UsersCheckpoints(trainer, around=self._saving_for_user, after=note_users_checkpoint)
        self._until_teardown.callback(users.close)
        if self._journal.job.supervised is not None and not self._journal.had_finished:
            self._while_training.callback(lightning_state.after_last_epoch(trainer, self._save_end))
        current.begin_training()
        self._until_teardown.callback(current.end_training)

    def saving(self, path: str) -> contextlib.AbstractContextManager[None]:
        """Enclose a save of the guard's own."""
        return self._saving.saving(path, is_users=False) if self._saving else contextlib.nullcontext()

    def caveat(self) -> str | None:
        """Say why no restart carries on from the latest checkpoint, if none does."""
        flaw = self._saving.flaw if self._saving else None
        return flaw and f"a restart goes back to an earlier checkpoint, or is refused, since {flaw.removesuffix('.')}"

    def close(self) -> None:
        """Call when training ends, in whatever way."""
        self._saving = self.writer = None
        self._while_training.close()

    def end(self, error: BaseException | None) -> None:
        """Call after the fit's last hook, or with the error that has ended it."""
        self._until_teardown.close()
        if error is not None and self.restoring is not None and left_behind.is_caused_by_one(error):
            self._journal.tell(refusal=words.inexact(f"it uses something that the restart left behind: {error}."))

    @contextlib.contextmanager
    def _saving_for_user(self, path: str) -> Iterator[None]:
        self._journal.check_claim()
        with self._saving.saving(path, is_users=True) if self._saving else contextlib.nullcontext():
            yield

    def _save_end(self) -> None:
        """Save the finished fit, so that a restart in a later one need not train it again."""
        trainer, choice = self._trainer, self._journal.choice
        if choice is None or not trainer.strategy.broadcast(self._may_save_end()):
            return
        path = state_files.finished_path(self._journal.job.folder, choice.record.name)
        self._faults.isolate(Feature.FINISHED_FIT, self._write_end, path)

    def _write_end(self, path: str) -> None:
        assert self.writer is not None
        if "://" not in path:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self.writer.write(path)
        if self._trainer.is_global_zero:
            self._journal.note_checkpoint(path, self._trainer.global_step)

    def _may_save_end(self) -> bool:
        """A save that needs memory, or that the user's own code writes, is too much to add to a healthy job."""
        folder = self._journal.job.folder
        if self.writer is None or not self.writer.streams or current.restart_obstacle() is not None:
            return False
        if "://" in folder:
            return True
        size = TrainingState(self._trainer.lightning_module, list(self._trainer.optimizers)).checkpoint_bytes
        return os.path.isdir(folder) and size <= _MOST_OF_FREE_DISK * shutil.disk_usage(folder).free
