"""Looking into one Python object without running any of its owner's code.

Hence `type(x)` for `isinstance`, and the base classes' own methods: a subclass or proxy may override anything else.
"""

import array
import contextlib
import ctypes
import functools
import gc
import io
import mmap
import socket
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import frame_variables
from guardtrain.diagnosis.census.classes import Layout, ancestors, class_attributes
from guardtrain.diagnosis.census.keys import key_label

ATOMS = frozenset(map(id, (int, float, bool, complex, str, bytes, type(None), range)))
_CACHE: Any = type(functools.cache(id))
_WITH_DESCRIPTOR = (io.FileIO, socket.SocketType, mmap.mmap)
_FEW_REFERENCES = 32
_CTYPES_DATA = ctypes.Array.__mro__[1]


def own_bytes(value: Any, layout: Layout) -> int:
    size = int(layout.sizeof(value)) + 16
    if issubclass(layout.kind, _CTYPES_DATA):
        return size + ctypes.sizeof(value)
    if issubclass(layout.kind, io.StringIO) and not io.StringIO.closed.__get__(value):
        return size + io.StringIO.tell(value)
    if layout.kind is mmap.mmap and not value.closed:
        return size + len(value)
    return size


def holds_descriptor(value: Any, layout: Layout) -> bool:
    if issubclass(layout.kind, Connection):
        return not Connection.closed.fget(value)  # type: ignore[attr-defined]
    if not issubclass(layout.kind, _WITH_DESCRIPTOR):
        return False
    if issubclass(layout.kind, socket.SocketType):
        return socket.SocketType.fileno(value) >= 0
    base: Any = io.FileIO if issubclass(layout.kind, io.FileIO) else mmap.mmap
    return not base.closed.__get__(value)


def is_running_thread(value: Any, layout: Layout) -> bool:
    return issubclass(layout.kind, threading.Thread) and any(value is each for each in threading.enumerate())


def members(value: Any) -> dict[str, Any]:
    """Its attributes or variables, by their bare names."""
    named = attributes(value, Layout.of(type(value))) if id(type(value)) not in ATOMS else []
    return {label.rpartition(".")[2]: each for label, each in named if label.startswith(".")}


