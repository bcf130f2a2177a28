"""The script's files at the moments of a fit: as it begins, saves, is resumed and ends."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from guardtrain.resume.attempt import obstacles
from guardtrain.resume.attempt.copies import Copies
from guardtrain.resume.attempt.entries import Act, Mark, Moment, Note, Topic
from guardtrain.resume.attempt.errors import FilesDiffer
from guardtrain.resume.attempt.handles import Handles, open_for_writing
from guardtrain.resume.attempt.journal import Journal
from guardtrain.resume.attempt.process_name import training_flag
from guardtrain.resume.attempt.recorder import Recorder
from guardtrain.resume.attempt.setting import Setting, digest, new_token
from guardtrain.resume.attempt.undo import Undo, without_notes

_SAVES_KEPT = 3  # how many of the latest saves the files can surely go back to


class ScriptFiles:
    """Serves one process. guardtrain/resume/attempt/current.py describes its methods."""

    def __init__(self, journal: Journal, recorder: Recorder, setting: Setting, process: str) -> None:
        self._journal = journal
        self._recorder = recorder
        self._setting = setting
        self._process = process
        self._job = digest(setting.seed, "job")[:16]
        self._handles = Handles()
        self._saves = deque[int](maxlen=_SAVES_KEPT)  # how many marks there were with each
        self._is_passing_finished_fit = False

    def before_choosing(self) -> None:
        self._recorder.outdated.clear()
        with self._refusing_at_faults(), self._journal.locked():
            if self._journal.summary().is_replaying:
                Undo(self._journal).deletions()
                self._go_home()

    def begin_training(self) -> None:
        self._recorder.fits += 1
        if self._is_passing_finished_fit:
            return
        self._recorder.is_training = True
        with self._noting_faults(), self._journal.locked():
            summary = self._journal.summary()
            if written := next((change for change in summary.between_fits if os.path.isfile(change.path)), None):
                self._note_obstacle(obstacles.written_between_fits(written))
            appended = [path for path, change in summary.since_mark.items() if change.act is Act.APPEND]
            self._mark(Moment.BEGIN, also_measured=appended)
            os.close(os.open(training_flag(self._setting.folder, self._process), os.O_CREAT, 0o600))

    def end_training(self) -> None:
        self._is_passing_finished_fit = False
        if not self._recorder.is_training:
            return
        self._recorder.is_training = False
        with self._noting_faults(), self._journal.locked():
            self._mark(Moment.END)
            with contextlib.suppress(FileNotFoundError):  # Forked ranks have one name.
                os.remove(training_flag(self._setting.folder, self._process))

    def state(self, *, is_guards_save: bool, label: str | None) -> dict[str, Any]:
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
        with self._refusing_at_faults():
            marks = [entry for entry in self._journal.entries() if isinstance(entry, Mark)]
        own = [mark for mark in marks if (mark.label, mark.process) == (label, self._process)]
        return {"job": self._job, "mark": own[-1].token} if own else {}

    def put_back(self, state: dict[str, Any] | None, is_finished_fit: bool, wait_for_ranks: Callable[[], Any]) -> None:
        """Have each rank name its mark. Whichever is first after the wait then does the work for all."""
        token = str(state["mark"]) if state and state.get("job") == self._job else ""
        with self._refusing_at_faults(), self._handles.staying_at_the_end(self._journal.summary().paths):
            if state is not None:
                self._journal.append(Note(Topic.WISH, token))
            wait_for_ranks()
            with self._journal.locked():
                self._grant_wishes(is_finished_fit=is_finished_fit)
                self._is_passing_finished_fit = is_finished_fit and self._journal.summary().is_replaying
                if self._is_passing_finished_fit:
                    self._recorder.outdated = Undo(self._journal).changed_after_fit([token])

    def written_paths(self) -> list[str]:
        with self._noting_faults(), self._journal.locked():
            return list(filter(os.path.lexists, self._journal.summary().made))
        return []

    def obstacle(self) -> str | None:
        with self._noting_faults():
            return self._setting.fault() or obstacles.first_obstacle(self._journal.summary())
        return self._setting.fault()

    def _grant_wishes(self, *, is_finished_fit: bool) -> None:
        summary = self._journal.summary()
        if refusals := summary.notes(Topic.REFUSAL):  # The script has caught it.
            raise FilesDiffer(refusals[0].text)
        wishes = summary.notes(Topic.WISH)
        if not wishes:
            return
        tokens = [wish.text for wish in wishes if wish.text]
        undo = Undo(self._journal)
        if tokens and not (is_finished_fit and undo.has_fit_after(tokens)):
            undo.to_save(tokens)
        elif summary.is_replaying:
            undo.to_start()
        self._journal.replace(without_notes(self._journal.entries(), Topic.WISH))

    def _mark(self, moment: Moment, also_measured: list[str] | None = None, **fields: Any) -> Mark:
        open_files = self._handles.flush(self._journal.summary().paths).values()
        with self._journal.locked():
            measured = filter(os.path.isfile, [*open_files, *(also_measured or ())])
            sizes = {path: os.path.getsize(path) for path in measured}
            mark = Mark(moment, new_token(), self._process, sizes, **fields)
            self._journal.append(mark)
        return mark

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
        try:
            yield
        except (OSError, ValueError) as error:
            self._setting.report_fault(obstacles.cannot_keep_track(error))

    @contextlib.contextmanager
    def _refusing_at_faults(self) -> Iterator[None]:
        """Tell `guardtrain run` of a refusal too, since the script may catch it."""
        try:
            yield
        except (OSError, ValueError, FilesDiffer) as error:
            text = str(error) if isinstance(error, FilesDiffer) else obstacles.cannot_keep_track(error)
            with self._noting_faults():
                self._journal.append(Note(Topic.REFUSAL, text))
            raise FilesDiffer(text) from error
