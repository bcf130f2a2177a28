"""Knowing a folder or a file again that the script names anew on each start, as by the time.

A restarted script has no reason to make anything new before it is back where it was. So a new name stands for a
sibling that an earlier attempt made after as many fits, and that this attempt has not come to yet. The new name is made
a symlink to that sibling.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.entries import Act, FileChange, JournalSummary, Note, Topic
from guardtrain.resume.attempt.journal import FileJournal


class NamePairs:
    """Links the new names of one process to those of earlier attempts.

    Args:
        is_enabled: Whether any name may be linked.

    Attributes:
        met: The paths that this process has come to in its prelude. No new name can stand for one of them.
        links: The target of each link that it has made, by the link's path.
    """

    def __init__(self, journal: FileJournal, *, is_enabled: bool) -> None:
        self.met: set[str] = set()
        self.links: dict[str, str] = {}
        self._journal = journal
        self._is_enabled = is_enabled
        self._pid = os.getpid()

    def link(self, new: FileChange) -> str | None:
        """Make a new name a symlink to the earlier one that it stands for, and return that. The caller has the lock."""
        target = self.earlier_name(new)
        if target is None or not os.path.isdir(os.path.dirname(new.path)):
            return None
        self._journal.append(Note(Topic.LINK, text=target, path=new.path))
        if new.act is Act.MAKE_FOLDER:
            os.makedirs(target, exist_ok=True)
        os.symlink(os.path.basename(target), new.path)
        self.links[new.path] = target
        self.met |= {new.path, target}
        return target

    def earlier_name(self, new: FileChange) -> str | None:
        """Return the earlier attempt's path that a new name stands for, if any. The caller has the lock."""
        summary = self._journal.summary()
        if not self._may_be_linked(new, summary):
            return None

        def was_there(path: str) -> bool:
            return os.path.exists(path) or path in summary.since_mark  # The prelude may have removed it.

        earlier = (old for old in summary.made.values() if self._awaits_its_turn(old, summary))
        return counterpart(new, earlier, exists=was_there)

    def _may_be_linked(self, new: FileChange, summary: JournalSummary) -> bool:
        if not self._is_enabled or not new.site:
            return False
        if new.path in summary.paths or os.path.lexists(new.path):
            return False
        is_forked_child = os.getpid() != self._pid
        return new.act is Act.MAKE_FOLDER or (new.author is Author.SCRIPT and not is_forked_child)

    def _awaits_its_turn(self, old: FileChange, summary: JournalSummary) -> bool:
        """Tell whether an earlier attempt made the path, and this process has not come to it yet."""
        return old.path not in self.met and summary.since_mark.get(old.path) is not old


class _Likeness(NamedTuple):
    """What two new paths have in common. The earlier field weighs more."""

    has_shape: bool
    has_site: bool
    has_process: bool


def counterpart(new: FileChange, earlier: Iterable[FileChange], exists: Callable[[str], bool]) -> str | None:
    """Return the path that `new` stands for, if any. Of equally good ones, it is the first that was made."""
    candidates = (old for old in earlier if _may_stand_for(new, old) and exists(old.path))
    best = max(candidates, key=lambda old: _likeness(new, old), default=None)
    return None if best is None else best.path


def _may_stand_for(new: FileChange, old: FileChange) -> bool:
    if old.act != new.act or old.fits != new.fits or os.path.dirname(old.path) != os.path.dirname(new.path):
        return False
    likeness = _likeness(new, old)
    # Ranks race to make a folder, but each has its own files.
    if new.act is not Act.MAKE_FOLDER and not likeness.has_process:
        return False
    return likeness.has_shape or (likeness.has_site and Author.GUARD not in (new.author, old.author))


def _likeness(new: FileChange, old: FileChange) -> _Likeness:
    return _Likeness(
        has_shape=_shape(new.path) == _shape(old.path),
        has_site=new.site == old.site,
        has_process=new.process == old.process,
    )


def _shape(path: str) -> str:
    """Return the path's last name, with each run of digits made the same."""
    return re.sub(r"\d+", "0", os.path.basename(path))
