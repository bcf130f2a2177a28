"""Reading the plain data in a pickle, without importing or calling anything that it names."""

import io
import pickle
import pickletools
from collections import deque
from typing import Any


class Inert:
    """Stands in for an object of any class that a pickle names.

    Attributes:
        state: What the object's `__setstate__` would have got.
        items: What was stored in it by key, as in an `OrderedDict`.
    """

    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: object, **keywords: object) -> "Inert":
        inert = super().__new__(cls)
        inert.state = None
        inert.items = {}
        return inert

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, values: object) -> None:
        """Drop what is added to a subclass of `list` or `set`."""

    append = add = extend


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A nested class or a class method is pickled as a call of `getattr`, and its result is called in turn.
        return _inert_attribute if name == "getattr" else _inert_class(name)

    def persistent_load(self, key: object) -> None:
        return None


def _inert_class(name: str) -> type:
    return type(name, (Inert,), {})


def _inert_attribute(owner: object, name: str) -> type:
    return _inert_class(name)


def load_inert(pickled: bytes) -> object:
    """Return a pickle's content, with an `Inert` for each object. Return None if it cannot be read."""
    try:
        content = _InertUnpickler(io.BytesIO(pickled)).load()
    except Exception:  # a pickle may fail in any way
        return None
    return content.items if isinstance(content, Inert) and content.items else content


def is_cut(pickled: bytes) -> bool:
    """Tell whether the pickle ends too soon, or has bytes that belong to none."""
    try:
        deque(pickletools.genops(pickled), maxlen=0)
    except ValueError:
        return True
    return False
