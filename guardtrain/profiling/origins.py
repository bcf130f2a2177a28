"""Telling which module, phase and line the running operator belongs to.

In forward, global hooks keep a stack of the modules that are running, and the Python stack gives the line. Backward
calls no module, and runs none of the user's lines. But autograd numbers its nodes in the order in which they are made.
So forward notes the origin of each range of numbers, and an operator in backward takes the origin of the running node.
"""

import bisect
import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import user_location
from guardtrain.patching.patches import Patches

_NOT_IN_BACKWARD = -1  # torch's id of the backward pass while none is running


class OperatorOrigin(NamedTuple):
    """The module, the phase and the line of the user's code that an operator belongs to."""

    module: str
    phase: str
    location: str | None


class _NodeOrigins:
    """The origins of one thread's autograd nodes, by number. Unlike hooks on tensors, they leave the graph as it is.

    Attributes:
        bounds: The numbers at which one operator's nodes end and the next operator's begin.
        latest_pass: The id of the backward pass within which the latest node was made.
    """

    def __init__(self) -> None:
        self.bounds = [internals.next_node_number()]
        self.latest_pass = _NOT_IN_BACKWARD
        self._origins: list[OperatorOrigin] = []

    def add(self, next_number: int, origin: OperatorOrigin) -> None:
        self.bounds.append(next_number)
        self._origins.append(origin)
        self.latest_pass = internals.backward_pass_id()

    def find(self, number: int) -> OperatorOrigin | None:
        index = bisect.bisect_right(self.bounds, number) - 1
        if 0 <= index < len(self._origins):
            return self._origins[index]
        return None


class _ModuleCall(NamedTuple):
    """A module that is running, and the id of the backward pass within which it was called."""

    name: str
    backward_pass: int


class _ThreadState(threading.local):
    """The stack of running modules, of which each thread has its own."""

    def __init__(self) -> None:
        self.calls: list[_ModuleCall] = []


class Origins:
    """A tracker of a model's calls and the optimizers' steps, which knows the origin of the running operator.

    Args:
        on_optimizer: Called with an optimizer before and after each of its steps.

    Attributes:
        outer_phase: The phase of what runs outside the model, backward and the optimizer.
    """

    def __init__(self, model: nn.Module, on_optimizer: Callable[[Optimizer], None]) -> None:
        self.outer_phase = "other"
        self._names = {id(module): (name, weakref.ref(module)) for name, module in model.named_modules()}
        self._on_optimizer = on_optimizer
        self._thread = _ThreadState()
        self._home_thread = threading.get_ident()
        self._nodes = _NodeOrigins()
        self._recomputed: dict[int, _NodeOrigins] = {}
        self._optimizer_depth = 0

    def install(self, patches: Patches) -> None:
        """Register torch's global hooks, until `patches` are removed."""
        # Hooks on the model itself would be pickled with it, and would turn off the transformer layers' fast path.
        patches.on_removal(register_module_forward_pre_hook(self._enter_module).remove)
        patches.on_removal(register_module_forward_hook(self._leave_module, always_call=True).remove)
        patches.on_removal(register_optimizer_step_pre_hook(self._enter_optimizer).remove)
        patches.on_removal(register_optimizer_step_post_hook(self._leave_optimizer).remove)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        patches.on_removal(partial(_drop_filter, warnings.filters[0]))

    def of_operator(self, *, is_needed: bool) -> OperatorOrigin | None:
        """Return the origin of the operator that has just run, and note it for the autograd nodes that it made.

        This must be called for every operator. Unless `is_needed`, an operator that made no node gives None.
        """
        nodes = self._nodes_of_thread()
        number = internals.next_node_number()
        if number == nodes.bounds[-1]:
            return self._current() if is_needed else None
        origin = self._current()
        nodes.add(number, origin)
        return origin

    def _current(self) -> OperatorOrigin:
        calls = self._thread.calls
        backward_pass = internals.backward_pass_id()
        is_in_backward = backward_pass != _NOT_IN_BACKWARD
        if calls and calls[-1].backward_pass == backward_pass:
            # A module that is called within backward is recomputing its forward.
            phase = "backward" if is_in_backward else "forward"
            return OperatorOrigin(calls[-1].name, phase, _user_line())
        if not is_in_backward:
            phase = "optimizer" if self._optimizer_depth else self.outer_phase
            return OperatorOrigin("", phase, _user_line())
        of_node = self._origin_of_running_node(backward_pass)
        if of_node is None:
            return OperatorOrigin("", "backward", _user_line())
        return OperatorOrigin(of_node.module, "backward", of_node.location)

    def _origin_of_running_node(self, backward_pass: int) -> OperatorOrigin | None:
        node = internals.running_node()
        if node is None:
            return None
        number = internals.node_number(node)
        # Reentrant checkpointing runs the nodes that it has just made, in a pass nested in its own.
        recomputed = self._recomputed.get(threading.get_ident())
        if recomputed is not None and recomputed.latest_pass not in (_NOT_IN_BACKWARD, backward_pass):
            return recomputed.find(number) or self._nodes.find(number)
        return self._nodes.find(number)

    def _nodes_of_thread(self) -> _NodeOrigins:
        """Return this thread's node origins. An accelerator's backward thread numbers its recomputed nodes anew."""
        thread = threading.get_ident()
        if thread == self._home_thread:
            if self._recomputed and not internals.in_backward():
                self._recomputed.clear()
            return self._nodes
        if thread not in self._recomputed:
            self._recomputed[thread] = _NodeOrigins()
        return self._recomputed[thread]

    def _name(self, module: nn.Module) -> str | None:
        """Return the name of a module within the model, or None for a module outside it."""
        if id(module) not in self._names:
            return None
        name, reference = self._names[id(module)]
        return name if reference() is module else None  # the id of a freed module may have been reused

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        name = self._name(module)
        if name is not None:
            self._nodes_of_thread()  # a thread's numbers have to be known before its first node is made
            self._thread.calls.append(_ModuleCall(name, internals.backward_pass_id()))

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        calls = self._thread.calls
        if calls and calls[-1].name == self._name(module):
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
        """Keep a closure out of the optimizer's phase. Lightning and L-BFGS run forward and backward in one."""

        def run(*args: Any, **kwargs: Any) -> Any:
            depth = self._optimizer_depth
            self._optimizer_depth = 0
            result = closure(*args, **kwargs)
            self._optimizer_depth = depth
            return result

        return run


def _user_line() -> str | None:
    return user_location(sys._getframe(2))


def _drop_filter(entry: Any) -> None:
    with contextlib.suppress(ValueError):  # the user's own catch_warnings has dropped it already
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
