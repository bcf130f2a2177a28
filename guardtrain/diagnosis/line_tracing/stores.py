"""Seeing a holder get larger."""

import functools
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census import classes, objects
from guardtrain.diagnosis.census.classes import Layout
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.objects import Entries
from guardtrain.diagnosis.census.user_source import Site, stack_of, user_files
from guardtrain.diagnosis.line_tracing.watch import Stretch

_ONLY_OURS = 2  # references: the lookout's, and the argument of getrefcount


class StoreLookout:
    """Counts the stores into one holder. It lets go of what the program has let go of.

    Attributes:
        sites: The stores by their line; under None, those that no line of the user's led to. A library that keeps
            what a function returns, as `Trainer.predict` does, is led to it by that function's last line.
        in_compiled_code: How many of them compiled code may have made.
        in_getitem: Whether a dataset's ``__getitem__`` made any.
    """

    def __init__(self, holder: Holder, live: dict[int, Any]) -> None:
        self.sites: Counter[Site | None] = Counter()
        self.in_compiled_code, self.in_getitem = 0, False
        self._layout: Callable[[Any], Layout] = functools.cache(Layout.of)
        value, parent = live.get(holder.node.identity), live.get(holder.trail[-1].identity) if holder.trail else None
        # By its place, since a line may store a new object there. A local variable has none that can be kept.
        itself: tuple[Any, Any] = (value if holder.node.length is not None else None, None)
        self._place, self._key = _place_of(value, parent) or itself
        self._size, self._kinds = self._read(), set(holder.kinds)
        self._returned_at: Site | None = None

    def __call__(self, stretch: Stretch) -> None:
        before, self._size = self._size, self._read()
        if self._size > before:
            self.sites[stretch.site or self._returned_at] += 1
            self.in_compiled_code += stretch.may_be_compiled
            self.in_getitem |= any(each.f_code.co_name.startswith("__getitem") for each in stack_of(stretch.frame))
            self._returned_at = None
        if stretch.returned is not None and classes.class_name(stretch.returned) in self._kinds:
            self._returned_at = stretch.site

    @property
    def is_outside_compiled_code(self) -> bool:
        return self.in_compiled_code < thresholds.MOST_SHARE * self.sites.total()

    def _read(self) -> float:
        if self._place is None or sys.getrefcount(self._place) <= _ONLY_OURS:
            self._place = None
            return 0
        try:
            with internals.without_torch_function():
                return self._measure(self._value(), depth=1)
        except (LookupError, ValueError, RuntimeError):  # it is gone, or another thread is changing it
            return 0

    def _value(self) -> Any:
        if type(self._place) is types.CellType:
            return self._place.cell_contents
        if self._key is None:
            return self._place
        return (list if issubclass(type(self._place), list) else dict).__getitem__(self._place, self._key)

    def _measure(self, value: Any, depth: int) -> float:
        """A number that rises when it is stored into."""
        if id(type(value)) in objects.ATOMS:
            return int(value.__sizeof__()) if type(value) in (str, bytes) else 0
        layout = self._layout(type(value))
        if layout.container:
            return int(layout.container.__len__(value))
        if issubclass(layout.kind, torch.Tensor):
            if value.grad_fn is not None:
                return internals.node_number(value.grad_fn)
            return sum(part.numel() for part in internals.dense_parts(value))
        if issubclass(layout.kind, np.ndarray):
            return int(np.ndarray.__dict__["nbytes"].__get__(value))
        if layout.name == "_lru_cache_wrapper":
            return int(value.cache_info().currsize)
        if not depth:
            return 0
        named, entries = objects.attributes(value, layout), Entries.of(value, layout)
        inner = sum(self._measure(each, depth - 1) for _, each in named) + len(named)
        return inner + objects.own_bytes(value, layout) + (entries.length if entries else 0)


def _place_of(value: Any, parent: Any) -> tuple[Any, Any] | None:
    """The dict, list or cell that has the value, and its key there."""
    if type(parent) is types.FunctionType:
        return next(((cell, None) for cell in parent.__closure__ or () if _holds(cell, value)), None)
    layout = Layout.of(type(parent))
    if parent is None:
        tables: list[Any] = list(user_files().values())
    elif layout.container in (list, dict):
        tables = [parent]
    else:
        own = layout.dict_slot.__get__(parent) if layout.dict_slot else {}
        tables = [own, *(own.get(name) for name in internals.MODULE_TABLES)]
    for table in tables:
        items = list.__iter__(table) if issubclass(type(table), list) else ()
        for key, each in list(dict.items(table) if issubclass(type(table), dict) else enumerate(items)):
            if each is value and type(key) in (str, int):
                return table, key
    return None


def _holds(cell: types.CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # not assigned yet
        return False
