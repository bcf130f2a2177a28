"""Hooking into Python's audit events and imports, at next to no cost to the script."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from guardtrain.resume.attempt.setting import read_setting

Handler = Callable[[tuple[Any, ...]], object]  # takes an audit event's arguments
AuditHook = Callable[[str, tuple[Any, ...]], object]
ImportAction = Callable[[Any], None]  # takes a module


def audit_hooks_for(handlers: Mapping[str, Handler]) -> tuple[AuditHook, AuditHook]:
    """Return two hooks for `sys.addaudithook` that call these handlers, and run no Python code for other events.

    A hook that is a Python function would be called for each `id()`, and could give up the GIL at any event. Native
    code does not expect that: memray then sets the profile function of a thread that has ended, and the process
    crashes. So both hooks are functions that are written in C.

    The first assigns an event's arguments to an object's attribute with the event's name. For an event that is handled,
    that is a property. Any other lands in the object's dictionary, from which the second hook takes it at once.
    """

    def as_property(handler: Handler) -> property:
        def handle(receiver: object, arguments: tuple[Any, ...]) -> None:
            handler(arguments)

        return property(fset=handle)

    properties = {event: as_property(handler) for event, handler in handlers.items()}
    receiver = type("Receiver", (), properties)()
    return functools.partial(setattr, receiver), vars(receiver).pop


def after_import(name: str, action: ImportAction) -> None:
    """Call `action` with the module of that name as soon as the script has imported it. This does not import it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """A finder that lets the other finders find one module, and has its loader call an action afterwards."""

    def __init__(self, name: str, action: ImportAction) -> None:
        self._name: str | None = name
        self._action = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # so that the search passes over this finder
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._name = name  # A script may look for a module before it imports it.
        if spec is not None and spec.loader is not None:
            self._wrap_loader(spec.loader)
        return spec

    def _wrap_loader(self, loader: Any) -> None:
        usual = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            usual(module)
            if module.__name__ == self._name:
                self._name = None
                self._act_on(module)

        loader.exec_module = exec_module

    def _act_on(self, module: ModuleType) -> None:
        """Call the action. If the module lacks a name that it needs, the job loses its restarts, but still runs."""
        try:
            self._action(module)
        except AttributeError as error:
            if setting := read_setting():
                setting.report_fault(f"the guard does not know this {module.__name__} ({error}). Upgrade guardtrain")
