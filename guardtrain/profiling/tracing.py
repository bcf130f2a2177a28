"""`trace`: every new storage, with the module, phase, operator and line that made it."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guardtrain import torch_internals as internals
from guardtrain.common import user_code
from guardtrain.patching.patches import Patches
from guardtrain.profiling.allocations import Allocation, tabulate
from guardtrain.profiling.ledger import Life, StorageLedger, TensorUsage, peak_usage, tick, usage_at
from guardtrain.profiling.origins import OperatorOrigin, Origins
from guardtrain.profiling.storages import StorageWatcher, storages_of, tensors_in
from guardtrain.profiling.tables import Table

_ROLE_OF_PHASE = {"forward": "activations", "backward": "temporaries", "optimizer": "temporaries", "other": "other"}


def trace(model: nn.Module) -> "Trace":
    """Record every storage that torch's operators make within a ``with`` block.

    Compiled code runs in eager inside the block, and compiled again after it.

    Args:
        model: The module whose ``named_modules()`` name the allocations.

    Raises:
        TypeError: If `model` is not a module.
        MissingNames: If the installed torch lacks a private name that tracing needs.

    Example:
        >>> with trace(model) as traced:
        ...     model(inputs).sum().backward()
        ...     optimizer.step()
        >>> print(traced.table(by="module"))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace() needs a torch.nn.Module, not a {type(model).__name__}. Use `with trace(model):`.")
    return Trace(TraceRecorder(model))


class Trace:
    """The context manager that `trace` returns, with its records. It keeps no model or tensor alive."""

    def __init__(self, recorder: "TraceRecorder") -> None:
        self._recorder = recorder

    def __enter__(self) -> "Trace":
        self._recorder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.stop()

    @property
    def allocations(self) -> list[Allocation]:
        """The records of all new storages, oldest first."""
        return list(self._recorder.allocations)

    def table(self, by: str = "module") -> str:
        """Return a table of the bytes that were made in each phase, and that are still alive, largest first.

        Args:
            by: What a row stands for: ``"module"``, ``"op"`` or ``"line"``.
        """
        return tabulate(self.allocations, by).text()

    def peak(self, device: torch.device | str | None = None) -> TensorUsage:
        """Return the most that tensors held at once, as `total` and by role.

        Args:
            device: None for the device with the highest peak.
        """
        wanted = None if device is None else torch.device(device)
        lives_by_device = self._recorder.lives_by_device()
        peaks = [peak_usage(lives) for found, lives in lives_by_device.items() if _is_wanted(found, wanted)]
        return max(peaks, key=lambda usage: usage.total, default=TensorUsage())

    def summary(self) -> str:
        """Return a table of each device's bytes by role, at its peak and at the end of the block."""
        return self._recorder.usage_table().text()


