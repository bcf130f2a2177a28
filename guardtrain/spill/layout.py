"""Where torch and NumPy keep the address of their bytes, the way to free them, and their counts of references.

No function of either library changes where an object's bytes lie and nothing else: a storage that torch's
`_swap_data_ptr_` has moved can no longer be resized, and an array cannot be moved at all. So a spill writes those
words itself. NumPy's are part of its public ABI. Torch's are not, so `marks` reads them in objects whose contents are
known, and nothing is spilled unless all are as expected.
"""

import ctypes
import functools
import sys
import sysconfig
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.spill import native
from guardtrain.spill.native import count_in, word_at

# Offsets in a c10::StorageImpl. A c10::TensorImpl has its count at the same place.
USE_COUNT = 8
STORAGE_DATA = 16
STORAGE_DELETER = 24
STORAGE_CONTEXT = 32  # what the deleter is called with
STORAGE_SIZE = 48
# Offsets in the context of a storage that `torch.from_numpy` has made
_LENDER = 8
_LENDERS_FUNCTION = 32
# Offsets in a PyArrayObject
ARRAY_DATA = 16
ARRAY_BASE = 48
ARRAY_HANDLER = 88
BYTES_DATA = bytes.__basicsize__ - 1  # in a bytes object

HANDLER_NAME = b"mem_handler"  # of the capsule around a handler


class UnknownLayout(Exception):
    """The installed Python, torch or NumPy keeps its memory in a way that a spill does not know."""


class Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`: the functions with which one array's bytes are allocated, resized and freed."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", c_void_p),
        ("calloc", c_void_p),
        ("realloc", c_void_p),
        ("free", c_void_p),
    )


class Marks(NamedTuple):
    """What tells apart the kinds of memory in this process.

    Attributes:
        usual_deleter: The deleter of torch's CPU allocator. Pinned, shared and borrowed memory have others.
        lent: The deleter of a storage that an array has lent its bytes to, and the function in its context.
        usual_handler: The address of the capsule of NumPy's own allocator.
        free_array: A function that gives an array's bytes back to that allocator, from their address and size.
        kept_by_torch: The references that torch has to a Python object while C++ code uses what it wraps.
    """

    usual_deleter: int
    lent: tuple[int, int]
    usual_handler: int
    free_array: Any
    kept_by_torch: int


@functools.cache
def marks() -> Marks:
    """Check the layout, and return the marks.

    Raises:
        UnknownLayout: If a word is not where it is expected.
    """
    is_usual_build = object.__basicsize__ == 16 and not sysconfig.get_config_var("Py_GIL_DISABLED")
    _expect(sys.implementation.name == "cpython" and is_usual_build, "this build of Python")
    array = np.empty(3)
    view = array[:]
    found = [word_at(id(view) + offset) for offset in (ARRAY_DATA, ARRAY_BASE)]
    _expect(found == [array.ctypes.data, id(array)], f"NumPy {np.__version__}")
    capsule = word_at(id(array) + ARRAY_HANDLER)
    handler = Handler.from_address(native.capsule_pointer(capsule, HANDLER_NAME))
    _expect(handler.name == b"default_allocator", f"NumPy's allocator {handler.name.decode()}")
    free = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_size_t)(handler.free)

    tensor = torch.empty(3, device="cpu")
    storage = tensor.untyped_storage()
    address = internals.storage_id(storage)
    found = [word_at(address + offset) for offset in (STORAGE_DATA, STORAGE_CONTEXT, STORAGE_SIZE)]
    counts = [count_in(word_at(owner + USE_COUNT)) for owner in (internals.tensor_id(tensor), address)]
    expected = [storage.data_ptr(), storage.data_ptr(), storage.nbytes()]
    _expect(found == expected and counts == [1, 2], f"torch {torch.__version__}")
    kept_by_torch = count_in(word_at(id(storage))) - 1  # one is the variable's
    _expect(kept_by_torch in (0, 1), "Python under this debugger")
    return Marks(
        usual_deleter=word_at(address + STORAGE_DELETER),
        lent=_mark_of_lending(array),
        usual_handler=capsule,
        free_array=functools.partial(free, handler.context),
        kept_by_torch=kept_by_torch,
    )


def lender_of(storage: torch.UntypedStorage) -> Any:
    """Return the array whose bytes a storage has borrowed through `torch.from_numpy`, or None."""
    deleter, function = marks().lent
    address = internals.storage_id(storage)
    context = word_at(address + STORAGE_CONTEXT)
    if word_at(address + STORAGE_DELETER) != deleter or word_at(context + _LENDERS_FUNCTION) != function:
        return None
    return ctypes.cast(word_at(context + _LENDER), ctypes.py_object).value


def _mark_of_lending(array: Any) -> tuple[int, int]:
    storage = torch.from_numpy(array).untyped_storage()
    address = internals.storage_id(storage)
    context = word_at(address + STORAGE_CONTEXT)
    _expect(word_at(context + _LENDER) == id(array), f"torch {torch.__version__}")
    return word_at(address + STORAGE_DELETER), word_at(context + _LENDERS_FUNCTION)


def _expect(is_so: bool, what: str) -> None:
    if not is_so:
        raise UnknownLayout(f"the guard does not know how {what} keeps memory. Try a newer guardtrain.")
