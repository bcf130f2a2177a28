"""Sparing a healthy step the calls of hooks that have nothing to do.

Lightning wraps each call of a hook in its profiler, which takes longer than the guard's own work in such a step. It
passes over a hook that is None. So a hook is switched off by an attribute of the callback, which hides the method.
"""

from collections.abc import Iterable
from typing import Any

_BATCH_START = "on_train_batch_start"
_NEVER_USED = ("on_before_zero_grad", "on_before_backward", "on_after_backward")


class HookSwitch:
    """Switches some hooks of one callback off and on, for the length of a stage.

    Attributes:
        names: The hooks that it may switch just now.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._attributes: dict[str, Any] = {}

    def take_over(self, callback: object, own_class: type, listed: Iterable[object]) -> None:
        """Switch off the hooks that are never used. A hook is left alone unless it is that of `own_class`.

        Args:
            listed: The Trainer's callbacks. One that is not among them is called by other code, which expects methods.
        """
        self.give_back()
        if not any(other is callback for other in listed):
            return
        self._attributes = vars(callback)
        for name in (*_NEVER_USED, _BATCH_START):
            if name not in self._attributes and getattr(type(callback), name) is getattr(own_class, name):
                self.names.append(name)
        self._attributes.update({name: None for name in self.names if name in _NEVER_USED})

    def switch_batch_start(self, *, is_on: bool) -> None:
        """Have Lightning call `on_train_batch_start`, or pass over it."""
        if _BATCH_START not in self.names:
            return
        if is_on:
            self._attributes.pop(_BATCH_START, None)
        else:
            self._attributes[_BATCH_START] = None

    def give_back(self) -> None:
        """Switch all hooks on again."""
        while self.names:
            self._attributes.pop(self.names.pop(), None)
        self._attributes = {}
