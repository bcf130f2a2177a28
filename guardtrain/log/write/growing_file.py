"""Adding to the end of one of the guard's own files, on a disk or in a bucket."""

import contextlib
import errno
import posixpath
import shutil

from guardtrain.common.file_tree import is_local
from guardtrain.common.sizes import MIB, format_size
from guardtrain.log.format.event_files import locate

UPLOAD_SECONDS = 30.0  # between the writes to a URL that can wait, since each sends the whole file
_RESERVE_BYTES = 64 * MIB  # the last of a disk's space, which is left to the user's files
_RESERVE_SHARE = 0.1  # the most of a small disk that is left in that way


class GrowingFile:
    """A file that only the guard writes to, and that only grows.

    An object store cannot append, and some of fsspec's file systems overwrite the file when asked to. So the content
    of a file at a URL is kept here, and uploaded whole. On a disk, the last of the space is left to the user's files.

    Args:
        path: A path or an fsspec URL. Its folder is made if it is missing.
        may_exist: Whether to look for earlier content, and add to it. A bucket has to allow reading for that.

    Attributes:
        size: The bytes in the file.
    """

    def __init__(self, path: str, *, may_exist: bool = False) -> None:
        self._system, self._path = locate(path)
        self._folder = posixpath.dirname(self._path)
        self._uploaded = b""
        self.is_remote = not is_local(self._system)
        self.size = 0
        self._system.makedirs(self._folder, exist_ok=True)
        if may_exist:
            self._find_earlier_content()

    def append(self, data: bytes) -> None:
        """Return once the data is in the file.

        Raises:
            OSError: If it cannot be written, or the disk is nearly full.
        """
        if self.is_remote:
            self._system.pipe_file(self._path, self._uploaded + data)
            self._uploaded += data
        else:
            self._check_space(len(data))
            with open(self._path, "ab") as file:
                file.write(data)
        self.size += len(data)

    def _find_earlier_content(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                self._uploaded = self._system.cat_file(self._path)
                self.size = len(self._uploaded)
            else:
                self.size = self._system.size(self._path)

    def _check_space(self, needed: int) -> None:
        disk = shutil.disk_usage(self._folder)
        if not disk.total:
            return  # some FUSE mounts give no figures
        reserve = min(_RESERVE_BYTES, _RESERVE_SHARE * disk.total)
        if disk.free - needed < reserve:
            reason = f"The disk has only {format_size(disk.free)} free, which is left for your own files"
            raise OSError(errno.ENOSPC, reason, self._folder)