class TraceRecorder(StorageWatcher):
    """A watcher that records the life, origin and role of each storage. If it is started again, it adds to its records.

    A new storage gets the role of its phase. It is given another once it turns out to be a parameter, a buffer, a
    gradient or an optimizer's state.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        user_code.adopt(kind.__module__ for kind in type(model).__mro__)
        self.allocations: list[Allocation] = []
        self.origins = Origins(model, self.note_optimizer)
        self._model = weakref.ref(model)
        self._ledger = StorageLedger()
        self._lives: list[Life] = []
        self._parameter_modules: dict[int, str] = {}  # by the parameter's id
        self._hooks: Patches | None = None
        self._stopped_at = 0

    def start(self) -> None:
        if self._hooks is not None:
            raise RuntimeError("This trace is running already. Call trace(model) again for one inside another.")
        self._note_model()
        super().start()
        self._hooks = Patches()
        self.origins.install(self._hooks)

    def stop(self) -> None:
        if self._hooks is None:
            return
        self._hooks.remove()
        self._hooks = None
        super().stop()
        self._note_model()
        self._stopped_at = tick()

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        life = self._ledger.note_result(storage, is_new=is_new)
        origin = self.origins.of_operator(is_needed=life is not None)
        if life is not None and origin is not None:
            self._add_allocation(op, tensor, life, origin)
        node = internals.running_node()
        if type(node) is internals.AccumulateGrad and id(node.variable) in self._parameter_modules:
            self._claim(storage, "gradients")

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Count the tensors in an optimizer's state as such, each under the module of its parameter."""
        for parameter, state in optimizer.state.items():
            values = state.values() if isinstance(state, dict) else [state]
            module = self._parameter_modules.get(id(parameter), "")
            for tensor in tensors_in(values):
                self._claim_tensor(tensor, "optimizer_state", module=module)

    def lives_by_device(self) -> dict[torch.device, list[Life]]:
        """Return the lives of all known storages, by device."""
        devices: dict[torch.device, list[Life]] = {}
        for life in self._lives:
            devices.setdefault(life.device, []).append(life)
        return devices

    def usage_table(self) -> Table:
        """Return a table of each device's bytes by role, at its peak and at the end. While it runs, the end is now."""
        end = self._stopped_at if self._hooks is None else tick()
        columns: dict[str, TensorUsage] = {}
        for device, lives in self.lives_by_device().items():
            columns[f"{device} at peak B"] = peak_usage(lives)
            columns[f"{device} at end B"] = usage_at(lives, end)
        roles = [field.name for field in dataclasses.fields(TensorUsage)]
        rows = []
        for role in [*roles, "total"]:
            figures = [f"{getattr(usage, role):,}" for usage in columns.values()]
            rows.append([role.replace("_", " "), *figures])
        return Table(["role", *columns], rows)

    def _add_allocation(self, op: Any, tensor: torch.Tensor, life: Life, origin: OperatorOrigin) -> None:
        # Backward turns gradients on only to recompute a forward, or to build a graph of its own.
        is_recomputed = origin.phase == "backward" and torch.is_grad_enabled()
        life.role = "activations" if is_recomputed else _ROLE_OF_PHASE[origin.phase]
        life.module = origin.module
        self._lives.append(life)
        allocation = Allocation(
            phase=origin.phase,
            op=_operator_name(op),
            nbytes=life.nbytes,
            shape=_shape(tensor),
            dtype=tensor.dtype,
            device=life.device,
            location=origin.location,
            _life=life,
        )
        self.allocations.append(allocation)

    def _note_model(self) -> None:
        """Give the model's parameters, gradients and buffers their roles."""
        model = self._model()
        if model is None:
            return
        for name, parameter in model.named_parameters():
            self._parameter_modules[id(parameter)] = name.rpartition(".")[0]
            self._claim_tensor(parameter, "parameters")
            if parameter.is_leaf and parameter.grad is not None:
                self._claim_tensor(parameter.grad, "gradients")
        for buffer in model.buffers():
            self._claim_tensor(buffer, "buffers")

    def _claim_tensor(self, tensor: torch.Tensor, role: str, *, module: str = "") -> None:
        if not nn.parameter.is_lazy(tensor):
            for storage in storages_of(tensor):
                self._claim(storage, role, module=module)

    def _claim(self, storage: torch.UntypedStorage, role: str, *, module: str = "") -> None:
        """Give a storage its role, and a module if it has none. An unknown storage has been there from the start."""
        life = self._ledger.find(storage)
        if life is None:
            life = self._ledger.add(storage, born=0)
            self._lives.append(life)
        if life.role != "parameters":  # an optimizer's state may refer to the parameters themselves
            life.role = role
        life.module = life.module or module


def _is_wanted(device: torch.device, wanted: torch.device | None) -> bool:
    if wanted is None:
        return True
    return device.type == wanted.type and wanted.index in (None, device.index)


@functools.lru_cache(maxsize=4096)
def _operator_name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op))


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_nested:
        return (tensor.size(0),)  # its rows differ in length, so it has no one shape
    return tuple(tensor.shape)
