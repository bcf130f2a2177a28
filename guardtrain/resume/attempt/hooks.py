"""Handling some audit events, without running any Python code for the others.

A hook that is a Python function would be called for each `id()`, and could give up the GIL at any event. Native code
does not expect that: memray then sets the profile function of a thread that has ended, and the process crashes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

Handler = Callable[[tuple[Any, ...]], object]
Hook = Callable[[str, tuple[Any, ...]], object]


def hooks_for(handlers: Mapping[str, Handler]) -> tuple[Hook, Hook]:
    """Return two hooks for `sys.addaudithook`, which are written in C.

    The first assigns an event's arguments to the attribute with the event's name. For an event that is handled, that
    is a property. Any other lands in the object's dictionary, from which the second hook takes it at once.
    """

    def handling(handler: Handler) -> property:
        def handle(receiver: object, arguments: tuple[Any, ...]) -> None:
            handler(arguments)

        return property(fset=handle)

    receiver = type("Receiver", (), {event: handling(handler) for event, handler in handlers.items()})()
    return functools.partial(setattr, receiver), vars(receiver).pop
