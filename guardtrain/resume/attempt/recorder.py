"""Writing a `FileChange` before each act on a file, and making an act that is repeated go as it first went."""

import contextlib
import os
import stat

from guardtrain.resume.attempt import callers, obstacles, paths
from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.copies import REPLAY_SHELF, Copies
from guardtrain.resume.attempt.entries import Act, FileChange, JournalSummary, Note, Topic
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.obstacles import FilesDiffer
from guardtrain.resume.attempt.pairing import NamePairs
from guardtrain.resume.attempt.setting import Setting

_IN_PLACE = (Act.APPEND, Act.REWRITE, Act.EDIT)
_TAKING_AWAY = (Act.REMOVE, Act.MOVE, Act.REMOVE_FOLDER)


class FileRecorder:
    """Records the acts of one process. Each path that it takes has come from `paths.of_content` or `paths.of_entry`.

    Attributes:
        fits: How many fits the process has begun.
        is_training: Whether one of them is training now.
        outdated: The files that the script must not read now, since a fit that it has yet to come to has changed them.
    """

    def __init__(self, journal: FileJournal, setting: Setting, process: str) -> None:
        self.fits = 0
        self.is_training = False
        self.outdated: set[str] = set()
        self._journal = journal
        self._copies = Copies(journal.folder)
        self._pairs = NamePairs(journal, is_enabled=setting.pairs_names)
        self._process = process
        self._left_out = paths.left_out(setting.root)
        self._temporary: set[str] = set()  # what `tempfile` has made

    def is_followed(self, path: str) -> bool:
        """Tell whether acts on the path are recorded. Those on caches and temporary files are not."""
        if self._left_out.search(path):
            return False
        while self._temporary and path != "/":
            if path in self._temporary:
                return False
            path = os.path.dirname(path)
        return True

    def record(self, path: str, act: Act, *, is_exclusive: bool = False) -> None:
        """Record how the path is, unless the journal can undo the act already. Call this just before the act.

        Args:
            is_exclusive: Whether the act fails if the path exists.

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
                self._record(FileChange(path, act, author), is_exclusive=is_exclusive)

    def record_loggers_rewrite(self, path: str) -> None:
        """Record how a logger's file is, just before the guard rewrites it on the logger's behalf."""
        if self.is_followed(path):
            with self._journal.locked():
                self._record(FileChange(path, Act.REWRITE, Author.LOGGER), is_exclusive=False)

    def record_move(self, source: str, target: str) -> None:
        """Record a rename, which takes the source away and replaces the target. Call this just before it."""
        self.give_way(source)
        if os.path.isdir(source) and not os.path.islink(source):
            self._record_folder_move(source, target)
        elif os.path.lexists(source):
            self.record(source, Act.MOVE)
            self.record(target, Act.REMOVE)

    def _record_folder_move(self, source: str, target: str) -> None:
        for folder, _, names in os.walk(source):
            moved = target + folder.removeprefix(source)
            self.record(folder, Act.REMOVE_FOLDER)
            self.record(moved, Act.MAKE_FOLDER)
            for name in names:
                self.record(os.path.join(folder, name), Act.MOVE)
                self.record(os.path.join(moved, name), Act.REMOVE)

    def give_way(self, path: str) -> None:
        """Prepare a path that the script is about to take away.

        If it is a link of the guard's, its target takes its place. If it holds the journal, that moves out beside it.
        """
        target = self._pairs.links.pop(path, None)
        if target is not None and os.path.exists(target):
            with self._journal.locked():
                os.remove(path)
            os.rename(target, path)  # This is recorded, as the script's own act.
        journal_folder = os.path.realpath(self._journal.folder)
        if paths.is_within(journal_folder, path) and self.is_followed(path):
            hidden_name = "." + os.path.basename(journal_folder).lstrip(".")
            self._journal.move_to(os.path.join(os.path.dirname(path), hidden_name))

    def has_folder(self, path: str) -> bool:
        """Tell whether making this folder only repeats an earlier attempt, and see to it that the path leads there."""
        summary = self._journal.summary()
        if not summary.is_replaying or path in self._pairs.met or not self.is_followed(path):
            return False
        author = self._author_of(path, Act.MAKE_FOLDER, summary)
        if author is None or author is Author.TEMPFILE:
            return False
        with self._journal.locked():
            if not os.path.lexists(path):
                new = self._with_origin(FileChange(path, Act.MAKE_FOLDER, author))
                return self._pairs.link(new) is not None
        self._pairs.met.add(path)
        return summary.was_made_earlier(path) and os.path.isdir(path)

    def earlier_folder(self, path: str) -> str | None:
        """Return the earlier attempt's folder for which a logger's new one would stand, and make neither."""
        with self._journal.locked():
            if not self._journal.summary().is_replaying:
                return None
            return self._pairs.earlier_name(self._with_origin(FileChange(path, Act.MAKE_FOLDER, Author.LOGGER)))

    def is_made_again(self, path: str) -> bool:
        """Tell whether the script is in its prelude, and an earlier attempt has made this folder."""
        summary = self._journal.summary()
        return summary.is_replaying and summary.was_made_earlier(path)

    def check_read(self, path: str) -> None:
        """Raise `FilesDiffer` if the script would not read what it read in the attempt that ran this line first."""
        if path in self.outdated and callers.author() in (Author.SCRIPT, Author.CHECKPOINT):
            raise FilesDiffer(obstacles.overwritten_since(path, callers.script_line()))

    def record_database(self, path: str) -> None:
        """Note how a SQLite database is as the job first connects to it, so that a change can be seen later."""
        if not self.is_followed(path) or callers.author() is not Author.SCRIPT:
            return
        if all(note.path != path for note in self._journal.summary().notes(Topic.DATABASE)):
            note = Note(Topic.DATABASE, text=obstacles.fingerprint(path), path=path, line=callers.script_line())
            self._journal.append(note)

    def _author_of(self, path: str, act: Act, summary: JournalSummary) -> Author | None:
        """Return the act's author, or None if the act is not to be recorded."""
        author = callers.author()
        if author is Author.BYSTANDER:
            return None
        if paths.is_guards(path):
            # Only a prelude that clears the guard's own files away has to be undone.
            is_cleared = summary.is_replaying and author is Author.SCRIPT and act in _TAKING_AWAY
            return author if is_cleared else None
        if author is Author.GUARD:
            return author if act is Act.MAKE_FOLDER else None  # It may be the first to need the script's folder.
        # TensorBoard reads a folder's event files as one log, so none of them may be linked.
        return Author.LOGGER if paths.is_event_file(path) else author

    def _is_covered(self, summary: JournalSummary, path: str, act: Act) -> bool:
        """Tell whether the journal can already undo the act."""
        last = summary.since_mark.get(path)
        if last is None:
            return False
        if last.size is None:
            return True  # The file is new since the mark.
        if last.act is Act.APPEND:
            return act is Act.APPEND
        # After a removal that failed, the copy may be a hard link to the file, which a write would change too.
        is_linked = last.act in _TAKING_AWAY and act in _IN_PLACE and self._copies.is_the_file_itself(last)
        return not is_linked

    def _record(self, change: FileChange, *, is_exclusive: bool) -> None:
        summary = self._journal.summary()
        if summary.is_replaying:
            if is_exclusive and summary.was_made_earlier(change.path) and os.path.lexists(change.path):
                # The act has to succeed as it first did, so the earlier attempt's file makes room.
                self._record(change._replace(act=Act.REMOVE), is_exclusive=False)
                os.remove(change.path)
                return
            change = self._meet_in_prelude(change, is_exclusive=is_exclusive)
        if self._is_covered(summary, change.path, change.act):
            return
        complete = self._with_earlier_state(change, summary, is_exclusive=is_exclusive)
        if complete is not None:
            self._journal.append(self._with_origin(complete))

    def _meet_in_prelude(self, change: FileChange, *, is_exclusive: bool) -> FileChange:
        """Note that the prelude has come to a path. Return the change, for the earlier name if that was linked to."""
        if not is_exclusive and change.act in _IN_PLACE:
            target = self._pairs.link(self._with_origin(change))
            if target is not None:
                change = change._replace(path=target)
        self._pairs.met.add(change.path)
        if change.act in (Act.REWRITE, Act.REMOVE):
            self.outdated.discard(change.path)
        return change

    def _with_earlier_state(
        self, change: FileChange, summary: JournalSummary, *, is_exclusive: bool
    ) -> FileChange | None:
        """Add how the file is now, and keep a copy. Return None if it is no file, or the act is bound to fail."""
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

    def _keep(self, change: FileChange, summary: JournalSummary) -> str | None:
        """Keep the file's content if it may be needed, and return the copy's name. In a prelude, that must not fail."""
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

    def _with_origin(self, change: FileChange) -> FileChange:
        """Add the script's line. For a path that is made outside training, add what `pairing` knows it again by."""
        change = change._replace(line=callers.script_line())
        if self.is_training or change.size is not None:
            return change
        return change._replace(process=self._process, fits=self.fits, site=callers.call_site())
