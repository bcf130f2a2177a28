"""Which module, phase and line the running operator belongs to."""

import bisect
import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import user_location


class Origin(NamedTuple):
    module: str
    phase: str
    location: str | None


class _NodeOrigins:
    """Where autograd nodes were made, by their numbers. Hooks on tensors would change the graph; this does not."""

    def __init__(self) -> None:
        self.bounds = [internals.next_node_number()]
        self.made_in = -1  # the backward pass that made the latest
        self._origins: list[Origin] = []

    def add(self, next_number: int, origin: Origin) -> None:
        self.bounds.append(next_number)
        self._origins.append(origin)
        self.made_in = internals.backward_pass_id()

    def find(self, number: int) -> Origin | None:
        index = bisect.bisect_right(self.bounds, number) - 1
        return self._origins[index] if 0 <= index < len(self._origins) else None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[str, int]] = []  # the running modules, each with the backward pass that called it


class Origins:
    """Follows a model's calls and the optimizers' steps, between `install` and the closing of its stack.

    Attributes:
        outer_phase: The phase of what runs outside the model, backward and the optimizer.
    """

    def __init__(self, model: nn.Module, on_optimizer: Callable[[Optimizer], None]) -> None:
        self.outer_phase = "other"
        self._names = {id(module): (name, weakref.ref(module)) for name, module in model.named_modules()}
        self._on_optimizer = on_optimizer
        self._thread = _Thread()
        self._home = threading.get_ident()
        self._nodes = _NodeOrigins()
        self._recomputed: dict[int, _NodeOrigins] = {}
        self._optimizer_depth = 0

    def install(self, stack: contextlib.ExitStack) -> None:
        # Hooks on the model itself would be pickled with it, and would turn off the transformer layers' fast path.
        stack.enter_context(register_module_forward_pre_hook(self._enter_module))
        stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(self._enter_optimizer))
        stack.enter_context(register_optimizer_step_post_hook(self._leave_optimizer))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        stack.callback(_drop_filter, warnings.filters[0])

    def of_operator(self, *, is_needed: bool) -> Origin | None:
        """Call it for every operator, since backward is attributed through the nodes that forward's operators make."""
        nodes = self._nodes_of_thread()
        number = internals.next_node_number()
        if number == nodes.bounds[-1]:
            return self._current() if is_needed else None
        origin = self._current()
        nodes.add(number, origin)
        return origin

    def _current(self) -> Origin:
        calls, backward = self._thread.calls, internals.backward_pass_id()
        if calls and calls[-1][1] == backward:
            return Origin(calls[-1][0], "forward" if backward == -1 else "backward", _caller())
        if backward == -1:
            return Origin("", "optimizer" if self._optimizer_depth else self.outer_phase, _caller())
        made = self._origin_of_node(backward)
        return Origin(made.module, "backward", made.location) if made else Origin("", "backward", _caller())

    def _origin_of_node(self, backward: int) -> Origin | None:
        node = internals.running_node()
        if node is None:
            return None
        number = internals.node_number(node)
        # Reentrant checkpointing runs the nodes that it has just made, in a pass nested in its own.
        recomputed = self._recomputed.get(threading.get_ident())
        if recomputed is not None and recomputed.made_in not in (-1, backward):
            return recomputed.find(number) or self._nodes.find(number)
        return self._nodes.find(number)

    def _nodes_of_thread(self) -> _NodeOrigins:
        """An accelerator's backward thread numbers the nodes that it recomputes by itself, so they are kept apart."""
        thread = threading.get_ident()
        if thread == self._home:
            if self._recomputed and not internals.in_backward():
                self._recomputed.clear()
            return self._nodes
        if thread not in self._recomputed:
            self._recomputed[thread] = _NodeOrigins()
        return self._recomputed[thread]

    def _name(self, module: nn.Module) -> str | None:
        known = self._names.get(id(module))
        return known[0] if known is not None and known[1]() is module else None

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if (name := self._name(module)) is not None:
            self._nodes_of_thread()  # a thread's numbers have to be known before its first node is made
            self._thread.calls.append((name, internals.backward_pass_id()))

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        calls = self._thread.calls
        if calls and calls[-1][0] == self._name(module):
            calls.pop()

    def _enter_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._on_optimizer(optimizer)
        self._optimizer_depth += 1
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._outside_optimizer(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._outside_optimizer(args[1]), *args[2:]), kwargs
        return args, kwargs

    def _leave_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        self._on_optimizer(optimizer)

    def _outside_optimizer(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning and L-BFGS run forward and backward from within the optimizer's step."""

        def run(*args: Any, **kwargs: Any) -> Any:
            depth, self._optimizer_depth = self._optimizer_depth, 0
            result = closure(*args, **kwargs)
            self._optimizer_depth = depth
            return result

        return run


def _caller() -> str | None:
    return user_location(sys._getframe(2))


def _drop_filter(entry: Any) -> None:
    with contextlib.suppress(ValueError):  # the user's own catch_warnings has dropped it already
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
