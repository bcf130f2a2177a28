"""Making the files what they were at a mark.

An entry's *place* is its index in the journal. A path's *history* is its changes after the mark, oldest first. The
first of them says how the file was at the mark. If that change only appended, the file is cut to its earlier size. If
it or a later one lost the content, the copy from the first such change is brought back, and then cut.

A *shared* file is one to which others may write too. Their lines must stay, so it is not simply cut.
"""

import contextlib
import itertools
import os
from collections.abc import Sequence

from guardtrain.resume.attempt import obstacles, paths
from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.copies import Copies
from guardtrain.resume.attempt.entries import Act, FileChange, Mark, Moment, Topic
from guardtrain.resume.attempt.handles import has_another_writer, has_writer
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.obstacles import FilesDiffer

_FOLDER_ACTS = (Act.MAKE_FOLDER, Act.REMOVE_FOLDER)

_Histories = dict[str, dict[int, FileChange]]  # by path, and then by place


class Undo:
    """Takes the files back once, by the entries that the journal has now. The caller holds the journal's lock.

    After a kill it can be done again, since the journal loses its entries last.
    """

    def __init__(self, journal: FileJournal) -> None:
        self._journal = journal
        self._copies = Copies(journal.folder)
        self._entries = journal.entries()
        self._changes: _Histories = {}
        self._shared_at: dict[str, int] = {}  # the place of the latest note that a path is shared
        self._marks: dict[int, Mark] = {}  # by place
        for at, entry in enumerate(self._entries):
            if isinstance(entry, FileChange):
                self._changes.setdefault(entry.path, {})[at] = entry
            elif isinstance(entry, Mark):
                self._marks[at] = entry
            elif entry.topic is Topic.SHARED:
                self._shared_at[entry.path] = at
        self._start = max(self._places_of(Moment.START), default=-1)  # the place of this attempt's start
        self._last_save = max(self._places_of(Moment.SAVE), default=-1)

    def to_save(self, tokens: Sequence[str]) -> None:
        """Go back to the last of these marks, which are the ranks' of one save. No rank writes between it and the save.

        Raises:
            FilesDiffer: Before any file is touched, if one cannot go back.
        """
        saves = {at: mark for at, mark in self._marks.items() if mark.token in tokens}
        if not saves:
            raise FilesDiffer(
                "the script's files have been rolled back to before this checkpoint. Resume an earlier one"
            )
        last = max(saves)
        sizes = {path: size for mark in saves.values() for path, size in mark.sizes.items()}
        histories = self._histories_after(last, spares_checkpoints=not saves[last].is_guards)
        for path, size in sizes.items():
            if self._shared_at.get(path, -1) < last:
                # A file that was open has grown with no change of its own in the journal.
                growth = FileChange(path, Act.APPEND, size=size)
                histories[path] = {last: growth, **histories.get(path, {})}
        self._undo(histories, forget_marks_after=last)

    def to_start(self) -> None:
        """Undo what this attempt has done to the files of the earlier ones."""
        self._undo(self._histories_after(self._start))

    def bring_back_deleted(self) -> None:
        """Bring back the files of earlier attempts that this one has deleted or moved, and has not made again.

        A table that a logger has deleted stays away, since its writer cannot add to rows that it does not know.
        """
        deleted = {
            path: changes
            for path, changes in self._histories_after(self._start).items()
            if not os.path.lexists(path)
            and any(self._copies.has(change) and change.author is not Author.LOGGER for change in changes.values())
        }
        self._undo(deleted)

    def keep_displaced_logs(self) -> None:
        """Keep, under another name, each table that a logger has deleted in this prelude and that a save has seen.

        Call it for a fit that starts from scratch. If its checkpoints are lost, those rows are all that is left of it.
        """
        for path, changes in self._histories_after(self._start).items():
            first = next(iter(changes.values()))
            is_displaced = first.act is Act.REMOVE and first.author is Author.LOGGER and self._copies.has(first)
            if is_displaced and min(self._changes[path]) < self._last_save:
                names = (f"{path}.earlier-{number}" for number in itertools.count(1))
                free = next(name for name in names if not os.path.lexists(name))
                self._copies.bring_back(first._replace(path=free))

    def has_saved_logs(self, folder: str) -> bool:
        """Tell whether a logger has written a file in this folder before the last save."""
        saved = (entry for entry in self._entries[: self._last_save] if isinstance(entry, FileChange))
        written = (change for change in saved if change.author is Author.LOGGER and change.act not in _FOLDER_ACTS)
        return any(os.path.dirname(change.path) == folder for change in written)

    def unsaved_beginning(self, process: str) -> str | None:
        """Return the token of the mark at which that process last began to train, if no save has followed."""
        marks = [self._marks[at] for at in self._places_of(Moment.BEGIN) if at > self._last_save]
        return next((mark.token for mark in reversed(marks) if mark.process == process), None)

    def has_fit_after(self, tokens: Sequence[str]) -> bool:
        """Tell whether another fit has begun since this save."""
        save = self._place_of(tokens)
        return any(at > save for at in self._places_of(Moment.BEGIN))

    def changed_after_fit(self, tokens: Sequence[str]) -> set[str]:
        """Find the files that earlier attempts have changed after the end of the fit with this save."""
        save = self._place_of(tokens)
        ends = [at for at in self._places_of(Moment.END) if at > save]
        end = min(ends, default=self._start)
        later = self._entries[end : self._start]
        changed = {entry.path for entry in later if isinstance(entry, FileChange)}
        return changed | self._grown_while_open(end)

    def _places_of(self, moment: Moment) -> list[int]:
        return [at for at, mark in self._marks.items() if mark.moment is moment]

    def _place_of(self, tokens: Sequence[str]) -> int:
        """Return the place of the last mark with one of these tokens, or else that of this attempt's start."""
        return max((at for at, mark in self._marks.items() if mark.token in tokens), default=self._start)

    def _grown_while_open(self, end: int) -> set[str]:
        """Find the files that were open at the mark in that place, and have another size now."""
        sizes = self._marks[end].sizes if end in self._marks else {}
        return {path for path, size in sizes.items() if _size_of(path) != size}

    def _histories_after(self, mark: int, *, spares_checkpoints: bool = False) -> _Histories:
        """Choose the changes that have to be undone to go back to the mark in that place.

        Args:
            spares_checkpoints: Whether Lightning's checkpoints of earlier attempts stay as they are. A checkpoint of
                the user's is written after its own mark, so going back to that mark must not undo it.
        """
        histories = {}
        for path, changes in self._changes.items():
            first_place, first = next(iter(changes.items()))
            is_new_in_prelude = first_place > max(mark, self._start) and first.size is None and first.site
            if is_new_in_prelude and not self._repeats_events(path):
                continue  # The script may need it.
            after = max(mark, self._shared_at.get(path, -1))
            later = {at: change for at, change in changes.items() if at > after and change.author is not Author.GUARD}
            if spares_checkpoints:
                later = {at: change for at, change in later.items() if not self._is_earlier_checkpoint(at, change)}
            if later:
                histories[path] = later
        return histories

    def _repeats_events(self, path: str) -> bool:
        """Tell whether this is an event file beside those of an earlier attempt, which has logged the same points.

        TensorBoard's writer opens its file anew for each point. The file of a writer that holds it open has to stay.
        """
        if not paths.is_event_file(path):
            return False
        earlier = (other for other, changes in self._changes.items() if min(changes) < self._start)
        folders = {os.path.dirname(other) for other in earlier if paths.is_event_file(other)}
        return os.path.dirname(path) in folders and not has_writer(path)

    def _is_earlier_checkpoint(self, at: int, change: FileChange) -> bool:
        return at < self._start and change.author is Author.CHECKPOINT

    def _undo(self, chosen: _Histories, forget_marks_after: int | None = None) -> None:
        """Undo these changes, take them out of the journal, and delete their copies."""
        histories = {path: list(changes.values()) for path, changes in chosen.items()}
        for history in histories.values():
            self._check(history)
        for path in sorted(histories, reverse=True):  # What is in a folder comes before the folder.
            self._go_back(histories[path])
        undone = {at for changes in chosen.values() for at in changes if isinstance(self._entries[at], FileChange)}
        if forget_marks_after is not None:
            undone |= {at for at in self._marks if at > forget_marks_after}
        self._journal.replace(entry for at, entry in enumerate(self._entries) if at not in undone)
        for history in histories.values():
            for change in history:
                self._copies.discard(change)

    def _check(self, history: Sequence[FileChange]) -> None:
        """Raise `FilesDiffer` if the script has lost content of the file that cannot be brought back."""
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

    def _first_loss(self, history: Sequence[FileChange]) -> FileChange | None:
        """Return the first change that did more than add to the file. Of two for one act, the later has the copy."""
        losses = [change for change in history if change.act not in (Act.APPEND, *_FOLDER_ACTS)]
        if not losses:
            return None
        first = losses[0]
        same = (change for change in losses if (change.size, change.modified_ns) == (first.size, first.modified_ns))
        return next(filter(self._copies.has, same), first)

    def _go_back(self, history: Sequence[FileChange]) -> None:
        """Make one path what it was before the first change of its history."""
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
        begins = (self._marks[at] for at in self._places_of(Moment.BEGIN))
        begin = next((mark for mark in begins if path in mark.sizes), None)
        if repeated is None or repeated.size is None or begin is None:
            return
        first = next(iter(changes.values()))
        added_at_first = begin.sizes[path] - (first.size or 0)
        if _size_of(path) == repeated.size + added_at_first:
            _cut(path, repeated.size)


def _size_of(path: str) -> int:
    return os.lstat(path).st_size if os.path.lexists(path) else 0


def _cut(path: str, size: int) -> None:
    if _size_of(path) > size and not os.path.islink(path):
        os.truncate(path, size)
