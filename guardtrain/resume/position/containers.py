"""Looking into the containers of a batch without calling their methods, which may be lazy or may raise."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

_SAMPLED = 64  # About so many members of a container are read. Stored digests depend on it.


def members(value: Any) -> list[Any]:
    """Return a sample of what a list, a tuple or a mapping holds, subclasses included. Anything else gives nothing.

    A mapping that is no dict is read through the dicts among its attributes, which is where a `UserDict` has its items.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), 2 * _SAMPLED))
    if issubclass(kind, list):
        return list.__getitem__(value, evenly_spread(list.__len__(value)))
    if issubclass(kind, tuple):
        return list(tuple.__getitem__(value, evenly_spread(tuple.__len__(value))))
    try:
        if not issubclass(kind, Mapping):
            return []
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:  # It has slots alone, or a metaclass that `issubclass` cannot work with.
        return []
    dicts = [attribute for attribute in members(attributes) if issubclass(type(attribute), dict)]
    return [member for items in dicts for member in members(items)][: 2 * _SAMPLED]


def evenly_spread(length: int) -> slice:
    """Return the slice that takes a sample from the whole of a sequence of that length."""
    return slice(None, None, max(1, length // _SAMPLED))
