"""The entries of a job's file journal. docs/reference/formats.md describes how they are stored.

A `Mark` is a moment to which the files may have to go back. A `FileChange` is written just before the first act on a
file after a mark, and says how the file was. A `Note` is anything else that the processes have to tell each other.
The names of their fields and the values of the enums are stored.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from guardtrain.resume.attempt.callers import Author


class Act(str, enum.Enum):
    """What is about to be done to a file or a folder."""

    APPEND = "append"
    REWRITE = "rewrite"
    EDIT = "edit"  # opening it to write anywhere
    REMOVE = "remove"  # replacing it too
    MOVE = "move"
    MAKE_FOLDER = "make folder"
    REMOVE_FOLDER = "remove folder"


class Moment(str, enum.Enum):
    """What happens at a mark."""

    START = "start"  # of an attempt
    BEGIN = "begin"  # of training
    SAVE = "save"
    END = "end"  # of a fit


class Topic(str, enum.Enum):
    """What a note is about."""

    LINK = "link"  # `path` is a symlink of the guard's, to the first attempt's name in `text`
    SHARED = "shared"  # `path` was changed while the job was not running
    DATABASE = "database"  # `path` had the fingerprint in `text` when the job first connected
    OBSTACLE = "obstacle"  # `text` says why the job cannot be started again
    INPUT = "input"  # `text` says why this run cannot start it again, though a later run could
    REFUSAL = "refusal"  # `text` says why this attempt must not go on
    REQUEST = "wish"  # a rank waits for the files of the save named in `text`


class FileChange(NamedTuple):
    """How a file or a folder was, just before an act.

    Attributes:
        size: Its size, or None if it did not exist.
        copy: The name of the copy that has its content, if one was kept.
        line: The line of the script that acted.
        process: The name of the process that made it. Only a path that is made outside training has this.
        fits: How many fits that process had begun by then.
        site: A digest of the calls by which it was made.
    """

    path: str
    act: Act
    author: Author = Author.SCRIPT
    size: int | None = None
    modified_ns: int = 0
    copy: str | None = None
    line: str | None = None
    process: str | None = None
    fits: int | None = None
    site: str | None = None


class Mark(NamedTuple):
    """A moment in one process, to which the files may have to go back.

    Attributes:
        token: Its name among all marks.
        sizes: The sizes of the files that may grow with no further `FileChange`, since they are open.
        is_guards: Whether it is a save of the guard's own.
        label: A name by which a plain loop finds it again.
    """

    moment: Moment
    token: str = ""
    process: str | None = None
    sizes: Mapping[str, int] = {}
    is_guards: bool = False
    label: str | None = None


class Note(NamedTuple):
    """An entry that is never undone. Its `Topic` says what the other fields mean."""

    topic: Topic
    text: str = ""
    path: str = ""
    line: str | None = None


Entry = FileChange | Mark | Note

_KINDS: dict[str, Any] = {"change": FileChange, "mark": Mark, "note": Note}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}
_CHOICES = {"act": Act, "author": Author, "moment": Moment, "topic": Topic}


def as_line(entry: Entry) -> bytes:
    """Return the line of JSON that stores an entry."""
    return json.dumps({"entry": _KIND_NAMES[type(entry)], **entry._asdict()}).encode() + b"\n"


def from_line(line: bytes) -> Entry:
    """Return the entry that a line stores. Raise `ValueError` if it is none."""
    try:
        fields = json.loads(line)
        kind = _KINDS[fields.pop("entry")]
        for name in _CHOICES.keys() & fields.keys():
            fields[name] = _CHOICES[name](fields[name])
        entry: Entry = kind(**fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{line!r:.80} is no entry of a file journal") from error
    return entry


class JournalSummary:
    """What a process needs to know of the entries so far.

    Attributes:
        paths: All paths that the job has touched.
        made: The change that made each path which the job has made, in that order.
        since_mark: The latest change to each path since the last mark.
        between_fits: The script's own changes since a fit has ended, until the next begins.
        marks: How many marks there are.
        is_replaying: Whether a restarted script is still repeating what an earlier attempt has done.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.made: dict[str, FileChange] = {}
        self.since_mark: dict[str, FileChange] = {}
        self.between_fits: list[FileChange] = []
        self.marks = 0
        self.last_save: Mark | None = None
        self.is_replaying = False
        self._notes: list[Note] = []
        self._has_fit_ended = False

    def notes(self, *topics: Topic) -> list[Note]:
        """List the notes on these topics, oldest first."""
        return [note for note in self._notes if note.topic in topics]

    def was_made_earlier(self, path: str) -> bool:
        """Tell whether the job made the path before the last mark, and has not touched it since."""
        return path in self.made and path not in self.since_mark

    def add(self, entry: Entry) -> None:
        """Take in the journal's next entry."""
        if isinstance(entry, FileChange):
            self._add_change(entry)
        elif isinstance(entry, Mark):
            self._add_mark(entry)
        else:
            self._notes.append(entry)

    def _add_change(self, change: FileChange) -> None:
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
