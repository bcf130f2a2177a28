"""Reading and writing the fields of any node."""

import pickle
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from guardtrain.resume.state import containers, kinds, natives, tensors
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import ITEMS, KEYS, Fields, Removed
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.tensors import BYTES
from guardtrain.resume.state.variables import Variable
from guardtrain.torch_internals import COMPILED_CALL

CLASS = "<class>"
VALUE = "<value>"
_PICKLE = "<pickle>"

# The next `iter` makes a loader's iterator, and Python keeps the others for itself.
_LIVE_ITERATOR = "_iterator"
_UNSAVED = {COMPILED_CALL, "__dict__", "__weakref__", "__slotnames__", "__annotations__", "__doc__", "_abc_impl"}


class Rules(NamedTuple):
    """What a framework knows about its own objects.

    Attributes:
        attributes: Gives the only attributes of such an object that are state, or None if all are.
        is_loader: Tells whether such an object keeps a live iterator, which is not state.
        momentary: The names of attributes that only say what the framework is doing just now.
        leaves_weights: Whether the values of parameters are the framework's to save, as those of a sharded model are.
    """

    attributes: Callable[[type], tuple[str, ...] | None] = lambda kind: None
    is_loader: Callable[[type], bool] = lambda kind: False
    momentary: frozenset[str] = frozenset()
    leaves_weights: bool = False


class _Kind(NamedTuple):
    """What is worked out once for each class."""

    is_scalar: bool
    is_composite: bool
    only: tuple[str, ...] | None
    slots: dict[str, Any]
    is_native: bool
    is_container: bool
    is_loader: bool


class Nodes:
    """Reads and writes fields by a framework's rules."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._kinds: dict[type, _Kind] = {}

    def is_constant(self, value: object) -> bool:
        """Tell whether it is a scalar, or a library's class or function."""
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            # A library's decorator gives its wrapper the module of the user's function.
            is_users = kinds.is_users(value) or kinds.is_users_module(kinds.module_of(value))
            return not is_users and (kinds.is_importable(value) or kinds.module_of(value) == "builtins")
        return self._kind(kind).is_scalar

    def is_composite(self, value: object) -> bool:
        return self._kind(type(value)).is_composite

    def is_machinery(self, value: object) -> bool:
        """Tell whether it belongs to the process, and cannot be taken to another."""
        return self._kind(type(value)).only is not None

    def is_frameworks(self, value: object) -> bool:
        """Tell whether it is one of the framework's own objects that have state, such as a Trainer."""
        return bool(self._kind(type(value)).only)

    def is_native(self, value: object) -> bool:
        """Tell whether it has state that none of its fields shows."""
        return self._kind(type(value)).is_native

    def is_opaque(self, value: object) -> bool:
        """Tell whether it is a node with state that none of its fields shows."""
        return self.is_native(value) and not (self.is_constant(value) or self.is_composite(value))

    def read(self, node: Any) -> Fields:
        kind = type(node)
        if kind is Variable:
            return {VALUE: node.namespace[node.name]} if node.name in node.namespace else {}
        if (only := self._kind(kind).only) is not None:
            only = (*only, *self._added_attributes(node))
            return {f".{name}": getattr(node, name) for name in only if hasattr(node, name)} or natives.read(node)
        if issubclass(kind, type):
            is_users = kinds.is_users(node)
            return {**self._attributes(node), "<bases>": node.__bases__} if is_users else {}
        if kind is torch.UntypedStorage:
            return {BYTES: Buffer(node)}
        if issubclass(kind, np.ndarray):
            return tensors.read_array(node)
        if kind is types.CellType:
            return _read_cell(node)
        attributes = self._attributes(node)
        if self._is_known_by_its_pickle(node, attributes):
            return {_PICKLE: _pickled_state(node)}
        return {CLASS: kind, **attributes, **self._contents(node)}

    def write(self, node: Any, fields: Fields) -> None:
        """Set these fields, and leave the others."""
        for label, value in sorted(fields.items(), key=_place_in_writing):
            if label.startswith("."):
                self._write_attribute(node, label[1:], value)
            elif label == CLASS:
                if type(node) is not value:
                    object.__setattr__(node, "__class__", value)
            else:
                _write_content(node, label, value)

    def _kind(self, kind: type) -> _Kind:
        if (known := self._kinds.get(kind)) is None:
            only = self._rules.attributes(kind)
            is_container = containers.base_of(kind) is not None
            is_understood = is_container or issubclass(kind, (torch.Tensor, np.ndarray, *natives.GENERATORS))
            known = self._kinds[kind] = _Kind(
                is_scalar=kind is LeftBehind or kinds.is_scalar(kind),
                is_composite=kind is not LeftBehind and kinds.is_composite(kind),
                only=() if only is None and kinds.is_machinery(kind) else only,
                slots=dict(_slots(kind)),
                is_native=kinds.is_native(kind) and not is_understood and kind.__module__ not in ("builtins", "types"),
                is_container=is_container,
                is_loader=self._rules.is_loader(kind),
            )
        return known

    def _added_attributes(self, node: Any) -> list[str]:
        """Name what the user's code has put on a framework's object, or on machinery of a class of its own."""
        kind: Any = type(node)
        if not (self._kind(kind).only or kinds.is_users(kind)):
            return []
        added = (name for name in _vars(node) if name not in kinds.names_in_library_code(kind))
        return [name for name in added if not kinds.is_guards(_vars(node)[name]) and "guardtrain" not in name]

    def _attributes(self, node: Any) -> Fields:
        kind = self._kind(type(node))
        attributes = dict(_vars(node))
        for name, slot in kind.slots.items():
            try:
                attributes[name] = slot.__get__(node)
            except AttributeError:
                continue
        if kind.is_loader and _LIVE_ITERATOR in attributes:
            attributes[_LIVE_ITERATOR] = None
        fields = {}
        for name, value in attributes.items():
            if not self._kind(type(value)).is_scalar and kinds.is_guards(value):
                value = _vars(value).get("_shadowed")
                if value is None:
                    continue
            if name not in _UNSAVED and name not in self._rules.momentary:
                fields[f".{name}"] = value
        return fields

    def _write_attribute(self, node: Any, name: str, value: Any) -> None:
        kind = self._kind(type(node))
        if kind.only is not None or issubclass(type(node), type):
            delattr(node, name) if value is Removed else setattr(node, name, value)
        elif name in kind.slots:
            kind.slots[name].__delete__(node) if value is Removed else kind.slots[name].__set__(node, value)
        elif value is Removed:
            _vars(node).pop(name, None)
        else:
            _vars(node)[name] = value

    def _contents(self, node: Any) -> Fields:
        kind = type(node)
        if self._kind(kind).is_container:
            factory = {"<default_factory>": node.default_factory} if issubclass(kind, defaultdict) else {}
            return {**factory, **containers.read(node)}
        if issubclass(kind, torch.Tensor):
            is_left = self._rules.leaves_weights and (issubclass(kind, torch.nn.Parameter) or _is_a_shard(node))
            return tensors.read_tensor(node, with_values=not is_left)
        if kind is types.FunctionType:
            defaults = {"<__defaults__>": node.__defaults__, "<__kwdefaults__>": node.__kwdefaults__}
            return {**defaults, "<closure>": node.__closure__}
        return natives.read(node)

    def _is_known_by_its_pickle(self, node: Any, attributes: Fields) -> bool:
        """Tell whether it is a library's object with native parts, such as a DataFrame, that can give its state."""
        kind = type(node)
        if not any("__setstate__" in vars(base) for base in kind.__mro__):
            return False
        if issubclass(
            kind, (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, Dataset, *natives.GENERATORS, *natives.CTYPES)
        ):
            return False
        parts = (part for part in (node, *attributes.values()) if not self.is_machinery(part))
        return any(map(self.is_opaque, parts)) and not kinds.is_users(kind)


