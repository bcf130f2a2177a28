"""Stepping into one object's method, where Lightning has no hook."""

from collections.abc import Callable
from typing import Any


def wrap(owner: object, method: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Have the method call `around`, with the usual method as its first argument.

    Returns:
        A function that takes this wrapper off. Several wrappers of one method may be taken off in any order.
    """
    wrapper = _Wrapper(owner, method, around)
    vars(owner)[method] = wrapper
    return wrapper.remove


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
