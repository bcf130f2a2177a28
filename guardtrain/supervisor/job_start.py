"""Giving each attempt the job's seed and file journal, and putting the journal away afterwards.

This is the run's side of `guardtrain.resume.attempt`, which describes how an attempt uses them.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from guardtrain.resume.attempt import obstacles, setting
from guardtrain.resume.attempt.entries import Mark, Moment, Note, Topic
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.obstacles import FilesDiffer
from guardtrain.resume.attempt.paths import JOURNAL_NAME
from guardtrain.resume.attempt.setting import Setting, digest, short_digest
from guardtrain.resume.attempt.undo import Undo
from guardtrain.resume.claim import HEARTBEAT_SECONDS, PATIENCE_SECONDS, Claim
from guardtrain.resume.records import records_in
from guardtrain.supervisor import stored_start
from guardtrain.supervisor.given_inputs import GivenInputs
from guardtrain.supervisor.protocol import Supervision
from guardtrain.supervisor.stored_start import StoredStart
from guardtrain.supervisor.summary import say

_BOOT_FOLDER = str(Path(__file__).parents[1] / "autoload" / "boot")  # It has the guard's `sitecustomize`.
_HASH_SEEDS = 2**32 - 1  # PYTHONHASHSEED may be any number from 1 up to this.
_LATE_WRITE_SECONDS = 2 * HEARTBEAT_SECONDS  # A killed job may have written so long after its last heartbeat.


class JobStart:
    """The seed and the file journal of one run's job. They are an earlier run's, if this one resumes its job.

    Attributes:
        claim: The claim on the job's name under which it has taken over an earlier run's journal, if it has.
    """

    def __init__(self, run: Supervision, command: Sequence[str]) -> None:
        self.claim: Claim | None = None
        self._command = short_digest(list(command))
        self._journal = FileJournal(run.root)
        self._inputs = GivenInputs()
        self._setting: Setting | None = None
        self._fault: str | None = None
        name = JOURNAL_NAME.format(run.run)
        home = os.path.join(stored_start.places(run)[0], name)
        self._start = StoredStart(
            job=run.name or run.run, seed=os.urandom(16).hex(), command=self._command, home=home, fit_folders=()
        )
        if not self._take_over(run):
            self._journal.open_at(os.path.join(run.root, name))
        self._start.write(self._journal.folder)

    def before_attempt(self, folder: str) -> dict[str, str]:
        """Prepare the attempt with that folder, and return the environment variables that it needs."""
        start = self._start
        self._setting = Setting(
            folder,
            seed=start.seed,
            home=start.home,
            pairs_names=start.command == self._command,
            inputs=self._inputs.ids,
        )
        self._setting.write()
        self._inputs.rewind()
        self._journal.append(Mark(Moment.START))
        search_path = [_BOOT_FOLDER, os.environ.get("PYTHONPATH")]
        hash_seed = int(digest(start.seed, "hash"), 16) % _HASH_SEEDS + 1
        return {
            setting.VARIABLE: folder,
            setting.PARENT_VARIABLE: "",
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(hash_seed),
        }

    def refusal(self) -> str | None:
        """Say why the latest attempt was refused for the sake of its files, if it was. Ask before `after_attempt`."""
        with contextlib.suppress(OSError, ValueError):  # `after_attempt` notes the fault.
            return next((note.text for note in self._journal.summary().notes(Topic.REFUSAL)), None)
        return None

    def is_in_prelude(self) -> bool:
        """Tell whether the latest attempt was repeating an earlier one, and has not come as far as to train."""
        with contextlib.suppress(OSError, ValueError):
            return self._journal.summary().is_replaying
        return False

    def after_attempt(self) -> None:
        """Put the files back if the latest attempt has ended in its prelude."""
        try:
            with self._journal.locked():
                self._recover()
        except (OSError, ValueError, FilesDiffer) as error:
            self._fault = obstacles.cannot_keep_track(error)

    def obstacle(self) -> str | None:
        """Say why the script cannot be run from its top again, and what to change."""
        if self._fault:
            return self._fault
        if self._setting is not None and (fault := self._setting.fault()):
            return fault
        if obstacle := obstacles.first_obstacle(self._journal.summary()):
            return obstacle
        return obstacles.used_up_input(line=None) if self._inputs.has_shrunk() else None

    def lasting_obstacle(self) -> str | None:
        """Say what would keep a later run under the job's name from resuming it too."""
        with contextlib.suppress(OSError, ValueError):
            return obstacles.lasting_obstacle(self._journal.summary())
        return None

    def note_alive(self, fit_folders: Collection[str]) -> None:
        """Store where the job's records are. The folder's time also says until when the job was running."""
        folders = tuple(sorted({*self._start.fit_folders, *fit_folders}))
        with self._journal.locked():
            if folders != self._start.fit_folders:
                self._start = replace(self._start, fit_folders=folders)
                self._start.write(self._journal.folder)
            os.utime(self._journal.folder)

    def close(self, fit_folders: Collection[str], *, has_finished: bool) -> None:
        """Remove the journal and the guard's links, unless a later run can resume the job."""
        try:
            self.note_alive(fit_folders)
            if has_finished or not self._has_checkpoints():
                self._remove()
            elif self._journal.summary().last_save is not None:
                self._journal.move_to(self._start.home)
        except (OSError, ValueError) as error:
            say(f"the journal of the script's files could not be stored: {error}")

    def _has_checkpoints(self) -> bool:
        records = (record for folder in self._start.fit_folders for record in records_in(folder))
        return any(record.job == self._start.job and record.checkpoints for record in records)

    def _remove(self) -> None:
        for link in self._journal.summary().notes(Topic.LINK):
            if os.path.islink(link.path):
                os.remove(link.path)
        was_at_home = os.path.isdir(self._start.home)
        shutil.rmtree(os.path.realpath(self._journal.folder))
        place = os.path.dirname(self._start.home)
        if was_at_home and place not in map(os.path.realpath, self._start.fit_folders):
            with contextlib.suppress(OSError):  # It is not empty.
                os.rmdir(place)

    def _recover(self) -> None:
        """Undo an unfinished prelude, and drop the notes that held only for its attempt. The caller has the lock."""
        if self._journal.summary().is_replaying:
            Undo(self._journal).to_start()
        self._journal.drop_notes(Topic.REQUEST, Topic.REFUSAL)

    # Taking over from an earlier run

    def _take_over(self, run: Supervision) -> bool:
        """Take over the seed and the journal of the job's earlier run, and tell whether there was one."""
        if run.name is None and run.slurm_job is None:
            return False
        with contextlib.suppress(OSError):  # The fit says so, if its folder cannot be used.
            for place in stored_start.places(run):
                for folder, start in stored_start.starts_in(place):
                    if run.name in (None, start.job) and self._claim_job(run, folder, start):
                        self._open_earlier(folder, start)
                        return True
        return False

    def _claim_job(self, run: Supervision, folder: str, start: StoredStart) -> bool:
        """Claim the name of the job with that start, if this run resumes it. Tell whether that has succeeded."""
        fit_folder = stored_start.folder_with_its_record(run, self._command, start)
        if fit_folder is None:
            self._remove_if_given_up(run, folder, start)
            return False
        claim = Claim(fit_folder, start.job, run.run)
        if claim.take([run.process]):
            self.claim = claim
        return self.claim is not None

    def _remove_if_given_up(self, run: Supervision, folder: str, start: StoredStart) -> None:
        """Remove the start of an earlier job of this name, whose records have been deleted."""
        if run.name is None or time.time() - os.path.getmtime(folder) < PATIENCE_SECONDS:
            return
        if not any(record.job == start.job for place in start.fit_folders for record in records_in(place)):
            shutil.rmtree(folder, ignore_errors=True)

    def _open_earlier(self, folder: str, start: StoredStart) -> None:
        last_alive = os.path.getmtime(folder)
        self._start = replace(start, home=folder)
        try:
            self._journal.open_at(folder)
            with self._journal.locked():
                if start.home == folder:
                    self._journal.drop_notes(Topic.INPUT)
                else:
                    self._journal.replace([])  # The folder has moved, so its paths are not trusted.
                self._note_shared_files(last_alive + _LATE_WRITE_SECONDS)
                self._recover()
        except (OSError, ValueError, FilesDiffer) as error:
            self._fault = obstacles.cannot_keep_track(error)

    def _note_shared_files(self, since: float) -> None:
        """Note which of the job's files have changed since that time, and so have another writer too."""
        for path in list(self._journal.summary().paths):
            if os.path.isfile(path) and os.path.getmtime(path) > since:
                self._journal.append(Note(Topic.SHARED, path=path))
