"""Making the files what they were at a mark. The caller holds the journal's lock."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from guardtrain.resume.attempt import obstacles, paths
from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.copies import Copies
from guardtrain.resume.attempt.entries import Act, Change, Entry, Mark, Moment, Note, Topic
from guardtrain.resume.attempt.errors import FilesDiffer
from guardtrain.resume.attempt.handles import has_another_writer
from guardtrain.resume.attempt.journal import Journal

_FOLDER_ACTS = (Act.MAKE_FOLDER, Act.REMOVE_FOLDER)


class Undo:
    """One going back. It can be repeated after a kill, since the journal loses its entries last."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._copies = Copies(journal.folder)
        self._entries = journal.entries()
        starts = (at for at, entry in enumerate(self._entries) if _is_mark(entry, Moment.START))
        self._start = max(starts, default=-1)
        self._changes: dict[str, dict[int, Change]] = {}  # by path, and by place in the journal
        self._shared_at: dict[str, int] = {}
        self._marks: dict[int, Mark] = {}
        for at, entry in enumerate(self._entries):
            if isinstance(entry, Change):
                self._changes.setdefault(entry.path, {})[at] = entry
            elif isinstance(entry, Mark):
                self._marks[at] = entry
            elif entry.topic is Topic.SHARED:
                self._shared_at[entry.path] = at

    def to_save(self, tokens: Sequence[str]) -> None:
        """Go back to a save, of which each rank has a mark. Between the last of those and the save, none writes.

        Raises:
            FilesDiffer: Before any file is touched, if one cannot go back.
        """
        saves = {at: mark for at, mark in self._marks.items() if mark.token in tokens}
        if not saves:
            raise FilesDiffer("the script's files have gone back to before this checkpoint. Resume an earlier one")
        last = max(saves)
        sizes = {path: size for mark in saves.values() for path, size in mark.sizes.items()}
        steps = self._steps_after(last, spares_checkpoints=not saves[last].is_guards)
        for path, size in sizes.items():
            if self._shared_at.get(path, -1) < last:
                steps[path] = {last: Change(path, Act.APPEND, size=size), **steps.get(path, {})}
        self._undo(steps, forget_marks_after=last)

    def to_start(self) -> None:
        """Undo what this attempt has done to the files of the earlier ones."""
        self._undo(self._steps_after(self._start))

    def deletions(self) -> None:
        """Bring back the files of earlier attempts that this one has deleted or moved, and has not made again."""
        steps = self._steps_after(self._start)
        missing = {path: changes for path, changes in steps.items() if not os.path.lexists(path)}
        self._undo({path: changes for path, changes in missing.items() if any(map(self._copies.has, changes.values()))})

    def has_fit_after(self, tokens: Sequence[str]) -> bool:
        """Tell whether another fit has begun since this save."""
        save = self._place_of(tokens)
        return any(at > save and mark.moment is Moment.BEGIN for at, mark in self._marks.items())

    def changed_after_fit(self, tokens: Sequence[str]) -> set[str]:
        """Find the files that earlier attempts have changed after the end of the fit with this save."""
        save = self._place_of(tokens)
        ends = (at for at, mark in self._marks.items() if at > save and mark.moment is Moment.END)
        end = min(ends, default=self._start)
        later = self._entries[end : self._start]
        changed = {entry.path for entry in later if isinstance(entry, Change)}
        return changed | self._grown_while_open(end)

    def _place_of(self, tokens: Sequence[str]) -> int:
        return max((at for at, mark in self._marks.items() if mark.token in tokens), default=self._start)

    def _grown_while_open(self, end: int) -> set[str]:
        sizes = self._marks[end].sizes if end in self._marks else {}
        return {path for path, size in sizes.items() if _size_of(path) != size}

    def _steps_after(self, mark: int, *, spares_checkpoints: bool = False) -> dict[str, dict[int, Change]]:
        """Choose the changes to undo.

        Args:
            spares_checkpoints: A checkpoint of the user's is written after its own mark, and so are its companions.
        """
        steps = {}
        for path, changes in self._changes.items():
            first_place, first = next(iter(changes.items()))
            if first_place > max(mark, self._start) and first.size is None and first.site:
                continue  # It is new in this prelude, which may need it.
            after = max(mark, self._shared_at.get(path, -1))
            later = {at: change for at, change in changes.items() if at > after and change.author is not Author.GUARD}
            if spares_checkpoints:
                later = {at: change for at, change in later.items() if not self._is_earlier_checkpoint(at, change)}
            if later:
                steps[path] = later
        return steps

    def _is_earlier_checkpoint(self, at: int, change: Change) -> bool:
        return at < self._start and change.author is Author.CHECKPOINT

    def _undo(self, steps: Mapping[str, Mapping[int, Change]], forget_marks_after: int | None = None) -> None:
        histories = {path: list(changes.values()) for path, changes in steps.items()}
        for history in histories.values():
            self._check(history)
        for path in sorted(histories, reverse=True):  # What is in a folder comes before the folder.
            self._go_back(histories[path])
        undone = {at for changes in steps.values() for at in changes if isinstance(self._entries[at], Change)}
        if forget_marks_after is not None:
            undone |= {at for at in self._marks if at > forget_marks_after}
        self._journal.replace(entry for at, entry in enumerate(self._entries) if at not in undone)
        for history in histories.values():
            for change in history:
                self._copies.discard(change)

    def _check(self, history: Sequence[Change]) -> None:
        first = history[0]
        loss = self._first_loss(history)
        if first.size is None or loss is None or loss.author is not Author.SCRIPT or self._copies.has(loss):
            return
        now = os.lstat(loss.path) if os.path.lexists(loss.path) else None
        is_untouched = now is not None and (now.st_size, now.st_mtime_ns) == (loss.size, loss.modified_ns)
        # A large file that was written whole, such as the best weights, is written again as the steps are redone.
        is_redone = now is not None and loss is first and loss.act is not Act.EDIT and loss.copy is None
        if not is_untouched and not is_redone:
            raise FilesDiffer(obstacles.cannot_go_back(loss))

    def _first_loss(self, history: Sequence[Change]) -> Change | None:
        """Return the first change that did more than add to the file. Of two for one act, the later has the copy."""
        losses = [change for change in history if change.act not in (Act.APPEND, *_FOLDER_ACTS)]
        if not losses:
            return None
        first = losses[0]
        same = (change for change in losses if (change.size, change.modified_ns) == (first.size, first.modified_ns))
        return next(filter(self._copies.has, same), first)

    def _go_back(self, history: Sequence[Change]) -> None:
        first = history[0]
        path = first.path
        loss = self._first_loss(history)
        if paths.is_guards(path) and os.path.lexists(path):
            return  # The guard has written it anew.
        if first.act is Act.REMOVE_FOLDER:
            os.makedirs(path, exist_ok=True)
        elif first.act is Act.MAKE_FOLDER:
            with contextlib.suppress(OSError):  # It is not empty.
                os.rmdir(path)
        elif loss is None and not self._is_the_jobs_alone(path):
            self._cut_repeated_lines(path)
        elif first.size is None:
            if os.path.lexists(path):
                self._copies.set_aside(path)
        elif loss is None:
            _cut(path, first.size)
        elif self._copies.has(loss):
            self._copies.bring_back(loss)
            _cut(path, first.size)

    def _is_the_jobs_alone(self, path: str) -> bool:
        """Tell whether all that was added to the file can be taken for this job's."""
        changes = self._changes.get(path, {}).values()
        if any(change.act is not Act.APPEND for change in changes):
            return path not in self._shared_at
        has_made_it = any(change.size is None for change in changes)
        return has_made_it and path not in self._shared_at and not has_another_writer(path)

    def _cut_repeated_lines(self, path: str) -> None:
        """Cut what this attempt has added to a shared file, if that is just as much as the first had added by then."""
        changes = self._changes.get(path, {})
        repeated = next((change for at, change in changes.items() if at > self._start), None)
        begin = next(
            (mark for mark in self._marks.values() if mark.moment is Moment.BEGIN and path in mark.sizes), None
        )
        if repeated is None or repeated.size is None or begin is None:
            return
        added_at_first = begin.sizes[path] - (next(iter(changes.values())).size or 0)
        if _size_of(path) == repeated.size + added_at_first:
            _cut(path, repeated.size)


def without_notes(entries: Sequence[Entry], *topics: Topic) -> list[Entry]:
    return [entry for entry in entries if not (isinstance(entry, Note) and entry.topic in topics)]


def _is_mark(entry: Entry, moment: Moment) -> bool:
    return isinstance(entry, Mark) and entry.moment is moment


def _size_of(path: str) -> int:
    return os.lstat(path).st_size if os.path.lexists(path) else 0


def _cut(path: str, size: int) -> None:
    if _size_of(path) > size and not os.path.islink(path):
        os.truncate(path, size)
