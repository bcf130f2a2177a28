"""Applying patches to objects of torch and Lightning, and taking them off again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from guardtrain.patching.table import PATCHED_NAMES

Undo = Callable[[], None]

_ABSENT = object()


class Patches:
    """The owner of a set of patches, which `remove` takes off, newest first.

    It patches only the names that the table lists as patched. Each method returns a function that takes its one patch
    off early. That may be called in any order, and more than once. As a context manager, it removes all at the end.

    Example::

        patches = Patches()
        patches.wrap(trainer.fit_loop, "reset", lambda usual: usual())
        patches.remove()
    """

    def __init__(self) -> None:
        self._applied: dict[object, Callable[[], object]] = {}

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty set, since a copy of a patched object is not patched."""
        return Patches, ()

    def wrap(self, owner: object, method: str, around: Callable[..., Any]) -> Undo:
        """Have one object's method call `around`, with the usual method as its first argument."""
        _check_listed(method)
        wrapper = _Wrapper(owner, method, around)
        _store(owner, method, wrapper)
        return self.on_removal(wrapper.remove)

    def replace(self, owner: object, name: str, value: object) -> Undo:
        """Give an attribute of an object, a class or a module another value.

        The old value comes back on removal, unless somebody else has replaced the attribute since.
        """
        _check_listed(name)
        earlier = vars(owner).get(name, _ABSENT)
        _store(owner, name, value)
        return self.on_removal(partial(_put_back, owner, name, value, earlier))

    def on_removal(self, action: Callable[[], object]) -> Undo:
        """Run `action` on removal. This is for what torch lets one register, such as a hook."""
        key = object()
        self._applied[key] = action
        return partial(self._remove_one, key)

    def remove(self) -> None:
        """Take off every patch that is still on. If one fails to come off, the others still do."""
        try:
            while self._applied:
                _, action = self._applied.popitem()
                action()
        finally:
            if self._applied:
                self.remove()

    def _remove_one(self, key: object) -> None:
        action = self._applied.pop(key, None)
        if action is not None:
            action()


def _check_listed(name: str) -> None:
    if name not in PATCHED_NAMES:
        raise KeyError(f"{name!r} is not listed as patched. Add it to guardtrain/patching/table.py.")


def _store(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value  # A module or a DataLoader would step in on `setattr`.
        _keep_attributes_fast(owner)


def _keep_attributes_fast(owner: object) -> None:
    """Undo the slowdown that `vars` causes on Python 3.11 and 3.12, which a Trainer's loops would feel in each step.

    `vars` gives an object a dictionary that shares its keys with the class, and the interpreter has no fast path for
    reading attributes from that. `popitem` gives the dictionary keys of its own.
    """
    attributes = vars(owner)
    attributes[__name__] = None
    attributes.popitem()


def _put_back(owner: object, name: str, value: object, earlier: object) -> None:
    if vars(owner).get(name, _ABSENT) is not value:
        return
    if earlier is not _ABSENT:
        _store(owner, name, earlier)
    elif isinstance(owner, type):
        delattr(owner, name)
    else:
        del vars(owner)[name]


class _Wrapper:
    """One link in the chain of wrappers that stands for a method in its owner's attributes."""

    def __init__(self, owner: object, method: str, around: Callable[..., Any]) -> None:
        self._owner = owner
        self._method = method
        self._around: Callable[..., Any] | None = around
        self._usual = getattr(owner, method)
        self._shadows_attribute = method in vars(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._usual(*args, **kwargs)
        return self._around(self._usual, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the usual method. A spawned worker gets the whole Trainer with a data module's `collate_fn`."""
        return getattr, (self._owner, self._method)  # the owner is still without its attributes then

    def remove(self) -> None:
        """Take this link out of the chain. Under somebody else's patch it has to stay, and only passes calls on."""
        self._around = None
        attributes = vars(self._owner)
        link = attributes.get(self._method)
        if link is self:
            if self._shadows_attribute:
                attributes[self._method] = self._usual
            else:
                del attributes[self._method]
            return
        while isinstance(link, _Wrapper):
            if link._usual is self:
                link._usual = self._usual
                link._shadows_attribute = self._shadows_attribute
                return
            link = link._usual
