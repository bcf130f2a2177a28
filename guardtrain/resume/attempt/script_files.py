"""The script's files at the moments of a fit: as it begins, saves, is resumed and ends."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from guardtrain.resume.attempt import obstacles
from guardtrain.resume.attempt.copies import Copies
from guardtrain.resume.attempt.entries import Act, FileChange, Mark, Moment, Note, Topic
from guardtrain.resume.attempt.handles import Handles, open_for_writing
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.obstacles import FilesDiffer
from guardtrain.resume.attempt.recorder import FileRecorder
from guardtrain.resume.attempt.setting import Setting, new_token, short_digest
from guardtrain.resume.attempt.undo import Undo

_SAVES_KEPT = 3  # The files can surely go back to so many of the latest saves, as many as have a state file.


class ScriptFiles:
    """Marks the moments of one process's fits in the journal, and takes the files back. A fit uses it by `current`."""

    def __init__(self, journal: FileJournal, recorder: FileRecorder, setting: Setting, process: str) -> None:
        self._journal = journal
        self._recorder = recorder
        self._setting = setting
        self._process = process
        self._job = short_digest(setting.seed, "job")
        self._handles = Handles()
        self._saves = deque[int](maxlen=_SAVES_KEPT)  # how many marks there were with each
        # A restart passes through a fit that had finished without training, and stays in its prelude meanwhile.
        self._is_passing_finished_fit = False
        self._changes_before_fit = 0  # the script's, from the last fit's end to this fit's start

    def before_choosing(self) -> None:
        """Bring back the files that the prelude has deleted, since the checkpoints may be among them."""
        self._recorder.outdated.clear()
        with self._refusing_at_faults(), self._journal.locked():
            if self._journal.summary().is_replaying:
                Undo(self._journal).bring_back_deleted()
                self._go_home()
            self._changes_before_fit = len(self._journal.summary().between_fits)

    def begin_training(self) -> None:
        """Mark the beginning of training, which ends the prelude."""
        self._recorder.fits += 1
        if self._is_passing_finished_fit:
            return
        self._recorder.is_training = True
        with self._noting_faults(), self._journal.locked():
            summary = self._journal.summary()
            if summary.is_replaying:  # The fit has not been restored.
                Undo(self._journal).keep_displaced_logs()
            self._note_written_files(summary.between_fits)
            appended = [path for path, change in summary.since_mark.items() if change.act is Act.APPEND]
            self._mark(Moment.BEGIN, also_measured=appended)
            os.close(os.open(self._setting.training_flag(self._process), os.O_CREAT, 0o600))

    def end_training(self) -> None:
        """Mark the end of the fit, unless that has been done."""
        self._is_passing_finished_fit = False
        if not self._recorder.is_training:
            return
        self._recorder.is_training = False
        with self._noting_faults(), self._journal.locked():
            self._mark(Moment.END)
            with contextlib.suppress(FileNotFoundError):  # Forked ranks have one name.
                os.remove(self._setting.training_flag(self._process))

    def state(self, *, is_guards_save: bool, label: str | None) -> dict[str, Any]:
        """Mark a save, and return plain data that names the mark. It is empty if none could be made."""
        if self._is_passing_finished_fit or self._is_replaying():
            return {}  # The files are still those of a later time.
        with self._noting_faults():
            mark = self._mark(Moment.SAVE, is_guards=is_guards_save, label=label)
            with self._journal.locked():
                self._note_encoded_files()
                self._saves.append(self._journal.summary().marks)
                if len(self._saves) == _SAVES_KEPT:
                    Copies(self._journal.folder).drop_shelves_before(self._saves[0])
                self._go_home()
            return {"job": self._job, "mark": mark.token}
        return {}

    def state_with_label(self, label: str) -> dict[str, Any]:
        """Return what `state` last returned for this label, in any attempt of this process."""
        with self._refusing_at_faults():
            marks = [entry for entry in self._journal.entries() if isinstance(entry, Mark)]
        own = [mark for mark in marks if mark.label == label and mark.process == self._process]
        return {"job": self._job, "mark": own[-1].token} if own else {}

    def state_of_unsaved_fit(self) -> dict[str, Any] | None:
        """Return a `state` for where this process began to train in an earlier attempt, if no save has followed."""
        if not self._is_replaying():
            return None
        with self._refusing_at_faults(), self._journal.locked():
            token = Undo(self._journal).unsaved_beginning(self._process)
        return None if token is None else {"job": self._job, "mark": token}

    def put_back(
        self, state: dict[str, Any] | None, *, is_finished_fit: bool, wait_for_ranks: Callable[[], Any]
    ) -> None:
        """Take the files back to a `state`. Each rank names its mark, and the first past the barrier acts for all."""
        token = str(state["mark"]) if state and state.get("job") == self._job else ""
        with self._refusing_at_faults(), self._handles.staying_at_the_end(self._journal.summary().paths):
            if state is not None:
                self._journal.append(Note(Topic.REQUEST, token))
            wait_for_ranks()
            with self._journal.locked():
                self._serve_requests(is_finished_fit=is_finished_fit)
                self._is_passing_finished_fit = is_finished_fit and self._journal.summary().is_replaying
                if self._is_passing_finished_fit:
                    self._recorder.outdated = Undo(self._journal).changed_after_fit([token])

    def written_paths(self) -> list[str]:
        """List the files and folders that the job has made, and that are still there."""
        with self._noting_faults(), self._journal.locked():
            return list(filter(os.path.lexists, self._journal.summary().made))
        return []

    def is_made_again(self, path: str) -> bool:
        """Tell whether the script is in its prelude, and an earlier attempt has made this folder."""
        with self._noting_faults():
            return self._recorder.is_made_again(os.path.realpath(path))
        return False

    def has_saved_logs(self, folder: str) -> bool:
        """Tell whether the script is in its prelude, and a logger has written to this folder before the last save."""
        with self._noting_faults(), self._journal.locked():
            return self._journal.summary().is_replaying and Undo(self._journal).has_saved_logs(os.path.realpath(folder))
        return False

    def before_shortening_log(self, path: str) -> None:
        """Keep a logger's file as it is, so that a later fit of this prelude brings it back."""
        with self._noting_faults():
            if self._journal.summary().is_replaying:
                self._recorder.record_loggers_rewrite(os.path.realpath(path))

    def obstacle(self) -> str | None:
        """Say why a restart would be refused, if that is known already."""
        with self._noting_faults():
            return self._setting.fault() or obstacles.first_obstacle(self._journal.summary())
        return self._setting.fault()

    def lasting_obstacle(self) -> str | None:
        """Say why every later start of the job would be refused, if that is known already."""
        with self._noting_faults():
            return obstacles.lasting_obstacle(self._journal.summary())
        return None

    def _serve_requests(self, *, is_finished_fit: bool) -> None:
        """Go back to the marks that the ranks have requested, unless another rank has done so already."""
        summary = self._journal.summary()
        if refusals := summary.notes(
            Topic.REFUSAL
        ):  # The script has caught an earlier refusal, or it was another rank's.
            raise FilesDiffer(refusals[0].text)
        requests = summary.notes(Topic.REQUEST)
        if not requests:
            return
        tokens = [request.text for request in requests if request.text]
        undo = Undo(self._journal)
        do_later_fits_need_files = is_finished_fit and undo.has_fit_after(tokens)
        if tokens and not do_later_fits_need_files:
            undo.to_save(tokens)
        elif summary.is_replaying:
            undo.to_start()
        self._journal.drop_notes(Topic.REQUEST)

    def _mark(
        self, moment: Moment, *, also_measured: Iterable[str] = (), is_guards: bool = False, label: str | None = None
    ) -> Mark:
        """Flush the open files, and add a mark with their sizes and those of `also_measured`."""
        open_files = self._handles.flush(self._journal.summary().paths).values()
        with self._journal.locked():
            measured = filter(os.path.isfile, [*open_files, *also_measured])
            sizes = {path: os.path.getsize(path) for path in measured}
            mark = Mark(moment, new_token(), self._process, sizes, is_guards=is_guards, label=label)
            self._journal.append(mark)
        return mark

    def _note_written_files(self, changes: list[FileChange]) -> None:
        """Note the first file that the script has written since the last fit ended, as an obstacle to a restart."""
        first = next((index for index, change in enumerate(changes) if os.path.isfile(change.path)), None)
        if first is None:
            return
        if first >= self._changes_before_fit:
            self._note_obstacle(obstacles.written_as_fit_starts(changes[first]))
        else:
            self._note_obstacle(obstacles.written_between_fits(changes[first]))

    def _note_encoded_files(self) -> None:
        for path in open_for_writing().values():
            if path.endswith(obstacles.ENCODED_SUFFIXES) and self._recorder.is_followed(path):
                self._note_obstacle(obstacles.open_encoded_file(path))

    def _note_obstacle(self, text: str) -> None:
        if not self._journal.summary().notes(Topic.OBSTACLE):
            self._journal.append(Note(Topic.OBSTACLE, text))

    def _go_home(self) -> None:
        """Move the journal to where a later run finds it. If that cannot be written, it still serves this run."""
        home = self._setting.home
        if home is not None and not os.path.lexists(home):
            with contextlib.suppress(OSError):
                self._journal.move_to(home)

    def _is_replaying(self) -> bool:
        with self._noting_faults():
            return self._journal.summary().is_replaying
        return False

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """Swallow a fault of the journal within this context. The job runs on, but is not started again."""
        try:
            yield
        except (OSError, ValueError) as error:
            self._setting.report_fault(obstacles.cannot_keep_track(error))

    @contextlib.contextmanager
    def _refusing_at_faults(self) -> Iterator[None]:
        """Raise `FilesDiffer` at a fault in this context. Tell `guardtrain run` too, since the script may catch it."""
        try:
            yield
        except (OSError, ValueError, FilesDiffer) as error:
            text = str(error) if isinstance(error, FilesDiffer) else obstacles.cannot_keep_track(error)
            with self._noting_faults():
                self._journal.append(Note(Topic.REFUSAL, text))
            raise FilesDiffer(text) from error
