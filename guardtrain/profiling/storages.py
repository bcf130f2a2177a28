"""The dispatch mode that sees each storage as an operator makes it."""

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """List the storages that hold a tensor's bytes. A sparse or a wrapped tensor may have several."""
    return [dense.untyped_storage() for dense in internals.dense_parts(tensor)]


class StorageWatcher(internals.TorchDispatchMode):
    """A dispatch mode that calls `on_result` with each storage that an operator returns.

    Compiled code runs in eager meanwhile: one call under a dispatch mode would leave it eager for good.

    Raises:
        MissingNames: If the installed torch lacks a private name that tracing needs. Nothing has been changed by then.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        missing = lookup.missing_names(Feature.TRACING)
        if missing:
            raise lookup.MissingNames(missing)
        internals.TorchDispatchMode.__init__(self)

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        """Take note of one storage of a result. It is not new if an argument had it, as with a view or in place."""
        raise NotImplementedError

    def start(self) -> None:
        """Start to watch the operators of this thread, and of the backward passes that it starts."""
        self._end_eager = internals.force_eager()
        internals.enter_dispatch_mode(self)
        _running.add(self)

    def stop(self) -> None:
        """Stop watching. This does nothing if the watcher is not running."""
        if self not in _running:
            return
        _running.discard(self)
        internals.leave_dispatch_mode(self)
        self._end_eager()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        seen: set[int] = set()
        # The argument of lift_fresh is new too: it has just been made from Python or NumPy data.
        if func is not torch.ops.aten.lift_fresh.default:
            arguments = tensors_in((*args, *kwargs.values()))
            seen = {internals.storage_id(storage) for tensor in arguments for storage in storages_of(tensor)}
        result = func(*args, **kwargs)
        for tensor in tensors_in((result,)):
            for storage in storages_of(tensor):
                identity = internals.storage_id(storage)
                self.on_result(func, tensor, storage, is_new=identity not in seen)
                seen.add(identity)
        return result


_running: "weakref.WeakSet[StorageWatcher]" = weakref.WeakSet()


def _stop_in_child() -> None:
    # A DataLoader worker that is forked meanwhile would otherwise be watched, and slow, for life.
    for watcher in list(_running):
        watcher.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
