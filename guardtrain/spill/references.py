"""Counting the references that containers have to some objects, in one step that no other thread interrupts."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, starmap
from typing import Any, NamedTuple

LONG = 64  # a container with more entries is read in part, from its newest entry back
_SLACK = 64  # entries that another thread may have added or taken since a container was searched
_SEQUENCES = (list, tuple, deque)

# It tells objects apart as `id` does. But `id` raises an audit event, whose hook may be Python code.
key_of = object.__hash__


class Place(NamedTuple):
    """An object that refers to another. If it is a long container, `from_end` counts the entries that are newer."""

    container: Any
    from_end: int | None = None


def is_long(container: Any) -> bool:
    """Tell whether an object is a container of many entries that has an order."""
    for base in (dict, *_SEQUENCES):
        if issubclass(type(container), base):
            return bool(base.__len__(container) > LONG)
    return False


def newest_first(container: Any) -> Iterator[Any]:
    """Iterate over a long container's values from its end, without running any code of a subclass."""
    kind = type(container)
    if issubclass(kind, dict):
        return reversed(dict.values(container))
    if issubclass(kind, tuple):
        return map(tuple.__getitem__.__get__(container), reversed(range(tuple.__len__(container))))
    base: Any = list if issubclass(kind, list) else deque
    return base.__reversed__(container)  # type: ignore[no-any-return]


class References:
    """The references from some places to some objects.

    Args:
        keys: The `key_of` of each of those objects.
    """

    def __init__(self, places: Iterable[Place], keys: set[int]) -> None:
        self._keys = keys
        self._whole: dict[int, Any] = {}
        self._in_part: dict[int, tuple[Any, int, int]] = {}
        for container, from_end in places:
            if from_end is None:
                self._whole[id(container)] = container
            else:
                _, first, last = self._in_part.get(id(container), (container, from_end, from_end))
                self._in_part[id(container)] = (container, min(first, from_end), max(last, from_end))
        for identity in self._whole:  # one that has become long meanwhile must not count twice
            self._in_part.pop(identity, None)

    def scan(self) -> Iterator[int]:
        """Return a C iterator that gives an object's key for each reference to it, as things are when it is run.

        It raises `RuntimeError` if a dict or a deque has changed since this call.
        """
        # This call raises an audit event, and so comes first.
        in_whole = chain.from_iterable(starmap(gc.get_referents, [tuple(self._whole.values())]))
        in_parts = [
            islice(newest_first(container), max(0, first - _SLACK), last + 1 + _SLACK)
            for container, first, last in self._in_part.values()
        ]
        return filter(self._keys.__contains__, map(key_of, chain(in_whole, *in_parts)))
