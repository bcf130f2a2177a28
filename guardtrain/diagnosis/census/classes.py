"""Looking into a class or a module without running any of its code, which a metaclass or a lazy module would."""

import builtins
import sys
import types
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from guardtrain.common.user_code import is_user_file

_CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_MODULE_DICT = vars(types.ModuleType)["__dict__"]
_SEALED_FLAGS = 1 << 7 | 1 << 8  # not instantiable, or immutable: no class statement makes either
_COLLECTED_FLAG = 1 << 14
_INTERPRETERS_OWN = frozenset(map(id, [*vars(builtins).values(), *vars(types).values(), type(iter(range(0)))]))
# The C types of these packages own nothing beyond what getsizeof and the collector show.
_SELF_CONTAINED = {"builtins", "collections", "datetime", "decimal", "functools", "numpy", "re", "torch", "types"}
_SELF_CONTAINED |= {"_io", "_thread", "_queue", "array", "enum", "itertools", "pathlib", "typing", "weakref"}


def class_attributes(kind: type) -> Any:
    """Return a class's ``__dict__``."""
    return type.__dict__["__dict__"].__get__(kind)


def class_name(kind: type) -> str:
    """Return a class's ``__name__``."""
    return str(type.__dict__["__name__"].__get__(kind))


def ancestors(kind: type) -> tuple[type, ...]:
    """Return a class and its bases, in the order in which methods are looked up."""
    return tuple(type.__dict__["__mro__"].__get__(kind))


def class_module(kind: type) -> str:
    """Return the name of a class's module, or an empty text if it has none."""
    try:
        name = type.__dict__["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def package_name(module_name: str) -> str:
    """Return the top-level package of a module, under the name that people import: ``sqlite3`` for ``_sqlite3``."""
    return module_name.partition(".")[0].lstrip("_")


def public_name(kind: type) -> str:
    """Return a class's package and name, without the private modules between them."""
    return f"{package_name(class_module(kind))}.{class_name(kind)}"


def class_mentions(kind: type, name: str) -> bool:
    """Tell whether a class or one of its bases defines that attribute, or has the name in the code of a method."""
    tables = [class_attributes(base).copy() for base in ancestors(kind)]
    pending = [member for table in tables for member in table.values()]
    while pending:
        value = pending.pop()
        if type(value) is types.FunctionType:
            pending += [value.__code__, vars(value).get("__wrapped__")]
        elif type(value) is types.CodeType:
            pending += [*value.co_names, *value.co_consts]
        elif type(value) is str and value == name:
            return True
    return any(name in table for table in tables)


def module_globals(module: object) -> dict[str, Any]:
    """Return a module's names, without waking a lazy module. Anything that is not a module has none."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    names: dict[str, Any] = _MODULE_DICT.__get__(module)
    return names


def is_user_module(name: str) -> bool:
    """Tell whether the module of that name is the user's code."""
    filename = module_globals(sys.modules.get(name)).get("__file__")
    return is_user_file(filename) if type(filename) is str else name == "__main__"


def is_user_class(kind: type) -> bool:
    """Tell whether a class is defined in the user's code."""
    return is_user_module(class_module(kind))


def is_guards_class(kind: type) -> bool:
    """Tell whether a class is defined in guardtrain."""
    return class_module(kind).startswith("guardtrain.")


@dataclass(frozen=True, slots=True)
class ClassLayout:
    """What a census has to know of a class to read its instances.

    Attributes:
        home: The name of the class's module.
        container: The built-in container that the class derives from, if any.
        dict_slot: The descriptor that gives an instance's ``__dict__``, if it has one.
        slots: The name and the descriptor of each entry in ``__slots__``.
        sizeof: The nearest ``__sizeof__`` that is written in C.
        is_foreign: Whether the class is written in C, with references that only the collector can list.
        is_opaque: Whether an instance may own memory that Python cannot see.
        is_ours: Whether an instance is the guard's own, which a census leaves out.
        is_stand_in: Whether an instance is the guard's, but has taken the place of an object of the program's. The
            census goes on to that object, which is the instance's `stands_for`.
        is_users: Whether the class is the user's.
        is_metric: Whether the class is a torchmetrics metric.
    """

    kind: type
    name: str
    home: str
    ancestors: tuple[type, ...]
    container: Any
    dict_slot: Any
    slots: tuple[tuple[str, Any], ...]
    sizeof: Any
    is_foreign: bool
    is_opaque: bool
    is_ours: bool
    is_stand_in: bool
    is_users: bool
    is_metric: bool

    @classmethod
    def of(cls, kind: type) -> "ClassLayout":
        """Work out the layout of a class."""
        bases = ancestors(kind)
        tables = [class_attributes(base) for base in bases]
        container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        c_base = next(base for base in bases if _is_written_in_c(base))
        is_foreign = container is None and c_base is not object
        has_finalizer = _inherited(tables, "__del__", (types.FunctionType,)) is not None
        is_guards = is_guards_class(kind)
        is_stand_in = is_guards and "stands_for" in tables[0]
        return cls(
            kind=kind,
            name=class_name(kind),
            home=class_module(kind),
            ancestors=bases,
            container=container,
            dict_slot=_inherited(tables, "__dict__", _DESCRIPTORS),
            slots=_slots(tables),
            sizeof=_inherited(tables, "__sizeof__", (types.MethodDescriptorType,)),
            is_foreign=is_foreign,
            is_opaque=has_finalizer or (is_foreign and not _is_self_contained(c_base)),
            is_ours=is_guards and not is_stand_in,
            is_stand_in=is_stand_in,
            is_users=is_user_class(kind),
            is_metric=("torchmetrics.metric", "Metric") in full_names(bases),
        )


def full_names(kinds: tuple[type, ...]) -> tuple[tuple[str, str], ...]:
    """Return the module and the name of each class."""
    return tuple((class_module(kind), class_name(kind)) for kind in kinds)


def _inherited(tables: list[Any], name: str, kinds: tuple[type, ...]) -> Any:
    """Return the nearest attribute of that name that has one of these types, or None."""
    found = (table[name] for table in tables if name in table)
    return next((value for value in found if any(type(value) is kind for kind in kinds)), None)


def _slots(tables: list[Any]) -> tuple[tuple[str, Any], ...]:
    members = (member for table in tables if "__slots__" in table for member in list(table.items()))
    return tuple((name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType)


def _flags(kind: type) -> int:
    return int(type.__dict__["__flags__"].__get__(kind))


def _is_self_contained(kind: type) -> bool:
    package = class_module(kind).partition(".")[0]
    if package != "builtins" or _flags(kind) & _COLLECTED_FLAG:
        return package in _SELF_CONTAINED
    return id(kind) in _INTERPRETERS_OWN  # an extension's class that names no module passes for a builtin


def _is_written_in_c(kind: type) -> bool:
    has_c_constructor = type(class_attributes(kind).get("__new__")) is types.BuiltinFunctionType
    return has_c_constructor or bool(_flags(kind) & _SEALED_FLAGS)
