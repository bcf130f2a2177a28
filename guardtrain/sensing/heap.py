"""malloc's own account of the heap, which tells memory in use from memory that malloc merely keeps."""

import ctypes
import functools
import platform
import re
import sys
from typing import Any

_REPLACEMENTS = {"jemalloc": "mallctl", "tcmalloc": "tc_malloc", "mimalloc": "mi_malloc"}
_ALWAYS_REPLACED = ("malloc", "calloc", "realloc", "free")
_PURGE_ALL_ARENAS = b"arena.4096.purge"
_TOTAL = re.compile(rb'<(\w+) type="(\w+)"[^>]* size="(\d+)"')
_COUNTS_ALL_SINCE = (2, 30)  # an older malloc_info leaves out the top of each heap


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


@functools.cache
def allocator_name() -> str:
    """Return the name of the library whose malloc this process calls."""
    libc = _libc()
    if libc is None or not hasattr(libc, "gnu_get_libc_version"):
        return "system"
    # A program that is not position-independent, such as Debian's and Ubuntu's Python, has a stub of its own for each
    # function whose address it takes. Another malloc has to replace all of these, so one that is glibc's is proof.
    own = ctypes.CDLL("libc.so.6")
    if any(_address_of(libc[name]) == _address_of(own[name]) for name in _ALWAYS_REPLACED):
        return "glibc"
    return next((name for name, symbol in _REPLACEMENTS.items() if hasattr(libc, symbol)), "preloaded")


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def glibc() -> Any:
    """Return the C library, if its malloc is the one in use."""
    return _libc() if allocator_name() == "glibc" else None


def free_space() -> int | None:
    """Return the writable bytes that malloc holds and nothing uses, or None without glibc 2.30.

    This is slow on a heap with many chunks.
    """
    if glibc() is None:
        return None
    version = tuple(map(int, platform.libc_ver()[1].split(".")[:2]))
    if version < _COUNTS_ALL_SINCE:
        return None
    totals = _TOTAL.findall(_malloc_info().rpartition(b"</heap>")[2])
    size = {(tag, kind): int(value) for tag, kind, value in totals}
    # A thread's heap that shrinks stays mapped, and mallinfo2 does not tell by how much. The main thread gets such a
    # heap too, once one of its allocations has failed.
    shrunk = size[b"aspace", b"mprotect"] - size[b"aspace", b"total"]
    return size[b"total", b"fast"] + size[b"total", b"rest"] + shrunk


def _malloc_info() -> bytes:
    libc = glibc()
    text = ctypes.c_void_p()
    length = ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(length)))
    if not stream:
        raise MemoryError
    libc.malloc_info(0, stream)
    libc.fclose(stream)
    try:
        return ctypes.string_at(text, length.value) if text else b""
    finally:
        libc.free(text)


def in_use() -> int | None:
    """Return the bytes that jemalloc or tcmalloc has handed out and not had back, or None under another malloc."""
    libc = _libc()
    name = allocator_name()
    count = ctypes.c_size_t(1)
    result = ctypes.byref(count)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    if name == "jemalloc":
        libc.mallctl(b"epoch", None, None, result, size)  # it refreshes the figures
        has_failed = libc.mallctl(b"stats.allocated", result, ctypes.byref(size), None, ctypes.c_size_t(0))
        return None if has_failed else count.value
    if name == "tcmalloc" and hasattr(libc, "MallocExtension_GetNumericProperty"):
        is_known = libc.MallocExtension_GetNumericProperty(b"generic.current_allocated_bytes", result)
        return count.value if is_known else None
    return None


def give_back() -> None:
    """Have malloc give its free pages back to the kernel, whichever library it is from."""
    libc = _libc()
    name = allocator_name()
    if name == "jemalloc":
        libc.mallctl(_PURGE_ALL_ARENAS, None, None, None, ctypes.c_size_t(0))
    elif name == "tcmalloc" and hasattr(libc, "MallocExtension_ReleaseFreeMemory"):
        libc.MallocExtension_ReleaseFreeMemory()
    elif name == "mimalloc":
        libc.mi_collect(True)
    else:
        trim()


def trim() -> None:
    """Have glibc give its free pages back to the kernel."""
    if libc := glibc():
        libc.malloc_trim(0)
