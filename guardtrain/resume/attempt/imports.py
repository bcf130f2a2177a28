"""Acting on a library once the script has imported it, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from guardtrain.resume.attempt.setting import read_setting

Action = Callable[[Any], None]


def after_import(name: str, action: Action) -> None:
    """Call `action` with the module of that name, as soon as it is there."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find one module, and steps into its loader."""

    def __init__(self, name: str, action: Action) -> None:
        self._name: str | None = name
        self._action = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._name = name  # A script may look for a module before it imports it.
        if spec is not None and spec.loader is not None:
            self._step_into(spec.loader)
        return spec

    def _step_into(self, loader: Any) -> None:
        usual = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            usual(module)
            if module.__name__ == self._name:
                self._name = None
                self._act_on(module)

        loader.exec_module = exec_module

    def _act_on(self, module: ModuleType) -> None:
        """A release that lacks a name must cost the job its restarts, and not its import."""
        try:
            self._action(module)
        except AttributeError as error:
            if setting := read_setting():
                setting.report_fault(f"the guard does not know this {module.__name__} ({error}). Upgrade guardtrain")
