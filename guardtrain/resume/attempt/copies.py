"""Keeping the content of a file that is about to be lost, in the journal's folder, and bringing it back."""

import contextlib
import os

from guardtrain.resume.attempt.entries import Act, FileChange
from guardtrain.resume.attempt.setting import new_token

REPLAY_SHELF = "replay"  # has the copies that are made in a prelude
_SMALL_BYTES = 16 * 2**20  # A larger file is not copied in training, since that would hold up the steps.
_MOST_OF_FREE_SPACE = 0.1  # A copy that may never be needed takes no larger share of the disk.
_LONGEST_NAME = 100  # of a file that is set aside, in characters


class Copies:
    """The copies in one journal's folder.

    Each is named `SHELF/TOKEN`. In training, a *shelf* is named by the number of marks before it, so that the copies
    for old saves can be dropped together. `shutil` is imported only where it is used, since that is slow.
    """

    def __init__(self, journal_folder: str) -> None:
        self._folder = os.path.join(journal_folder, "copies")

    def keep(self, change: FileChange, shelf: str) -> str | None:
        """Keep the file as it is before this change. Return the copy's name, or None if one would cost too much.

        Raises:
            OSError: If the copy fails.
        """
        assert change.size is not None
        is_needed = shelf == REPLAY_SHELF and change.act is not Act.EDIT
        is_small = change.size <= _SMALL_BYTES
        if not is_needed and change.size > _MOST_OF_FREE_SPACE * _free_bytes(change.path):
            return None
        name, copy = self._new_place(shelf)
        # A file that is moved may yet be rewritten under its new name, and a hard link with it.
        if change.act is Act.REMOVE or (change.act is Act.MOVE and not is_small):
            with contextlib.suppress(OSError):
                os.link(change.path, copy, follow_symlinks=False)
                return name
        if not is_needed and not is_small:
            return None
        _copy(change.path, copy)
        return name

    def has(self, change: FileChange) -> bool:
        """Tell whether the change's copy was made, and is still there."""
        return change.copy is not None and os.path.lexists(self._path(change.copy))

    def is_the_file_itself(self, change: FileChange) -> bool:
        """Tell whether the copy is a hard link to a file that is still in its place, as after a failed rename."""
        with contextlib.suppress(OSError):
            return change.copy is not None and os.path.samefile(self._path(change.copy), change.path)
        return False

    def discard(self, change: FileChange) -> None:
        """Delete the change's copy, if it has one."""
        if change.copy is not None:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._path(change.copy))

    def bring_back(self, change: FileChange) -> None:
        """Put the copy in the file's place. A file that is there keeps its inode, since it may be open."""
        import shutil

        assert change.copy is not None
        copy = self._path(change.copy)
        path = change.path
        if os.path.islink(path) or (os.path.lexists(path) and os.path.islink(copy)):
            os.remove(path)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                os.link(copy, path, follow_symlinks=False)
            except OSError:
                _copy(copy, path)
        elif not os.path.samefile(copy, path):
            with open(copy, "rb") as source, open(path, "r+b") as target:
                shutil.copyfileobj(source, target)
                target.truncate()
            shutil.copystat(copy, path)

    def set_aside(self, path: str) -> None:
        """Take a file out of its place, and keep it until the job has finished."""
        import shutil

        _, place = self._new_place("aside")
        name = os.path.basename(path)[-_LONGEST_NAME:].replace(".", "_")  # so that no search by suffix finds it
        name = name.replace("tfevents", "events")  # or TensorBoard would show the shelf as a run
        shutil.move(path, f"{place}-{name}")

    def drop_shelves_before(self, number: int) -> None:
        """Delete the copies that were made in training while there were fewer marks than `number`."""
        import shutil

        if not os.path.isdir(self._folder):
            return
        for shelf in os.listdir(self._folder):
            if shelf.isdecimal() and int(shelf) < number:
                shutil.rmtree(self._path(shelf), ignore_errors=True)

    def _new_place(self, shelf: str) -> tuple[str, str]:
        """Return the name and the path for a new copy."""
        os.makedirs(self._path(shelf), exist_ok=True)
        name = f"{shelf}/{new_token()}"
        return name, self._path(name)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def _copy(source: str, target: str) -> None:
    import shutil

    shutil.copy2(source, target, follow_symlinks=False)


def _free_bytes(path: str) -> int:
    disk = os.statvfs(os.path.dirname(path))
    return disk.f_bavail * disk.f_frsize