def attributes(value: Any, layout: Layout) -> list[tuple[str, Any]]:
    """What the object refers to by name, as ``(".name", target)``."""
    kind = layout.kind
    if layout.is_stand_in:
        return [("", value.stands_for)]
    if kind is types.FunctionType:
        return list(_function_state(value))
    if kind is types.MethodType:
        return [(".__self__", value.__self__), ("", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [(".__self__", value.__self__)]
    if kind is types.GeneratorType:
        return _generator_state(value)
    if kind in (staticmethod, classmethod):
        return [("", value.__func__)]
    if kind is property:
        return [("", value.fget)]
    if issubclass(kind, type):
        return _named(class_attributes(value).copy())
    if issubclass(kind, np.ndarray):
        return [("", np.ndarray.__dict__["base"].__get__(value))]
    table = dict.copy(layout.dict_slot.__get__(value)) if layout.dict_slot else {}
    for name, slot in layout.slots:
        with contextlib.suppress(AttributeError):
            table[name] = slot.__get__(value)
    if issubclass(kind, torch.nn.Module):
        for name in internals.MODULE_TABLES:
            if type(table.get(name)) in (dict, OrderedDict):
                table.update(table.pop(name))
    named = _named(table)
    if layout.is_foreign and kind is not _CACHE and not issubclass(kind, _READ_BY_NAME):
        # A C object's references have no names, so what they hold goes by the object's own path.
        targets = _references(value, layout)
        named += [("", each) for each in targets] if len(targets) <= _FEW_REFERENCES else []
    return named


def _references(value: Any, layout: Layout) -> list[Any]:
    own_dict = layout.dict_slot.__get__(value) if layout.dict_slot else None
    return [each for each in gc.get_referents(value) if each is not own_dict and each is not layout.kind]


def _named(table: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [
        (f".{name}" if name.isidentifier() else f"[{name}]" if name.isdigit() else key_label(name), target)
        for name, target in table.items()
        if type(name) is str and (not name.startswith("__") or name == "__call__")
    ]


def _generator_state(generator: Any) -> list[tuple[str, Any]]:
    """Its variables, then what its `for` or `yield from` draws on, which has no name."""
    if (frame := generator.gi_frame) is None:
        return []
    named = [(f".{name}", each) for name, each in frame_variables(frame)]
    held = gc.get_referents(generator, frame)  # the frame has them before Python 3.11
    return named + [
        ("", each) for each in held if any("__next__" in class_attributes(base) for base in ancestors(type(each)))
    ]


def _function_state(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".__closure__.{name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield f".__defaults__.{name}", default
    yield from _named(vars(function).copy())


@dataclass(frozen=True, slots=True)
class Entries:
    """What an object holds without names: a container's items, a cache's results, or a C object's references."""

    source: Any
    base: Any
    length: int
    bound: int | None = None
    has_labels: bool = False

    @classmethod
    def of(cls, value: Any, layout: Layout) -> "Entries | None":
        if base := layout.container:
            bound = deque.__dict__["maxlen"].__get__(value) if base is deque else None
            return cls(value, base, base.__len__(value), bound, has_labels=base not in (set, frozenset))
        if not layout.is_foreign or issubclass(layout.kind, _READ_BY_NAME):
            return None
        targets = _references(value, layout)
        if layout.kind is _CACHE:
            info = value.cache_info()
            table = next((each for each in targets if type(each) is dict and len(each) == info.currsize), {})
            if info.maxsize is None:
                return cls(table, dict, info.currsize)
            # A bounded cache lists the key and the result of each entry first.
            pairs = [each for each in targets if not issubclass(type(each), type)][: 2 * info.currsize]
            return cls(list(zip(pairs[::2], pairs[1::2], strict=False)), list, info.currsize, info.maxsize)
        return cls(targets, list, len(targets)) if len(targets) > _FEW_REFERENCES else None

    def labelled(self) -> list[tuple[str, Any]]:
        if issubclass(self.base, dict):
            return [(key_label(key), each) for key, each in list(dict.items(self.source))]
        return [(f"[{index}]", each) for index, each in enumerate(list(self.base.__iter__(self.source)))]

    def newest(self, count: int) -> list[tuple[Any, ...]]:
        """The last entries, each as the objects that it consists of. The rest are not touched."""
        if issubclass(self.base, dict):
            return list(islice(reversed(dict.items(self.source)), count))
        if self.base is tuple:
            return [(each,) for each in tuple.__getitem__(self.source, slice(None, -count - 1, -1))]
        walk = getattr(self.base, "__reversed__", self.base.__iter__)
        return [(each,) for each in list(islice(walk(self.source), count))]

    def sample(self, count: int, reach: int = 0) -> list[tuple[Any, ...]]:
        """About `count` entries. Touching them all would copy the pages that forked workers share.

        Args:
            reach: A dict up to this long is gone through, so that the sample is spread over all of it.
        """
        if self.length <= count:
            return self.newest(count)
        if self.base in (list, tuple):
            stride = self.length // count | 1
            return [(each,) for each in self.base.__getitem__(self.source, slice(None, None, -stride))]
        if issubclass(self.base, dict) and self.length <= reach:
            return list(islice(dict.items(self.source), 0, None, self.length // count | 1))
        if issubclass(self.base, dict):
            return self.newest(count // 2) + list(islice(dict.items(self.source), count // 2))
        return self.newest(count)


_READ_BY_NAME = (
    *(type, types.FunctionType, types.MethodType, types.BuiltinMethodType, types.GeneratorType, types.CodeType),
    *(staticmethod, classmethod, property, np.ndarray, np.generic, array.array, types.SimpleNamespace),
)
