"""Laying buffers out in a file, and writing it."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from guardtrain.common.sizes import MIB
from guardtrain.spill.buffers import Buffer
from guardtrain.spill.native import PAGE, bytes_at

_ALIGNMENT = 64  # a buffer keeps its address modulo this, since vector code may round otherwise at another alignment
_PADDING = memoryview(bytes(_ALIGNMENT))
_MOST_PIECES = 1024  # that one call may write
_PIECE_BYTES = 64 * MIB  # the kernel writes less than 2 GiB in one call


@dataclass
class Plan:
    """One file, and the offset in it at which each buffer begins. In place, that may be before the file does."""

    holder: str
    is_in_place: bool = False
    offsets: dict[Buffer, int] = field(default_factory=dict)
    size: int = 0

    @classmethod
    def in_place(cls, buffer: Buffer) -> "Plan":
        """Return the plan of a file that has the whole pages of one buffer."""
        head = -buffer.address % PAGE
        return cls(buffer.holder, is_in_place=True, offsets={buffer: -head}, size=(buffer.size - head) // PAGE * PAGE)

    def pack(self, buffer: Buffer) -> None:
        """Add a buffer at the end."""
        self.offsets[buffer] = self.size + (buffer.address - self.size) % _ALIGNMENT
        self.size = self.offsets[buffer] + buffer.size

    def write(self, descriptor: int) -> bool:
        """Write the file. Return False if another thread has freed one of its buffers meanwhile."""
        pieces = list(self._pieces())
        done = 0
        while done < len(pieces):
            try:
                count = os.writev(descriptor, pieces[done : done + _MOST_PIECES])
            except OSError as error:
                if error.errno != errno.EFAULT:
                    raise
                return False
            while done < len(pieces) and count >= pieces[done].nbytes:
                count -= pieces[done].nbytes
                done += 1
            if count:
                pieces[done] = pieces[done][count:]
        return True

    def _pieces(self) -> Iterator[memoryview]:
        end = 0
        for buffer, offset in self.offsets.items():
            if offset > end:
                yield _PADDING[: offset - end]
            end = min(self.size, offset + buffer.size)
            for start in range(max(0, offset), end, _PIECE_BYTES):
                yield bytes_at(buffer.address + start - offset, min(_PIECE_BYTES, end - start))
