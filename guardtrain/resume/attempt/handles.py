"""The files that are open for writing: flushing this process's, and finding those of other jobs."""

import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
from collections.abc import Container, Iterator, Mapping
from typing import Any

from guardtrain.resume.attempt.setting import VARIABLE

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def open_for_writing() -> dict[int, str]:
    """Return the path of each regular file that this process can write to, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if is_writable and path.startswith("/") and os.path.isfile(path):
                found[descriptor] = path
    return found


class Handles:
    """This process's file objects that are open for writing.

    Finding them takes a pass over all objects, so that is repeated only when the open files have changed.
    """

    def __init__(self) -> None:
        self._paths: Mapping[int, str] = {}
        self._objects: list[weakref.ref[Any]] = []

    def flush(self, followed: Container[str]) -> Mapping[int, str]:
        """Flush each followed file that is open, and return the paths of those files by their descriptors."""
        paths = {descriptor: path for descriptor, path in open_for_writing().items() if path in followed}
        is_one_closed = len(list(self._still_open())) < len(self._objects)
        if paths != self._paths or is_one_closed:
            self._paths = paths
            self._objects = list(map(weakref.ref, _file_objects(paths))) if paths else []
        for file, _ in self._still_open():
            with contextlib.suppress(RuntimeError):  # A signal has interrupted a write to it.
                file.flush()
        return paths

    @contextlib.contextmanager
    def staying_at_the_end(self, followed: Container[str]) -> Iterator[None]:
        """Let the files grow or shrink within this context. A handle that was at its file's end is there afterwards."""
        descriptors = self.flush(followed)
        at_end = {number for number in descriptors if os.lseek(number, 0, os.SEEK_CUR) == os.fstat(number).st_size}
        yield
        for descriptor in at_end:
            with contextlib.suppress(OSError):  # Another thread has closed it.
                os.lseek(descriptor, 0, os.SEEK_END)
        for file, descriptor in self._still_open():
            if descriptor in at_end:
                file.seek(0, os.SEEK_END)

    def _still_open(self) -> Iterator[tuple[Any, int]]:
        for reference in self._objects:
            file = reference()
            descriptor = _descriptor_of(file)
            if descriptor is not None:
                yield file, descriptor


def has_writer(path: str) -> bool:
    """Tell whether a process of this machine has the file open for writing."""
    return any(_writers_of(path))


def has_another_writer(path: str) -> bool:
    """Tell whether a process of this machine that is not of this attempt has the file open for writing."""
    own_variable = os.fsencode(f"{VARIABLE}={os.environ.get(VARIABLE)}")
    for pid in _writers_of(path):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if pid != os.getpid() and own_variable not in file.read().split(b"\0"):
                return True
    return False


def _writers_of(path: str) -> Iterator[int]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if _writes_to(pid, path):
                yield int(pid)


def _writes_to(pid: str, path: str) -> bool:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == path and os.lstat(link).st_mode & stat.S_IWUSR:
                return True
    return False


def _file_objects(descriptors: Container[int]) -> list[Any]:
    """List the file objects with these descriptors. Text files come first, since they flush into the others."""
    files = [found for found in gc.get_objects() if issubclass(type(found), _LAYERS)]
    files.sort(key=lambda file: not isinstance(file, io.TextIOWrapper))
    return [file for file in files if _descriptor_of(file) in descriptors]


def _descriptor_of(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):  # It is gone, closed, or not on a disk.
        return None
