"""Finding the user's global variables. Only those that the fit's code can name are state."""

import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from guardtrain.resume.state import kinds

_BY_COMPUTED_NAME = {"getattr", "setattr", "vars"}  # With one of these, code can reach any variable of a module.


class Variable:
    """One name in a module. It is a node whose only field is its value."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace = namespace
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_module, (self.namespace["__name__"], self.name)

    @property
    def path(self) -> str:
        module = self.namespace.get("__name__")
        return self.name if module in ("__main__", "__mp_main__") else f"{module}.{self.name}"


class Variables:
    """Gives the same `Variable` for a name in every walk, since a node is known by its id."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], Variable] = {}

    def _get(self, namespace: dict[str, Any], name: str) -> Variable:
        key = (id(namespace), name)
        if key not in self._known:
            self._known[key] = Variable(namespace, name)
        return self._known[key]

    def reached_from(self, node: object) -> Iterator[Variable]:
        """Yield the variables that a function of the user's names, or all those of a module that is itself a node."""
        if type(node) is types.FunctionType and kinds.is_users(node):
            yield from self._named_by(node)
        elif type(node) is types.ModuleType and kinds.is_users_module(node.__name__):
            namespace = vars(node)
            names = (name for name, value in namespace.items() if type(value) is not types.ModuleType)
            yield from [self._get(namespace, name) for name in names if not name.startswith("__")]

    def _named_by(self, function: types.FunctionType) -> Iterator[Variable]:
        """Yield the variables that a function names, in its own module and in the user's others that it reaches."""
        names = dict.fromkeys(kinds.names_in(function.__code__))
        modules = [name or function.__globals__.get("__package__") or "" for name in names]  # `from .` names ""
        imported = [vars(sys.modules[name]) for name in modules if name in sys.modules and kinds.is_users_module(name)]
        namespaces = [function.__globals__, *imported]
        for namespace in namespaces:  # The list grows meanwhile.
            if namespace is function.__globals__:
                may_name_any = "globals" in names
            else:
                may_name_any = not _BY_COMPUTED_NAME.isdisjoint(names)
            candidates = list(namespace) if may_name_any else list(names)
            for name in candidates:
                if name not in namespace or name.startswith("__"):
                    continue
                value = namespace[name]
                if type(value) is not types.ModuleType:
                    yield self._get(namespace, name)
                elif kinds.is_users_module(value.__name__) and not any(vars(value) is seen for seen in namespaces):
                    namespaces.append(vars(value))


def _in_module(module: str, name: str) -> Variable:
    return Variable(vars(importlib.import_module(module)), name)
