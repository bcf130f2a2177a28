"""Collectives, and the job's store."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BARRIER, _BETWEEN_TWO_RANKS = "c10d::barrier", ("c10d::send", "c10d::recv")


class CollectivesRefused(TorchDispatchMode):
    """Within it, a collective raises where it would wait for ranks that may never come."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.was_a_barrier = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.was_a_barrier = func.name() == _BARRIER
            raise RuntimeError(f"it calls {func.name()}, which would wait for the other ranks")
        return func(*args, **(kwargs or {}))


class BeforeCollectives(TorchDispatchMode):
    """Within it, `action` runs before each collective of all the job's ranks, and is told whether that is a barrier."""

    def __init__(self, action: Callable[[bool], None]) -> None:
        TorchDispatchMode.__init__(self)
        self._action = action

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and not func.name().startswith(_BETWEEN_TWO_RANKS):
            boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
            if boxed is not None and _group_size(boxed) == torch.distributed.get_world_size():
                self._action(func.name() == _BARRIER)
        return func(*args, **(kwargs or {}))


def _group_size(boxed: torch.ScriptObject) -> int:
    return torch.distributed.ProcessGroup.unbox(boxed).size()


def sharded_save_error() -> type[BaseException]:
    """It is no `Exception`. A job that has not loaded it cannot raise it."""
    return getattr(sys.modules.get("torch.distributed.checkpoint.api"), "CheckpointException", Exception)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_address_key(key: str) -> bool:
    """Tell whether a key of the default store belongs to a process group's backend, which has its addresses there.

    Torch gives each backend the prefix ``DEVICE//``. A group other than the default one has ``NAME//`` before that.
    """
    devices = {device for devices in torch.distributed.Backend.backend_capability.values() for device in devices}
    *prefixes, _ = key.split("//")
    return not devices.isdisjoint(prefixes)
