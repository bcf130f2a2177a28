"""glibc's own account of the heap, which tells memory in use from memory that malloc merely keeps."""

import ctypes
import functools
import sys
from typing import Any

_REPLACEMENTS = {"jemalloc": "mallctl", "tcmalloc": "tc_malloc", "mimalloc": "mi_malloc"}
_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


@functools.cache
def allocator_name() -> str:
    """Whose malloc this process calls."""
    libc = _libc()
    if libc is None or not hasattr(libc, "gnu_get_libc_version"):
        return "system"
    glibc_malloc = ctypes.CDLL("libc.so.6").malloc
    if ctypes.cast(libc.malloc, ctypes.c_void_p).value == ctypes.cast(glibc_malloc, ctypes.c_void_p).value:
        return "glibc"
    return next((name for name, symbol in _REPLACEMENTS.items() if hasattr(libc, symbol)), "preloaded")


def glibc() -> Any:
    """The C library, if its malloc is the one in use."""
    return _libc() if allocator_name() == "glibc" else None


def free_space() -> tuple[int, int] | None:
    """Bytes that malloc holds and nothing uses, and their chunks; None without glibc 2.33. Slow with many chunks."""
    if not hasattr(glibc(), "mallinfo2"):
        return None
    mallinfo2 = glibc().mallinfo2
    mallinfo2.restype = _Mallinfo2
    info = mallinfo2()
    return info.fordblks, info.ordblks + info.smblks


def trim() -> None:
    if libc := glibc():
        libc.malloc_trim(0)
