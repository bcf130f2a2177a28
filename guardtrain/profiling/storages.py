"""Seeing each storage as an operator makes it. Tracing and diagnosis both build on this."""

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from guardtrain import torch_internals as internals


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in internals.dense_parts(tensor)]


class StorageWatcher(internals.TorchDispatchMode):
    """Reports the storages that operators return, between `start` and `stop`.

    Compiled code runs in eager meanwhile: one call under a dispatch mode would leave it eager for good.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:  # torch's own has no types
        internals.TorchDispatchMode.__init__(self)

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        """Called for each storage of each result. It is not new if an argument had it: a view, or in place."""
        raise NotImplementedError

    def on_fault(self, error: Exception) -> None:
        """Called when the watching fails, in the midst of the user's step."""
        raise error

    def start(self) -> None:
        self._end_eager = internals.force_eager()
        internals.enter_dispatch_mode(self)
        _running.add(self)

    def stop(self) -> None:
        if self not in _running:
            return
        _running.discard(self)
        internals.leave_dispatch_mode(self)
        self._end_eager()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given: set[int] = set()
        try:
            # lift_fresh hands on a tensor that was just made from Python or NumPy data.
            arguments = () if func is torch.ops.aten.lift_fresh.default else tensors_in((*args, *kwargs.values()))
            given = {internals.storage_id(storage) for tensor in arguments for storage in storages_of(tensor)}
        except Exception as error:
            self.on_fault(error)
        result = func(*args, **kwargs)
        try:
            for tensor in tensors_in((result,)):
                for storage in storages_of(tensor):
                    identity = internals.storage_id(storage)
                    self.on_result(func, tensor, storage, is_new=identity not in given)
                    given.add(identity)
        except Exception as error:
            self.on_fault(error)
        return result


_running: "weakref.WeakSet[StorageWatcher]" = weakref.WeakSet()


def _stop_in_child() -> None:
    # A DataLoader worker that is forked meanwhile would otherwise be watched, and slow, for life.
    for watcher in list(_running):
        watcher.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
