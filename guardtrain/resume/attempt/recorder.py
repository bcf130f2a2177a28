"""Writing a `Change` before each act on a file, and making an act that is repeated go as it first went."""

import contextlib
import os
import stat

from guardtrain.resume.attempt import callers, obstacles, pairing, paths
from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.copies import REPLAY_SHELF, Copies
from guardtrain.resume.attempt.entries import Act, Change, Note, Topic
from guardtrain.resume.attempt.errors import FilesDiffer
from guardtrain.resume.attempt.journal import Journal, Summary
from guardtrain.resume.attempt.setting import Setting

_IN_PLACE = (Act.APPEND, Act.REWRITE, Act.EDIT)
_TAKING_AWAY = (Act.REMOVE, Act.MOVE, Act.REMOVE_FOLDER)
_EVENT_FILE = "tfevents"  # TensorBoard reads a folder's files as one, and would read a link as one more


class Recorder:
    """Records for one process. Each path that it takes has come from `paths.of_content` or `paths.of_entry`.

    Attributes:
        fits: How many fits the process has begun.
        outdated: The files that the script must not read now, since they are of a later time than it is.
    """

    def __init__(self, journal: Journal, setting: Setting, process: str) -> None:
        self.fits = 0
        self.is_training = False
        self.outdated: set[str] = set()
        self._journal = journal
        self._copies = Copies(journal.folder)
        self._setting = setting
        self._process = process
        self._pid = os.getpid()
        self._left_out = paths.left_out(setting.root)
        self._temporary: set[str] = set()
        self._met: set[str] = set()  # what the replay has come to
        self._links: dict[str, str] = {}

    def is_followed(self, path: str) -> bool:
        if self._left_out.search(path):
            return False
        while self._temporary and path != "/":
            if path in self._temporary:
                return False
            path = os.path.dirname(path)
        return True

    def record(self, path: str, act: Act, *, is_exclusive: bool = False) -> None:
        """Call just before the act. An exclusive one fails if the path exists.

        Raises:
            OSError: If the journal cannot be written.
            FilesDiffer: If an earlier attempt's file cannot be kept.
        """
        if not self.is_followed(path):
            if act in _TAKING_AWAY:
                self._temporary.discard(path)
            return
        summary = self._journal.summary()
        if not summary.is_replaying and self._is_covered(summary, path, act):
            return
        author = self._author_of(path, act, summary)
        if author is Author.TEMPFILE and (is_exclusive or act is Act.MAKE_FOLDER):
            if not os.path.lexists(path):  # A file with no name is opened by its folder's.
                self._temporary.add(path)
        elif author is not None:
            with self._journal.locked():
                self._record(Change(path, act, author), is_exclusive=is_exclusive)

    def record_move(self, source: str, target: str) -> None:
        self.give_way(source)
        if not os.path.isdir(source) or os.path.islink(source):
            if os.path.lexists(source):
                self.record(source, Act.MOVE)
                self.record(target, Act.REMOVE)
            return
        for folder, _, names in os.walk(source):
            moved = target + folder.removeprefix(source)
            self.record(folder, Act.REMOVE_FOLDER)
            self.record(moved, Act.MAKE_FOLDER)
            for name in names:
                self.record(os.path.join(folder, name), Act.MOVE)
                self.record(os.path.join(moved, name), Act.REMOVE)

    def give_way(self, path: str) -> None:
        """Call before the script takes away a path, which may be a link of the guard's, or hold the journal."""
        if (target := self._links.pop(path, None)) and os.path.exists(target):
            with self._journal.locked():
                os.remove(path)
            os.rename(target, path)  # This is recorded, as the script's own act.
        own = os.path.realpath(self._journal.folder)
        if paths.is_within(own, path) and self.is_followed(path):
            self._journal.move_to(os.path.join(os.path.dirname(path), f".{os.path.basename(own).lstrip('.')}"))

    def has_folder(self, path: str) -> bool:
        """Tell whether making this folder only repeats an earlier attempt, and see to it that the path leads there."""
        summary = self._journal.summary()
        if not summary.is_replaying or path in self._met or not self.is_followed(path):
            return False
        author = self._author_of(path, Act.MAKE_FOLDER, summary)
        if author is None or author is Author.TEMPFILE:
            return False
        with self._journal.locked():
            if not os.path.lexists(path):
                return self._link(self._described(Change(path, Act.MAKE_FOLDER, author)))
        self._met.add(path)
        return path in summary.made and path not in summary.since_mark and os.path.isdir(path)

    def check_read(self, path: str) -> None:
        """Raise `FilesDiffer` if the script would not read what it read in the attempt that ran this line first."""
        if path in self.outdated and callers.author() in (Author.SCRIPT, Author.CHECKPOINT):
            raise FilesDiffer(obstacles.overwritten_since(path, callers.script_line()))

    def record_database(self, path: str) -> None:
        if not self.is_followed(path) or callers.author() is not Author.SCRIPT:
            return
        if all(note.path != path for note in self._journal.summary().notes(Topic.DATABASE)):
            self._journal.append(Note(Topic.DATABASE, obstacles.fingerprint(path), path, callers.script_line()))

    def _author_of(self, path: str, act: Act, summary: Summary) -> Author | None:
        """Return None if the act is not to be recorded."""
        author = callers.author()
        if author is Author.BYSTANDER:
            return None
        if paths.is_guards(path):
            is_cleared = summary.is_replaying and author is Author.SCRIPT and act in _TAKING_AWAY
            return author if is_cleared else None
        if author is Author.GUARD:
            return author if act is Act.MAKE_FOLDER else None  # It may be the first to need the script's folder.
        return Author.LOGGER if _EVENT_FILE in os.path.basename(path) else author

    def _is_covered(self, summary: Summary, path: str, act: Act) -> bool:
        """Tell whether the journal can already undo the act."""
        last = summary.since_mark.get(path)
        if last is None or last.size is None:
            return last is not None
        if last.act is Act.APPEND:
            return act is Act.APPEND
        is_linked = last.act in _TAKING_AWAY and act in _IN_PLACE and self._copies.is_the_file_itself(last)
        return not is_linked

    def _record(self, change: Change, *, is_exclusive: bool) -> None:
        summary = self._journal.summary()
        path = change.path
        if summary.is_replaying:
            if not is_exclusive and change.act in _IN_PLACE and self._link(self._described(change)):
                path = self._links[path]
            elif is_exclusive and path in summary.made and path not in summary.since_mark and os.path.lexists(path):
                self._record(change._replace(act=Act.REMOVE), is_exclusive=False)
                os.remove(path)
                return
            self._met.add(path)
            if change.act in (Act.REWRITE, Act.REMOVE):
                self.outdated.discard(path)
        if self._is_covered(summary, path, change.act):
            return
        if (complete := self._with_earlier_state(change._replace(path=path), summary, is_exclusive)) is not None:
            self._journal.append(self._described(complete))

    def _with_earlier_state(self, change: Change, summary: Summary, is_exclusive: bool) -> Change | None:
        """Add how the file is now, and keep it. Return None if it is no file, or the act is bound to fail."""
        if not os.path.lexists(change.path):
            return None if change.act in (Act.MOVE, Act.REMOVE_FOLDER) else change
        status = os.lstat(change.path)
        change = change._replace(size=status.st_size, modified_ns=status.st_mtime_ns)
        if change.act is Act.REMOVE_FOLDER:
            return change if stat.S_ISDIR(status.st_mode) else None
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if is_exclusive or change.act is Act.MAKE_FOLDER or not is_file:
            return None
        if change.act is Act.APPEND:
            return change
        if linked := summary.since_mark.get(change.path):
            self._copies.discard(linked)
        return change._replace(copy=self._keep(change, summary))

    def _keep(self, change: Change, summary: Summary) -> str | None:
        if summary.is_replaying:
            try:
                return self._copies.keep(change, REPLAY_SHELF)
            except OSError as error:
                raise FilesDiffer(obstacles.cannot_keep_track(error)) from error
        save = summary.last_save
        if save is None or (change.author is Author.CHECKPOINT and not save.is_guards):
            return None  # It will never be undone.
        with contextlib.suppress(OSError):
            return self._copies.keep(change, str(summary.marks))
        return None

    def _described(self, change: Change) -> Change:
        change = change._replace(line=callers.script_line())
        if self.is_training or change.size is not None:
            return change
        return change._replace(process=self._process, fits=self.fits, site=callers.call_site())

    def _link(self, new: Change) -> bool:
        """Make a new name a symlink to the earlier attempt's that it stands for, if there is one."""
        summary = self._journal.summary()
        is_folder = new.act is Act.MAKE_FOLDER
        may_be_paired = is_folder or (new.author is Author.SCRIPT and os.getpid() == self._pid)
        is_new = new.path not in summary.paths and not os.path.lexists(new.path)
        if not (self._setting.pairs_names and may_be_paired and is_new and new.site):
            return False
        earlier = (old for old in summary.made.values() if self._awaits_its_turn(old, summary))
        target = pairing.counterpart(new, earlier, exists=lambda path: self._was_there(path, summary))
        if target is None or not os.path.isdir(os.path.dirname(new.path)):
            return False
        self._journal.append(Note(Topic.LINK, target, new.path))
        if is_folder:
            os.makedirs(target, exist_ok=True)
        os.symlink(os.path.basename(target), new.path)
        self._links[new.path] = target
        self._met |= {new.path, target}
        return True

    def _awaits_its_turn(self, old: Change, summary: Summary) -> bool:
        return old.path not in self._met and summary.since_mark.get(old.path) is not old

    def _was_there(self, path: str, summary: Summary) -> bool:
        """Tell whether the path existed as this attempt started."""
        return os.path.exists(path) or path in summary.since_mark
