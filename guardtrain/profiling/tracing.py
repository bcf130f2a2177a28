"""`trace`: every new storage, with the module, phase, operator and line that made it."""

import contextlib
import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guardtrain import torch_internals as internals
from guardtrain.common import user_code
from guardtrain.profiling.allocations import Allocation, tabulate
from guardtrain.profiling.ledger import Ledger, Life, Usage, peak_usage, tick, usage_at
from guardtrain.profiling.origins import Origins
from guardtrain.profiling.storages import StorageWatcher, storages_of, tensors_in
from guardtrain.profiling.tables import Table

_ROLES = {"forward": "activations", "backward": "temporaries", "optimizer": "temporaries", "other": "other"}


def trace(model: nn.Module) -> "Trace":
    """Record every storage that torch's operators make within a ``with`` block.

    Compiled code runs in eager inside the block, and compiled again after it.

    Args:
        model: The module whose ``named_modules()`` name the allocations.

    Raises:
        TypeError: If `model` is not a module.

    Example:
        >>> with trace(model) as traced:
        ...     model(inputs).sum().backward()
        ...     optimizer.step()
        >>> print(traced.table(by="module"))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace() needs a torch.nn.Module, not a {type(model).__name__}. Use `with trace(model):`.")
    return Trace(Recorder(model))


class Trace:
    """What `trace` recorded. It keeps neither the model nor any tensor alive."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __enter__(self) -> "Trace":
        self._recorder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.stop()

    @property
    def allocations(self) -> list[Allocation]:
        """Every new storage, oldest first."""
        return list(self._recorder.allocations)

    def table(self, by: str = "module") -> str:
        """The bytes made in each phase, and still alive, by ``"module"``, ``"op"`` or ``"line"``; largest first."""
        return tabulate(self.allocations, by).text()

    def peak(self, device: torch.device | str | None = None) -> Usage:
        """The most that tensors held at once, as `total` and by role.

        Args:
            device: None for the device with the highest peak.
        """
        wanted = None if device is None else torch.device(device)
        peaks = [
            peak_usage(lives)
            for each, lives in self._recorder.lives_by_device().items()
            if wanted is None or (each.type == wanted.type and wanted.index in (None, each.index))
        ]
        return max(peaks, key=lambda usage: usage.total, default=Usage())

    def summary(self) -> str:
        """Each device's split by role, at its peak and at the end of the block."""
        return self._recorder.split().text()


class Recorder(StorageWatcher):
    """Fills a ledger between `start` and `stop`. It may be started again, and then adds to what it has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        user_code.adopt(kind.__module__ for kind in type(model).__mro__)
        self.allocations: list[Allocation] = []
        self.origins = Origins(model, self.note_optimizer)
        self._model = weakref.ref(model)
        self._ledger = Ledger()
        self._lives: list[Life] = []
        self._owners: dict[int, str] = {}
        self._hooks: contextlib.ExitStack | None = None
        self._stopped_at = 0

    def start(self) -> None:
        if self._hooks is not None:
            raise RuntimeError("This trace is running already. Call trace(model) again for one inside another.")
        self._note_model()
        super().start()
        self._hooks = contextlib.ExitStack()
        self.origins.install(self._hooks)

    def stop(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None
            super().stop()
            self._note_model()
            self._stopped_at = tick()

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        life = self._ledger.note_result(storage, is_new=is_new)
        origin = self.origins.of_operator(is_needed=life is not None)
        if life is not None and origin is not None:
            # Backward turns gradients on only to recompute a forward, or to build a graph of its own.
            is_recomputed = origin.phase == "backward" and torch.is_grad_enabled()
            life.module, life.role = origin.module, "activations" if is_recomputed else _ROLES[origin.phase]
            self._lives.append(life)
            shape, dtype = _shape(tensor), tensor.dtype
            self.allocations.append(
                Allocation(origin.phase, _name(op), life.nbytes, shape, dtype, life.device, origin.location, life)
            )
        node = internals.running_node()
        if type(node) is internals.AccumulateGrad and id(node.variable) in self._owners:
            self._claim(storage, "gradients")

    def note_optimizer(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for tensor in tensors_in(state.values() if isinstance(state, dict) else (state,)):
                self._claim_tensor(tensor, "optimizer_state", self._owners.get(id(parameter), ""))

    def lives_by_device(self) -> dict[torch.device, list[Life]]:
        devices: dict[torch.device, list[Life]] = {}
        for life in self._lives:
            devices.setdefault(life.device, []).append(life)
        return devices

    def split(self) -> Table:
        end = self._stopped_at if self._hooks is None else tick()
        columns: dict[str, Usage] = {}
        for device, lives in self.lives_by_device().items():
            columns |= {f"{device} at peak B": peak_usage(lives), f"{device} at end B": usage_at(lives, end)}
        roles = [*(each.name for each in dataclasses.fields(Usage)), "total"]
        rows = [[role.replace("_", " "), *(f"{getattr(each, role):,}" for each in columns.values())] for role in roles]
        return Table(["role", *columns], rows)

    def _note_model(self) -> None:
        model = self._model()
        if model is None:
            return
        for name, parameter in model.named_parameters():
            self._owners[id(parameter)] = name.rpartition(".")[0]
            self._claim_tensor(parameter, "parameters")
            if parameter.is_leaf and parameter.grad is not None:
                self._claim_tensor(parameter.grad, "gradients")
        for buffer in model.buffers():
            self._claim_tensor(buffer, "buffers")

    def _claim_tensor(self, tensor: torch.Tensor, role: str, owner: str = "") -> None:
        if not nn.parameter.is_lazy(tensor):
            for storage in storages_of(tensor):
                self._claim(storage, role, owner)

    def _claim(self, storage: torch.UntypedStorage, role: str, owner: str = "") -> None:
        """Give a storage its role. One that was not seen being made has been there from the start."""
        life = self._ledger.find(storage)
        if life is None:
            life = self._ledger.add(storage, born=0)
            self._lives.append(life)
        if life.role != "parameters":  # an optimizer's state may refer to the parameters themselves
            life.role = role
        life.module = life.module or owner


@functools.lru_cache(maxsize=4096)
def _name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op))


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    # The rows of a nested tensor differ in length, so it has no one shape.
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
