"""Reading and writing the fields of any node."""

import pickle
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from guardtrain.resume.state import containers, kinds, natives, tensors
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import KEYS, Fields, Removed
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.tensors import BYTES
from guardtrain.resume.state.variables import Variable
from guardtrain.torch_internals import COMPILED_CALL

CLASS = "<class>"
VALUE = "<value>"  # of a global variable or of a closure's cell
_PICKLE = "<pickle>"  # the only field of an object that is saved through its own `__setstate__`
_BASES = "<bases>"
_CLOSURE = "<closure>"

_LIVE_ITERATOR = "_iterator"  # A loader's next `iter` makes it again.
# Python and torch keep these attributes for themselves.
_UNSAVED = {COMPILED_CALL, "__dict__", "__weakref__", "__slotnames__", "__annotations__", "__doc__", "_abc_impl"}
# These have native state, but their fields show all of it.
_UNDERSTOOD = (torch.Tensor, np.ndarray, *natives.GENERATORS)
# These are read field by field, even if they have a `__setstate__`.
_NEVER_PICKLED = (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, Dataset, *natives.GENERATORS, *natives.CTYPES)


class Rules(NamedTuple):
    """What a framework knows about its own objects.

    Attributes:
        attributes: Gives, for a class, the only attributes of its objects that are state, or None if all are.
        is_loader: Tells whether an object of a class keeps a live iterator, which is not state.
        momentary: The names of attributes that only say what the framework is doing just now.
        leaves_weights: Whether the values of parameters are the framework's to save, as those of a sharded model are.
    """

    attributes: Callable[[type], tuple[str, ...] | None] = lambda kind: None
    is_loader: Callable[[type], bool] = lambda kind: False
    momentary: frozenset[str] = frozenset()
    leaves_weights: bool = False


class _Kind(NamedTuple):
    """What is worked out once for each class.

    Attributes:
        only: For machinery and the framework's objects, the only attributes that are state. For any other it is None.
        slots: The descriptor of each name in the `__slots__` of the class and its ancestors.
    """

    is_scalar: bool
    is_composite: bool
    only: tuple[str, ...] | None
    slots: dict[str, Any]
    is_native: bool
    is_container: bool
    is_loader: bool


class Nodes:
    """Reads and writes the fields of nodes, by a framework's rules."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._kinds: dict[type, _Kind] = {}

    def is_constant(self, value: object) -> bool:
        """Tell whether the value is a scalar, or a library's class or function. Neither is a node."""
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            # A library's decorator gives its wrapper the module of the user's function.
            is_users = kinds.is_users(value) or kinds.is_users_module(kinds.module_of(value))
            return not is_users and (kinds.is_importable(value) or kinds.module_of(value) == "builtins")
        return self._kind(kind).is_scalar

    def is_composite(self, value: object) -> bool:
        """Tell whether the value is no more than its `kinds.components_of`."""
        return self._kind(type(value)).is_composite

    def is_machinery(self, value: object) -> bool:
        """Tell whether the value belongs to the process, and cannot be taken to another."""
        return self._kind(type(value)).only is not None

    def is_frameworks(self, value: object) -> bool:
        """Tell whether the value is one of the framework's own objects that have state, such as a Trainer."""
        return bool(self._kind(type(value)).only)

    def is_opaque(self, value: object) -> bool:
        """Tell whether the value is a node with state that none of its fields shows."""
        return self._kind(type(value)).is_native and not (self.is_constant(value) or self.is_composite(value))

    def read(self, node: Any) -> Fields:
        """Return the node's fields. Those with bytes or members are views of the node, and not copies."""
        kind = type(node)
        if kind is Variable:
            return {VALUE: node.namespace[node.name]} if node.name in node.namespace else {}
        only = self._kind(kind).only
        if only is not None:
            names = [*only, *self._added_attributes(node)]
            fields = {f".{name}": getattr(node, name) for name in names if hasattr(node, name)}
            return fields or natives.read(node)
        if issubclass(kind, type):
            return {**self._attributes(node), _BASES: node.__bases__} if kinds.is_users(node) else {}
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
        """Set these fields of the node, and leave its others. A field whose value is `Removed` is deleted."""
        for label, value in sorted(fields.items(), key=_place_in_writing):
            if label.startswith("."):
                self._write_attribute(node, label[1:], value)
            elif label == CLASS:
                if type(node) is not value:
                    object.__setattr__(node, "__class__", value)
            else:
                _write_content(node, label, value)

    def _kind(self, kind: type) -> _Kind:
        known = self._kinds.get(kind)
        if known is None:
            known = self._classify(kind)
            self._kinds[kind] = known
        return known

    def _classify(self, kind: type) -> _Kind:
        only = self._rules.attributes(kind)
        if only is None and kinds.is_machinery(kind):
            only = ()
        is_container = containers.base_of(kind) is not None
        is_understood = is_container or issubclass(kind, _UNDERSTOOD)
        return _Kind(
            is_scalar=kind is LeftBehind or kinds.is_scalar(kind),
            is_composite=kind is not LeftBehind and kinds.is_composite(kind),
            only=only,
            slots=_slots(kind),
            is_native=kinds.is_native(kind) and not is_understood and kind.__module__ not in ("builtins", "types"),
            is_container=is_container,
            is_loader=self._rules.is_loader(kind),
        )

    def _added_attributes(self, node: Any) -> list[str]:
        """List the attributes that the user's code has put on a framework's object, or on machinery of its own."""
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
            except AttributeError:  # The slot is empty.
                continue
        if kind.is_loader and _LIVE_ITERATOR in attributes:
            attributes[_LIVE_ITERATOR] = None
        fields = {}
        for name, value in attributes.items():
            if not self._kind(type(value)).is_scalar and kinds.is_guards(value):
                value = _vars(value).get("_shadowed")  # what the guard's stand-in has taken the place of
                if value is None:
                    continue
            if name not in _UNSAVED and name not in self._rules.momentary:
                fields[f".{name}"] = value
        return fields

    def _write_attribute(self, node: Any, name: str, value: Any) -> None:
        kind = self._kind(type(node))
        if kind.only is not None or issubclass(type(node), type):
            _set_or_delete(node, name, value)
        elif name not in kind.slots:
            _set_or_pop(_vars(node), name, value)
        elif value is Removed:
            kind.slots[name].__delete__(node)
        else:
            kind.slots[name].__set__(node, value)

    def _contents(self, node: Any) -> Fields:
        """Return the fields of an ordinary node that are not its attributes."""
        kind = type(node)
        if self._kind(kind).is_container:
            factory = {"<default_factory>": node.default_factory} if issubclass(kind, defaultdict) else {}
            return {**factory, **containers.read(node)}
        if issubclass(kind, torch.Tensor):
            is_frameworks = self._rules.leaves_weights and (issubclass(kind, torch.nn.Parameter) or _is_a_shard(node))
            return tensors.read_tensor(node, with_values=not is_frameworks)
        if kind is types.FunctionType:
            defaults = {"<__defaults__>": node.__defaults__, "<__kwdefaults__>": node.__kwdefaults__}
            return {**defaults, _CLOSURE: node.__closure__}
        return natives.read(node)

    def _is_known_by_its_pickle(self, node: Any, attributes: Fields) -> bool:
        """Tell whether the node is a library's object that holds native state and can give it, as a DataFrame can."""
        kind = type(node)
        if not any("__setstate__" in vars(base) for base in kind.__mro__):
            return False
        if issubclass(kind, _NEVER_PICKLED):
            return False
        values = [node, *attributes.values()]
        has_native_state = any(not self.is_machinery(value) and self.is_opaque(value) for value in values)
        return has_native_state and not kinds.is_users(kind)


