"""Rebuilding objects that the fit has made, where pickle would fail or would not make them as they are.

Each `reduce_` function returns what `__reduce__` would: a function and its arguments. State files name those functions.
"""

import importlib
import io
import marshal
import mmap
import threading
import types
import weakref
from typing import Any, cast

import numpy as np
import torch

from guardtrain.resume.state import kinds, tensors
from guardtrain.resume.state.buffers import Buffer

Reduced = tuple[Any, ...]

_LOCK = type(threading.Lock())
_REENTRANT_LOCK = type(threading.RLock())
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    """Reduce a storage to its bytes and its device."""
    return _storage, (Buffer(storage), str(storage.device))


def reduce_array(array: np.ndarray) -> Reduced:
    """Reduce an array of numbers. A mapped file is mapped again, and a view stays a view of its base."""
    if type(array) is np.memmap and isinstance(cast("object", array.base), mmap.mmap):
        mode = "r+" if array.mode == "w+" else array.mode
        order = "C" if array.flags.c_contiguous else "F"
        return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    base = tensors.base_of(array)
    if base is not None:
        return _array_view, (base, array.dtype, array.shape, tensors.offset_in(base, array), array.strides)
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    content = tensors.read_array(array)[tensors.BYTES]
    return _array, (content, array.dtype, array.shape, "F" if is_fortran else "C")


def reduce_function(function: types.FunctionType) -> Reduced:
    """Reduce a closure or a lambda. Its cells are nodes, and are filled when they are made."""
    module = function.__globals__["__name__"]
    return _function, (marshal.dumps(function.__code__), module, function.__qualname__, function.__closure__)


def reduce_class(kind: type) -> Reduced:
    """Reduce a class that was made in mid-fit, as `parametrize` does. Its attributes follow as its fields."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind), (kind.__name__, kind.__bases__, names)


def reduce_other(value: Any) -> Reduced | None:
    """Reduce a value of the standard library's that pickle refuses. Return None for any other."""
    kind = type(value)
    if kind is types.MethodType:
        return _method, kinds.components_of(value)
    if kind in (property, staticmethod, classmethod):
        return kind, kinds.components_of(value)
    if issubclass(kind, weakref.ref):
        return _weak_reference, kinds.components_of(value)
    if kind in weakref.ProxyTypes:
        return _weak_proxy, kinds.components_of(value)
    if kind is types.ModuleType:
        return importlib.import_module, (value.__name__,)
    if kind is types.GeneratorType and value.gi_frame is None:
        return iter, ((),)
    if kind is _LOCK:
        return _lock, ()
    if kind is _REENTRANT_LOCK:
        return threading.RLock, ()
    if kind in _FILES and type(getattr(value, "name", None)) is str and not value.name.startswith("<"):
        return _reduce_file(value)
    return None


def make_tensor(data: Any, kind: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
    """Make a tensor of that class from a `DATA` field, without running any code of the class."""
    tensor = tensors.with_data(data)
    return tensor if isinstance(tensor, kind) else torch.Tensor._make_subclass(kind, tensor)


def make_cell() -> types.CellType:
    return types.CellType()


def make_instance(kind: type, base: Any) -> Any:
    """Make an empty object of a class, through the `__new__` of its native base and no code of its own."""
    return base.__new__(kind)


def without_graph(tensor: torch.Tensor, stand_in: Any) -> torch.Tensor:
    """Return a tensor that has the values of one with a graph. A backward pass into it uses the stand-in."""
    with torch.enable_grad():
        return _Cut.apply(torch.zeros((), requires_grad=True), [tensor], [stand_in])  # type: ignore[no-any-return,no-untyped-call]


class _Cut(torch.autograd.Function):
    """The end of a graph that was not saved. Its arguments come in lists, which autograd does not look into."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, tensor: list[torch.Tensor], stand_in: list[Any]) -> torch.Tensor:
        context.stand_in = stand_in
        return tensor[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context.stand_in[0]()


def _storage(content: Buffer, device: str) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(content.size, device=device)
    content.copy_into(storage)
    return storage


def _array(content: Buffer, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    array = np.empty(shape, dtype, order)
    content.copy_into(array)
    return array


def _array_view(base: np.ndarray, dtype: np.dtype, shape: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, base, offset, strides)


def _function(code: bytes, module: str, name: str, closure: Any) -> types.FunctionType:
    function = types.FunctionType(marshal.loads(code), vars(importlib.import_module(module)), closure=closure)
    function.__qualname__ = name
    return function


def _method(function: Any, owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def _weak_reference(referent: Any) -> Any:
    return weakref.ref(_or_short_lived(referent))


def _weak_proxy(referent: Any) -> Any:
    return weakref.proxy(_or_short_lived(referent))


def _or_short_lived(referent: Any) -> Any:
    """Return the referent, or for a dead one an object that goes at once, and so leaves a dead reference again."""
    return set() if referent is None else referent


def _lock() -> Any:
    return threading.Lock()


def _reduce_file(file: Any) -> Reduced:
    if not file.closed and file.writable():
        file.flush()
    position = None if file.closed else file.tell()
    return _file, (file.name, file.mode, getattr(file, "encoding", None), position)


def _file(name: str, mode: str, encoding: str | None, position: int | None) -> Any:
    """Open a file again at its position, without truncating it. With no position, return a closed file."""
    if position is None:
        closed = io.StringIO()
        closed.close()
        return closed
    if "w" in mode or "x" in mode:
        mode = "r+b" if "b" in mode else "r+"
    file = open(name, mode, encoding=encoding)  # noqa: SIM115
    file.seek(position)
    return file
