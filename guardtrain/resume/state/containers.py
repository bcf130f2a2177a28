"""The fields of lists, dicts, sets and deques, subclasses included. A subclass's own methods are never called."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from guardtrain.resume.state import kinds

Fields = dict[str, Any]  # by label: ".name" for an attribute, "[key" for an entry, and "<word>" for anything else

ITEMS = "<items>"
KEYS = "<keys>"
MOST_ENTERED = 1_000  # the members of a longer container are not nodes of their own

_BASES = (OrderedDict, dict, list, set, deque)
_ALWAYS_ENTERED = (torch.nn.Module, torch.nn.Parameter, Dataset, DataLoader)


class Removed:
    """The value of a field that is no longer there."""


class Items:
    """What a container holds, in order. A dict gives each key and then its value."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.base: Any = base_of(type(container)) or np.ndarray

    def __len__(self) -> int:
        return int(self.container.size if self.base is np.ndarray else self.base.__len__(self.container))

    def __iter__(self) -> Iterator[Any]:
        if issubclass(self.base, dict):
            return chain.from_iterable(self.base.items(self.container))
        members: Iterator[Any] = self.container.flat if self.base is np.ndarray else self.base.__iter__(self.container)
        return members

    @property
    def is_bulk(self) -> bool:
        """Whether it is a mass of data, which is compared and saved as one value."""
        return len(self) > MOST_ENTERED and not self.holds_parts

    @property
    def holds_parts(self) -> bool:
        """Whether it holds parts of a model or of a dataset."""
        return any(issubclass(type(member), _ALWAYS_ENTERED) for member in islice(self, 2))


def base_of(kind: type) -> Any:
    """Return the built-in container that the class extends, or None."""
    return next((base for base in _BASES if issubclass(kind, base)), None)


def read(container: Any) -> Fields:
    """Give a short dict a field for each key, so that one entry can change while the others stay as they are."""
    items = Items(container)
    if not issubclass(items.base, dict) or len(items) > MOST_ENTERED:
        return {ITEMS: items}
    entries = [(key, value) for key, value in items.base.items(container) if not kinds.is_guards(value)]
    if all(type(key) is str for key, _ in entries):
        return {**{f"[{key}": value for key, value in entries}, KEYS: tuple(key for key, _ in entries)}
    return {ITEMS: items if len(entries) == len(items) else Items(list(chain.from_iterable(entries)))}


def write(container: Any, label: str, value: Any) -> None:
    base = base_of(type(container))
    if label == ITEMS:
        _fill(container, base, [] if value is Removed else list(value))
    elif label != KEYS and value is Removed:
        base.pop(container, label[1:], None)
    elif label != KEYS:
        base.__setitem__(container, label[1:], value)
    elif value is not Removed:
        entries = dict(base.items(container))
        ordered = {key: entries[key] for key in value if key in entries} | entries
        _fill(container, base, list(chain.from_iterable(ordered.items())))


def _fill(container: Any, base: Any, members: list[Any]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        set.update(container, members)
    else:
        base.extend(container, members)
