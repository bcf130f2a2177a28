"""A callback base that both `lightning.pytorch` and `pytorch_lightning` take for their own."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from guardtrain.integrations.lightning.internals.loops import NAMESPACES


def _loaded_bases() -> tuple[type, ...]:
    # Importing the second namespace costs time and memory, so only those that the user loaded are joined.
    loaded = [name for name in NAMESPACES if name in sys.modules] or [NAMESPACES[0]]
    return tuple(import_module(name).Callback for name in loaded)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*_loaded_bases()):
        """Lightning's `Callback`, of whichever namespaces are loaded."""


def join_loaded_namespaces() -> None:
    """Become a callback of a namespace that was imported after this module: LightningCLI checks the class."""
    missing = tuple(base for base in _loaded_bases() if not issubclass(Callback, base))
    if missing:
        Callback.__bases__ += missing
