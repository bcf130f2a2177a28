"""The file journal, which all processes of all attempts of a job share.

The journal's folder moves. It starts in the run's temporary folder, goes to the guard's with the first save, and steps
out of the way of a script that clears that. So it is reached through a symlink in the run's folder. The lock file is in
the run's folder too. It grows by a byte with each write, so one local `stat` tells a process if it has missed anything.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterable, Iterator

from guardtrain.resume.attempt.entries import Entry, JournalSummary, Note, Topic, as_line, from_line
from guardtrain.resume.attempt.setting import new_token


class FileJournal:
    """One process's access to the file journal.

    Args:
        root: The run's temporary folder.

    Attributes:
        folder: The symlink that leads to the journal's folder.
    """

    def __init__(self, root: str) -> None:
        self.folder = os.path.join(root, "journal")
        self._path = os.path.join(self.folder, "entries")
        self._lock_path = os.path.join(root, "journal.lock")
        self._summary = JournalSummary()
        self._writes_seen = -1
        self._first_line = b""
        self._offset = 0  # up to which the summary has the file
        self.forget_locks()

    def forget_locks(self) -> None:
        """Start with no lock held. A forked child has to, since it has neither its parent's locks nor its threads."""
        self._thread_lock = threading.RLock()
        self._holder: int | None = None

    def open_at(self, folder: str) -> None:
        """Use the journal in that folder, or begin one there."""
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self._point_to(folder)
        with self.locked():
            entries = self.entries() if os.path.exists(self._path) else []
            self.replace(entries)

    def move_to(self, folder: str) -> None:
        """Move the journal's folder to that path, for all processes."""
        import shutil  # It is slow to import, and most processes never need it.

        with self.locked():
            if os.path.realpath(folder) != os.path.realpath(self.folder):
                os.makedirs(os.path.dirname(folder), exist_ok=True)
                shutil.move(os.path.realpath(self.folder), folder)
                self._point_to(folder)

    @property
    def is_held(self) -> bool:
        """Tell whether this thread has the lock. Whatever it does to files is then the guard's own work."""
        return self._holder == threading.get_ident()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out all other threads and processes. This may be nested."""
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

    def summary(self) -> JournalSummary:
        """Return the summary, after reading any entries that it lacks."""
        if os.stat(self._lock_path).st_size != self._writes_seen:
            with self.locked():
                self._catch_up()
        return self._summary

    def entries(self) -> list[Entry]:
        """Read all entries. A last line that a kill has cut is left out, since its act never happened."""
        with self.locked(), open(self._path, "rb") as file:
            lines = file.read().split(b"\n")[1:-1]
        return list(map(from_line, lines))

    def append(self, entry: Entry) -> None:
        """Add an entry, in place of any line that a kill has cut."""
        with self.locked():
            self.summary()  # This brings the offset up to date.
            os.write(self._lock_file, b".")
            with open(self._path, "ab") as file:
                file.truncate(self._offset)
                file.write(as_line(entry))

    def replace(self, entries: Iterable[Entry]) -> None:
        """Write the journal anew. Its first line is a new token, which tells the other processes to read it again."""
        with self.locked():
            os.write(self._lock_file, b".")
            with open(f"{self._path}.draft", "wb") as file:
                file.write(f"{new_token()}\n".encode())
                file.writelines(map(as_line, entries))
            os.replace(file.name, self._path)

    def drop_notes(self, *topics: Topic) -> None:
        """Write the journal anew without its notes on these topics."""
        with self.locked():
            entries = self.entries()
            self.replace(entry for entry in entries if not (isinstance(entry, Note) and entry.topic in topics))

    def _catch_up(self) -> None:
        with open(self._path, "rb") as file:
            first_line = file.readline()
            if first_line == self._first_line:
                summary = self._summary
                file.seek(self._offset)
            else:
                summary = JournalSummary()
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
