"""Stepping into one object's method, where Lightning has no hook."""

from collections.abc import Callable
from typing import Any


def wrap(owner: object, method: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Have the method call `around`, with the usual method as its first argument. Returns the undoing."""
    own = {name: each for name, each in vars(owner).items() if name == method}
    wrapper = vars(owner)[method] = _Wrapper(owner, method, around)

    def undo() -> None:
        if vars(owner).get(method) is wrapper:
            del vars(owner)[method]
            vars(owner).update(own)

    return undo


class _Wrapper:
    def __init__(self, owner: object, method: str, around: Callable[..., Any]) -> None:
        self._owner, self._method, self._around, self._usual = owner, method, around, getattr(owner, method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._usual, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """As the usual method. A spawned worker gets the whole Trainer with a data module's `collate_fn`."""
        return getattr, (self._owner, self._method)  # the owner is still without its attributes then
