"""The fields of lists, dicts, sets and deques, subclasses included. A subclass's own methods are never called."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from guardtrain.resume.state import kinds

Fields = dict[str, Any]  # by label: ".name" for an attribute, "[key" for an entry, and "<word>" for anything else

ITEMS = "<items>"  # all that a container holds
KEYS = "<keys>"  # the order of a dict whose entries are fields of their own
MOST_ENTERED = 1_000  # The members of a longer container are not nodes of their own, which keeps a walk fast.

_BASES = (OrderedDict, dict, list, set, deque)
_ALWAYS_ENTERED = (torch.nn.Module, torch.nn.Parameter, Dataset, DataLoader)


class Removed:
    """The value of a field that is no longer there."""


class Items:
    """A view of what a container or an array of objects holds, in order. A dict gives each key and then its value."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.base: Any = base_of(type(container)) or np.ndarray

    def __len__(self) -> int:
        if self.base is np.ndarray:
            return int(self.container.size)
        return int(self.base.__len__(self.container))

    def __iter__(self) -> Iterator[Any]:
        if issubclass(self.base, dict):
            return chain.from_iterable(self.base.items(self.container))
        members: Iterator[Any] = self.container.flat if self.base is np.ndarray else self.base.__iter__(self.container)
        return members

    @property
    def is_bulk(self) -> bool:
        """Tell whether the container is a mass of data, which is compared and saved as one value."""
        return len(self) > MOST_ENTERED and not self.is_structure

    @property
    def is_structure(self) -> bool:
        """Tell whether the container holds layers, parameters, datasets or loaders, judging by its first members."""
        return any(issubclass(type(member), _ALWAYS_ENTERED) for member in islice(self, 2))


def base_of(kind: type) -> Any:
    """Return the built-in container that the class extends, or None."""
    return next((base for base in _BASES if issubclass(kind, base)), None)


def is_content(label: str) -> bool:
    """Tell whether a field with this label has something that a container holds, and is no attribute of it."""
    return label in (ITEMS, KEYS) or label.startswith("[")


def read(container: Any) -> Fields:
    """Return a container's fields. A short dict with text for its keys has one for each, so that each changes alone."""
    items = Items(container)
    if not issubclass(items.base, dict) or len(items) > MOST_ENTERED:
        return {ITEMS: items}
    entries = [(key, value) for key, value in items.base.items(container) if not kinds.is_guards(value)]
    if all(type(key) is str for key, _ in entries):
        fields = {f"[{key}": value for key, value in entries}
        fields[KEYS] = tuple(key for key, _ in entries)
        return fields
    if len(entries) == len(items):
        return {ITEMS: items}
    return {ITEMS: Items(_flattened(entries))}


def write(container: Any, label: str, value: Any) -> None:
    """Set one field of a container."""
    base = base_of(type(container))
    if label == ITEMS:
        _fill(container, base, [] if value is Removed else list(value))
    elif label == KEYS:
        if value is not Removed:
            _reorder(container, base, value)
    elif value is Removed:
        base.pop(container, label[1:], None)
    else:
        base.__setitem__(container, label[1:], value)


def _reorder(container: Any, base: Any, keys: Iterable[str]) -> None:
    """Put a dict's entries in the order of `keys`. Any others follow."""
    entries = dict(base.items(container))
    ordered = {key: entries[key] for key in keys if key in entries} | entries
    _fill(container, base, _flattened(ordered.items()))


def _flattened(entries: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(entries))


def _fill(container: Any, base: Any, members: list[Any]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        set.update(container, members)
    else:
        base.extend(container, members)
