"""Standing in for what a restart did not bring back, such that any use of it ends the job."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

_SPECIAL_METHODS = """
    bool len iter next reversed contains getitem setitem delitem call enter exit setattr delattr dir repr str format
    bytes fspath hash eq ne lt le gt ge int float complex index round neg pos abs invert reduce_ex
"""
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"

Refuse = Callable[[str], NoReturn]  # ends the job, with the reason that it is given


class LeftBehind:
    """A stand-in for one value, or for many members of one container. Any use of it ends the job.

    Args:
        reason: What it stands for, and what to do about it.
        refuse: Ends the job, with that reason.
    """

    __slots__ = ("_reason", "_refuse")

    def __init__(self, reason: str, refuse: Refuse) -> None:
        object.__setattr__(self, "_reason", reason)
        object.__setattr__(self, "_refuse", refuse)

    def __getattribute__(self, name: str) -> Any:
        # `isinstance` asks for `__class__`, so not even a filter passes over it unseen.
        if not _is_the_guard(sys._getframe(1)):
            _refuse(self)
        return object.__getattribute__(self, name)

    @classmethod
    def __torch_function__(cls, function: object, kinds: object, arguments: Any = (), options: Any = None) -> NoReturn:
        """Refuse for the stand-in that is among the arguments of a torch function, or in a list among them."""
        pending = [*arguments, *(options or {}).values()]
        while True:
            found = pending.pop()
            if type(found) is cls:
                _refuse(found)
            if isinstance(found, list | tuple):
                pending.extend(found)


def reason_of(stand_in: LeftBehind) -> str:
    """Return the text with which a use of the stand-in would be refused."""
    return str(object.__getattribute__(stand_in, "_reason"))


def is_caused_by_stand_in(error: BaseException) -> bool:
    """Tell whether native code has rejected a stand-in by its type, without touching it."""
    return isinstance(error, TypeError | ValueError | RuntimeError) and LeftBehind.__name__ in str(error)


def _is_the_guard(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("guardtrain.")


def _refuse(stand_in: LeftBehind, *arguments: object, **options: object) -> NoReturn:
    refuse: Refuse = object.__getattribute__(stand_in, "_refuse")
    refuse(reason_of(stand_in))


# Python looks these up on the class, past `__getattribute__`.
for _name in _SPECIAL_METHODS.split():
    setattr(LeftBehind, f"__{_name}__", _refuse)
for _name in _OPERATORS.split():
    setattr(LeftBehind, f"__{_name}__", _refuse)
    setattr(LeftBehind, f"__r{_name}__", _refuse)
