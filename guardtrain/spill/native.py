"""This process's memory as 64-bit words, and the C functions that a spill calls. All but `map_memory` keep the GIL."""

import ctypes
import mmap
from ctypes import c_int, c_long, c_size_t, c_void_p, py_object
from typing import Any

PAGE = mmap.PAGESIZE
READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FIXED = 0x10
MAP_FAILED = c_void_p(-1).value
MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED

_WORD_BYTES = 8
_ADDRESS_SPACE = 2**57
_COUNT_BITS = 2**32 - 1  # the other half of a reference count's word has flags, or the count of weak references

# A view cannot begin at address 0, so it begins at the next word.
_ALL_BYTES = (ctypes.c_char * _ADDRESS_SPACE).from_address(_WORD_BYTES)
WORDS = memoryview(_ALL_BYTES).cast("B").cast("Q")


def index_of(address: int) -> int:
    """Return the index in `WORDS` of the word at an address."""
    return address // _WORD_BYTES - 1


def word_at(address: int) -> int:
    """Return the word at an address."""
    return WORDS[address // _WORD_BYTES - 1]


def count_in(word: int) -> int:
    """Return the count of references that a word of Python's or torch's has."""
    return word & _COUNT_BITS


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of memory. If it may have been freed, only the kernel may read it."""
    return memoryview(_ALL_BYTES)[address - _WORD_BYTES : address - _WORD_BYTES + size]


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


map_memory = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long, use_errno=True)(
    ("mmap", ctypes.pythonapi)
)
unmap = _function("munmap", c_int, c_void_p, c_size_t)
move_mapping = _function("mremap", c_void_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p)
advise = _function("madvise", None, c_void_p, c_size_t, c_int)
compare = _function("memcmp", c_int, c_void_p, c_void_p, c_size_t)
add_reference = _function("Py_IncRef", None, py_object)
drop_reference = _function("Py_DecRef", None, c_void_p)  # it takes an id
new_capsule = _function("PyCapsule_New", py_object, c_void_p, ctypes.c_char_p, c_void_p)
capsule_pointer = _function("PyCapsule_GetPointer", c_void_p, c_void_p, ctypes.c_char_p)
