"""The entries of a job's file journal. docs/reference/formats.md describes how they are stored.

The journal is an undo log. A `Mark` is a moment to which the files may have to go back. A `Change` is written just
before the first act on a file after a mark, and says how the file was. So going back to a mark means undoing the
changes that follow it. The start of an attempt is a mark too, and that is all it takes to undo a repeated prelude.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from guardtrain.resume.attempt.callers import Author


class Act(str, enum.Enum):
    APPEND = "append"
    REWRITE = "rewrite"
    EDIT = "edit"  # opening it to write anywhere
    REMOVE = "remove"  # replacing it too
    MOVE = "move"
    MAKE_FOLDER = "make folder"
    REMOVE_FOLDER = "remove folder"


class Moment(str, enum.Enum):
    START = "start"  # of an attempt
    BEGIN = "begin"  # of training
    SAVE = "save"
    END = "end"  # of a fit


class Topic(str, enum.Enum):
    LINK = "link"  # `path` is a symlink of the guard's, to the first attempt's name in `text`
    SHARED = "shared"  # `path` was changed while the job was not running
    DATABASE = "database"  # `path` had the fingerprint in `text` when the job first connected
    OBSTACLE = "obstacle"  # `text` says why the job cannot be started again
    INPUT = "input"  # the same, for this run alone
    REFUSAL = "refusal"  # `text` says why this attempt must not go on
    WISH = "wish"  # a rank waits for the files of the save named in `text`


class Change(NamedTuple):
    """How a file or a folder was, just before an act.

    Attributes:
        size: None if it did not exist.
        copy: Where its content is kept, within the journal's folder.
        line: The script's.
        process, fits, site: For what is made outside training: who made it, after how many fits, and by which calls.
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
    """A moment in one process.

    Attributes:
        token: Names it among all marks.
        sizes: Those of the files that may grow with no further `Change`, since they are open.
        is_guards: Whether it is a save of the guard's own.
        label: By which a plain loop finds it again.
    """

    moment: Moment
    token: str = ""
    process: str | None = None
    sizes: Mapping[str, int] = {}
    is_guards: bool = False
    label: str | None = None


class Note(NamedTuple):
    topic: Topic
    text: str = ""
    path: str = ""
    line: str | None = None


Entry = Change | Mark | Note

_KINDS: dict[str, Any] = {"change": Change, "mark": Mark, "note": Note}
_CHOICES = {"act": Act, "author": Author, "moment": Moment, "topic": Topic}


def as_line(entry: Entry) -> bytes:
    return json.dumps({"entry": type(entry).__name__.lower(), **entry._asdict()}).encode() + b"\n"


def from_line(line: bytes) -> Entry:
    """Raise `ValueError` if the line is no entry."""
    try:
        fields = json.loads(line)
        kind = _KINDS[fields.pop("entry")]
        for name in _CHOICES.keys() & fields.keys():
            fields[name] = _CHOICES[name](fields[name])
        entry: Entry = kind(**fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{line!r:.80} is no entry of a file journal") from error
    return entry
