"""Knowing a folder or a file again that the script names anew on each start, as by the time.

A restarted script has no reason to make anything new before it is back where it was. So a new name stands for a
sibling that an earlier attempt made at the same stage, and that this one has not come to yet.
"""

import os
import re
from collections.abc import Callable, Iterable

from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.entries import Act, Change


def counterpart(new: Change, earlier: Iterable[Change], exists: Callable[[str], bool]) -> str | None:
    """Return the path that `new` stands for, if any. Of equally good ones, it is the first that was made."""
    candidates = (old for old in earlier if _may_stand_for(new, old) and exists(old.path))
    best = max(candidates, key=lambda old: _likeness(new, old), default=None)
    return None if best is None else best.path


def _may_stand_for(new: Change, old: Change) -> bool:
    if (old.act, old.fits, os.path.dirname(old.path)) != (new.act, new.fits, os.path.dirname(new.path)):
        return False
    has_shape, has_site, has_process = _likeness(new, old)
    if new.act is not Act.MAKE_FOLDER and not has_process:  # Ranks race to make a folder, but each has its own files.
        return False
    return has_shape or (has_site and Author.GUARD not in (new.author, old.author))


def _likeness(new: Change, old: Change) -> tuple[bool, bool, bool]:
    return _shape(new.path) == _shape(old.path), new.site == old.site, new.process == old.process


def _shape(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path))
