"""Extents: the files that spilled buffers lie in, and their mappings.

An extent is a file with no name, mapped once and privately. So a write changes only the writer's own copy of a page,
and a forked process has the values that it had at the fork. The file is written whole before it is mapped, and never
again, so no access can find the disk full. Its descriptor is closed, and the kernel deletes it with its last mapping.

The buffers in an extent keep it alive, in place of their old allocations: a storage through its deleter, and an array
through its handler. So it goes at once with the last of them, in whatever thread that is.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from ctypes import c_size_t, c_void_p, py_object
from typing import Any

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.sensing import spilled
from guardtrain.spill import layout, native
from guardtrain.spill.transaction import Transaction

IN_USE: set[int] = set()  # the contexts of spilled storages, and the handlers or bases of spilled arrays

_WATCHERS: list[weakref.ref["Extent"]] = []
native.add_reference(_WATCHERS)  # buffers may outlive this module, as the interpreter ends

_REALLOC = ctypes.CFUNCTYPE(c_void_p, py_object, c_void_p, c_size_t)(
    lambda extent, address, size: extent.resize(address, size)
)
_NO_MEMORY = ctypes.CFUNCTYPE(c_void_p)(lambda: None)  # for new memory, NumPy asks no array's own handler


class Extent(layout.Handler):
    """One mapped file. It is also the NumPy handler of the arrays in it, whose `free` drops a reference to it.

    Attributes:
        address: Where the file is mapped at first.
        size: The size of the file.
        capsule: What an array has as its handler.
    """

    def __init__(self, holder: str, descriptor: int, size: int) -> None:
        """Map a file that has been written.

        Raises:
            OSError: If the kernel refuses.
        """
        super().__init__(name=b"guardtrain_spill", version=1, context=id(self))
        self.malloc = ctypes.cast(_NO_MEMORY, c_void_p)
        self.calloc = self.malloc
        self.realloc = ctypes.cast(_REALLOC, c_void_p)
        self.free = ctypes.cast(native.drop_reference, c_void_p)
        self.capsule = native.new_capsule(ctypes.addressof(self), layout.HANDLER_NAME, None)
        self._marks = {id(self), id(self.capsule)}
        self._resized: dict[int, Any] = {}
        self.address: int = native.map_memory(None, size, native.READ_AND_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
        if self.address == native.MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._readable = range(self.address, self.address + size)  # where its buffers lie
        self.size = size
        spilled.CHANGES.append((holder, size))
        self._arrange_for_end(holder)
        IN_USE.update(self._marks)

    def as_storage(self) -> torch.UntypedStorage:
        """Return a storage that keeps this extent alive, as does each slice of it. Call it at most once."""
        storage = torch.frombuffer(self, dtype=torch.uint8).untyped_storage()
        self._marks.add(internals.storage_id(storage))
        IN_USE.update(self._marks)
        return storage

    def resize(self, address: int, size: int) -> int | None:
        """Copy an array into memory of a new size, which this extent then keeps. Return None if there is none."""
        try:
            memory = np.empty(size, np.uint8)
        except MemoryError:
            return None
        earlier = self._resized.pop(address, None)
        # NumPy does not tell the old size, and fills with zeros what lies beyond it.
        readable = self._readable.stop - address if earlier is None else earlier.size
        ctypes.memmove(memory.ctypes.data, address, min(size, readable))
        self._resized[memory.ctypes.data] = memory
        return int(memory.ctypes.data)

    def lie_over(self, switch: Transaction, buffer: range, first_page: int, free: Callable[[], None]) -> None:
        """Add the steps that move the mapping over a buffer's own pages. `free` then waits for this extent's end."""
        size = self.size
        # An allocator relies on its pages being anonymous: jemalloc takes those that it has purged for zeros.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | native.MAP_FIXED
        giving_back = Transaction()
        giving_back.expect(first_page, native.map_memory, first_page, size, native.READ_AND_WRITE, flags, -1, 0)
        giving_back.call(free)
        giving_back.call(native.drop_reference, id(free))
        switch.expect(first_page, native.move_mapping, self.address, size, size, native.MREMAP_TO_ADDRESS, first_page)
        switch.call(native.add_reference, free)  # so that it never has them back otherwise
        switch.call(self._unmapping.steps.__setitem__, slice(None), giving_back.steps)
        switch.call(setattr, self, "_readable", buffer)

    def _arrange_for_end(self, holder: str) -> None:
        """Prepare the steps that run as this extent is freed. They are C, in which Ctrl-C cannot be raised and lost."""
        self._unmapping = Transaction()
        self._unmapping.expect(0, native.unmap, self.address, self.size)
        ending = Transaction()
        ending.call(IN_USE.difference_update, self._marks)
        ending.call(spilled.CHANGES.append, (holder, -self.size))
        ending.attempt(self._unmapping)
        _WATCHERS.append(weakref.ref(self, ending.as_callback()))


def forget_freed() -> None:
    """Drop what is left of the extents that have been freed."""
    _WATCHERS[:] = [watcher for watcher in _WATCHERS if watcher() is not None]
