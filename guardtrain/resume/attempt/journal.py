"""The file journal, which all processes of all attempts of a job share.

Its folder moves: it starts in the run's temporary folder, goes to the guard's with the first save, and steps out of
the way of a script that clears that. So it is reached through a symlink in the run's folder. The lock file is there
too. That grows by a byte with each write, so one local `stat` tells a process whether it has missed anything.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterable, Iterator

from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.entries import Act, Change, Entry, Mark, Moment, Note, Topic, as_line, from_line
from guardtrain.resume.attempt.setting import new_token


class Summary:
    """What a process needs to know of the entries so far.

    Attributes:
        paths: All that the job has touched.
        made: The change by which it made each, in that order.
        since_mark: The latest change to each path since the last mark.
        between_fits: The script's own changes since a fit has ended, until the next begins.
        is_replaying: Whether a restarted script is still repeating what an earlier attempt has done.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.made: dict[str, Change] = {}
        self.since_mark: dict[str, Change] = {}
        self.between_fits: list[Change] = []
        self.marks = 0
        self.last_save: Mark | None = None
        self.is_replaying = False
        self._notes: list[Note] = []
        self._has_fit_ended = False

    def notes(self, *topics: Topic) -> list[Note]:
        return [note for note in self._notes if note.topic in topics]

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Change):
            self._add_change(entry)
        elif isinstance(entry, Mark):
            self._add_mark(entry)
        else:
            self._notes.append(entry)

    def _add_change(self, change: Change) -> None:
        self.paths.add(change.path)
        self.since_mark[change.path] = change
        if change.size is None:
            self.made.setdefault(change.path, change)
        if self._has_fit_ended and change.author is Author.SCRIPT and change.act is not Act.MAKE_FOLDER:
            self.between_fits.append(change)

    def _add_mark(self, mark: Mark) -> None:
        self.marks += 1
        self.since_mark = {}
        if mark.moment is Moment.SAVE:
            self.last_save = mark
        elif mark.moment is Moment.END:
            self._has_fit_ended = True
        else:
            self._has_fit_ended = False
            self.between_fits = []
            self.is_replaying = mark.moment is Moment.START and self.last_save is not None


class Journal:
    """One process's access to the journal of the run with that temporary folder."""

    def __init__(self, root: str) -> None:
        self.folder = os.path.join(root, "journal")
        self._path = os.path.join(self.folder, "entries")
        self._lock_path = os.path.join(root, "journal.lock")
        self._summary = Summary()
        self._writes_seen = -1
        self._first_line = b""
        self._offset = 0
        self.forget_locks()

    def forget_locks(self) -> None:
        """Call in a forked child, which has neither its parent's locks nor its threads."""
        self._thread_lock = threading.RLock()
        self._holder: int | None = None

    def open_at(self, folder: str) -> None:
        """Use the journal in that folder, or begin one there."""
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self._point_to(folder)
        with self.locked():
            self.replace(self.entries() if os.path.exists(self._path) else [])

    def move_to(self, folder: str) -> None:
        import shutil  # It is slow to import, and most processes never need it.

        with self.locked():
            if os.path.realpath(folder) != os.path.realpath(self.folder):
                os.makedirs(os.path.dirname(folder), exist_ok=True)
                shutil.move(os.path.realpath(self.folder), folder)
                self._point_to(folder)

    @property
    def is_held(self) -> bool:
        """Whether this thread has the lock, and so whatever it does to files is the guard's own work."""
        return self._holder == threading.get_ident()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out all other threads and processes."""
        if self.is_held:
            yield
            return
        with self._thread_lock:
            self._holder = threading.get_ident()
            try:
                self._lock_file = os.open(self._lock_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                try:
                    fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
                    yield
                finally:
                    os.close(self._lock_file)
            finally:
                self._holder = None

    def summary(self) -> Summary:
        if os.stat(self._lock_path).st_size != self._writes_seen:
            with self.locked():
                self._catch_up()
        return self._summary

    def entries(self) -> list[Entry]:
        """Read them all. A last line that a kill has cut is of an act that never happened."""
        with self.locked(), open(self._path, "rb") as file:
            return list(map(from_line, file.read().split(b"\n")[1:-1]))

    def append(self, entry: Entry) -> None:
        with self.locked():
            self.summary()
            os.write(self._lock_file, b".")
            with open(self._path, "ab") as file:
                file.truncate(self._offset)
                file.write(as_line(entry))

    def replace(self, entries: Iterable[Entry]) -> None:
        """Write it anew. Its first line is a new token, by which the other processes see that."""
        with self.locked():
            os.write(self._lock_file, b".")
            with open(f"{self._path}.draft", "wb") as file:
                file.write(f"{new_token()}\n".encode())
                file.writelines(map(as_line, entries))
            os.replace(file.name, self._path)

    def _catch_up(self) -> None:
        with open(self._path, "rb") as file:
            first_line = file.readline()
            is_new = first_line != self._first_line
            summary = Summary() if is_new else self._summary
            if not is_new:
                file.seek(self._offset)
            *lines, cut = file.read().split(b"\n")
            for line in lines:
                summary.add(from_line(line))
            self._summary = summary
            self._first_line = first_line
            self._offset = file.tell() - len(cut)
        self._writes_seen = os.fstat(self._lock_file).st_size

    def _point_to(self, folder: str) -> None:
        os.symlink(folder, f"{self.folder}.draft")
        os.replace(f"{self.folder}.draft", self.folder)