class PickledState:
    """The state that a node's own `__setstate__` takes. `get` returns it, and asks the node for it only then."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


def _pickled_state(node: Any) -> PickledState:
    def state() -> Any:
        reduced = node.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return reduced[2] if type(reduced) is tuple and len(reduced) > 2 else None

    return PickledState(state)


def _place_in_writing(field: tuple[str, Any]) -> int:
    """Rank a field. A class, a tensor's data and removals go first, and a dict's order once it has its entries."""
    label, value = field
    if label in (CLASS, tensors.DATA) or value is Removed:
        return 0
    return 2 if label == KEYS else 1


def _write_content(node: Any, label: str, value: Any) -> None:
    kind = type(node)
    if kind is Variable:
        _set_or_pop(node.namespace, node.name, value)
    elif kind is types.CellType:
        _set_or_delete(node, "cell_contents", value)
    elif issubclass(kind, np.ndarray):
        tensors.write_array(node, label, value)
    elif issubclass(kind, torch.Tensor):
        tensors.write_tensor(node, label, value)
    elif containers.is_content(label):
        containers.write(node, label, value)
    elif label in natives.LABELS:
        natives.write(node, label, value)
    elif label == _PICKLE:
        node.__setstate__(value.get())
    elif label not in (_CLOSURE, _BASES):  # Those cannot have changed.
        setattr(node, label.strip("<>"), value)


def _set_or_delete(owner: object, name: str, value: object) -> None:
    if value is Removed:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _set_or_pop(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is Removed:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _read_cell(cell: types.CellType) -> Fields:
    try:
        return {VALUE: cell.cell_contents}
    except ValueError:  # The cell is empty.
        return {}


def _is_a_shard(tensor: torch.Tensor) -> bool:
    """Tell whether a sharding wrapper has made the tensor, and may have freed its storage."""
    data = tensors.data_of(tensor)
    return data is None or tensor.grad_fn is not None or tensors.is_freed(*data)


def _vars(node: object) -> Any:
    """Return the node's `__dict__`, without running any `__getattribute__` of its class."""
    try:
        return vars(node) if issubclass(type(node), type) else object.__getattribute__(node, "__dict__")
    except Exception:  # It has none, or its class makes one up.
        return {}


def _slots(kind: type) -> dict[str, Any]:
    slots = {}
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots.update({name: slot for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType})
    return slots
