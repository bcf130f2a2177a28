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
_SEALED_FLAGS = 1 << 7 | 1 << 8  # not instantiable, or immutable: no class statement makes either
_COLLECTED_FLAG = 1 << 14
_INTERPRETERS = frozenset(map(id, (*vars(builtins).values(), *vars(types).values(), type(iter(range(0))))))
# C types that own nothing beyond what getsizeof and the collector show.
_SELF_CONTAINED = {"builtins", "collections", "datetime", "decimal", "functools", "numpy", "re", "torch", "types"}
_SELF_CONTAINED |= {"_io", "_thread", "_queue", "array", "enum", "itertools", "pathlib", "typing", "weakref"}


def class_attributes(kind: type) -> Any:
    return type.__dict__["__dict__"].__get__(kind)


def class_name(kind: type) -> str:
    return str(type.__dict__["__name__"].__get__(kind))


def ancestors(kind: type) -> tuple[type, ...]:
    return tuple(type.__dict__["__mro__"].__get__(kind))


def class_module(kind: type) -> str:
    try:
        name = type.__dict__["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def class_mentions(kind: type, name: str) -> bool:
    """Whether it or a base defines that attribute, or has the name in the code of a method."""
    tables = [class_attributes(each).copy() for each in ancestors(kind)]
    pending = [each for table in tables for each in table.values()]
    while pending:
        if type(each := pending.pop()) is types.FunctionType:
            pending += [each.__code__, vars(each).get("__wrapped__")]
        elif type(each) is types.CodeType:
            pending += [*each.co_names, *each.co_consts]
        elif type(each) is str and each == name:
            return True
    return any(name in table for table in tables)


def module_globals(module: object) -> dict[str, Any]:
    """A module's names, without waking a lazy one."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    names: dict[str, Any] = class_attributes(types.ModuleType)["__dict__"].__get__(module)
    return names


def is_user_module(name: str) -> bool:
    filename = module_globals(sys.modules.get(name)).get("__file__")
    return is_user_file(filename) if type(filename) is str else name == "__main__"


@dataclass(frozen=True, slots=True)
class Layout:
    """How the instances of one class are read."""

    kind: type
    name: str
    home: str
    ancestors: tuple[type, ...]
    container: Any
    dict_slot: Any
    slots: tuple[tuple[str, Any], ...]
    sizeof: Any
    is_foreign: bool  # written in C, with references that only the collector can list
    is_opaque: bool
    is_ours: bool
    is_stand_in: bool  # the guard's, in the place of the program's own object, which is its `stands_for`
    is_users: bool
    is_metric: bool

    @classmethod
    def of(cls, kind: type) -> "Layout":
        bases = ancestors(kind)
        tables = [class_attributes(ancestor) for ancestor in bases]
        container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        maker = next(each for each in bases if _is_written_in_c(each))
        is_foreign = container is None and maker is not object
        is_known = _is_self_contained(maker)
        homes = [(class_module(ancestor), class_name(ancestor)) for ancestor in bases]
        is_ours = homes[0][0].startswith("guardtrain.")
        return cls(
            kind=kind,
            name=class_name(kind),
            home=homes[0][0],
            ancestors=bases,
            container=container,
            dict_slot=next(
                (table["__dict__"] for table in tables if type(table.get("__dict__")) in _DESCRIPTORS), None
            ),
            slots=tuple(
                (name, slot)
                for table in tables
                if "__slots__" in table
                for name, slot in list(table.items())
                if type(slot) is types.MemberDescriptorType
            ),
            sizeof=next(t["__sizeof__"] for t in tables if type(t.get("__sizeof__")) is types.MethodDescriptorType),
            is_foreign=is_foreign,
            is_opaque=(is_foreign and not is_known)
            or any(type(t.get("__del__")) is types.FunctionType for t in tables),
            is_ours=is_ours and "stands_for" not in tables[0],
            is_stand_in=is_ours and "stands_for" in tables[0],
            is_users=is_user_module(homes[0][0]),
            is_metric=("torchmetrics.metric", "Metric") in homes,
        )


def _is_self_contained(kind: type) -> bool:
    home = class_module(kind).partition(".")[0]
    if home != "builtins" or type.__dict__["__flags__"].__get__(kind) & _COLLECTED_FLAG:
        return home in _SELF_CONTAINED
    return id(kind) in _INTERPRETERS  # an extension's class that names no module passes for a builtin


def _is_written_in_c(kind: type) -> bool:
    has_c_constructor = type(class_attributes(kind).get("__new__")) is types.BuiltinFunctionType
    return has_c_constructor or bool(type.__dict__["__flags__"].__get__(kind) & _SEALED_FLAGS)
