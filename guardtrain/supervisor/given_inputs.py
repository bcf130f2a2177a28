"""The input that `guardtrain run` was given, which each attempt has to find as the first did."""

import array
import contextlib
import fcntl
import os
import stat
import termios

from guardtrain.resume.attempt.paths import file_id


class GivenInputs:
    """The descriptors that the command inherits for reading.

    Attributes:
        ids: The `file_id` of each one that cannot be rewound, which is a pipe, a socket or a terminal.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}  # of each regular file, by its descriptor
        self._waiting: dict[int, int] = {}  # the bytes in each pipe
        ids = []
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if not _is_an_input(descriptor):
                    continue
                mode = os.fstat(descriptor).st_mode
                if stat.S_ISREG(mode):
                    self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
                elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor):
                    ids.append(file_id(descriptor))
                if stat.S_ISFIFO(mode):
                    self._waiting[descriptor] = _bytes_in(descriptor)
        self.ids = tuple(ids)

    def rewind(self) -> None:
        """Put each regular file back to where it was as the run began."""
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)

    def has_shrunk(self) -> bool:
        """Tell whether a pipe has less in it than at first. That shows a reader which is no Python."""
        return any(_bytes_in(descriptor) < waiting for descriptor, waiting in self._waiting.items())


def _is_an_input(descriptor: int) -> bool:
    is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return os.get_inheritable(descriptor) and (descriptor == 0 or is_read_only)


def _bytes_in(pipe: int) -> int:
    count = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, count)
    return count[0]