class PickledState:
    """What a node's own `__setstate__` takes. It is asked for when it is needed, unless it has been loaded."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


def _pickled_state(node: Any) -> PickledState:
    def state() -> Any:
        reduced = node.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return reduced[2] if type(reduced) is tuple and len(reduced) > 2 else None

    return PickledState(state)


def _place_in_writing(field: tuple[str, Any]) -> int:
    label, value = field
    if label in (CLASS, tensors.DATA) or value is Removed:
        return 0
    return 2 if label == KEYS else 1


def _write_content(node: Any, label: str, value: Any) -> None:
    kind = type(node)
    if kind is Variable:
        node.namespace.pop(node.name, None) if value is Removed else node.namespace.update({node.name: value})
    elif kind is types.CellType:
        delattr(node, "cell_contents") if value is Removed else setattr(node, "cell_contents", value)
    elif issubclass(kind, np.ndarray):
        tensors.write_array(node, label, value)
    elif issubclass(kind, torch.Tensor):
        tensors.write_tensor(node, label, value)
    elif label in (ITEMS, KEYS) or label.startswith("["):
        containers.write(node, label, value)
    elif label in natives.LABELS:
        natives.write(node, label, value)
    elif label == _PICKLE:
        node.__setstate__(value.get())
    elif label not in ("<closure>", "<bases>"):  # which cannot have changed
        setattr(node, label.strip("<>"), value)


def _read_cell(cell: types.CellType) -> Fields:
    try:
        return {VALUE: cell.cell_contents}
    except ValueError:
        return {}


def _is_a_shard(tensor: torch.Tensor) -> bool:
    """Tell whether a sharding wrapper has made it, and may have freed its storage."""
    data = tensors.data_of(tensor)
    return data is None or tensor.grad_fn is not None or tensors.is_freed(*data)


def _vars(node: object) -> Any:
    try:
        return vars(node) if issubclass(type(node), type) else object.__getattribute__(node, "__dict__")
    except Exception:  # it has none, or its class makes one up
        return {}


def _slots(kind: type) -> Iterator[tuple[str, Any]]:
    for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
        yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)
