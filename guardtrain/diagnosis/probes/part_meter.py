"""Measuring what each compiled part keeps, from readings before and after it runs.

A sound part allocates too: its outputs, and what it saves for backward. So each reading leaves out the tensors that
have crossed a part's edge or were saved for backward, for as long as they live. A sound part then gains nothing, in its
forward or in its compiled backward.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census import tensors
from guardtrain.patching.patches import Patches

_MOST_READINGS = 600  # of malloc's count, which is slow on a fragmented heap


class PartMeter:
    """An observer of the compiled parts, which adds up the gain of each. It keeps no tensor alive.

    Attributes:
        is_spent: Whether it ran out of readings, or met a fault, so that the present step's gains are not whole.
        fault: The error that it met, which it does not raise in the user's step.
    """

    def __init__(self, model: nn.Module, read: Callable[[], float], *, on_device: bool) -> None:
        self.is_spent = False
        self.fault: Exception | None = None
        self._model = model
        self._read = read
        self._on_device = on_device
        self._gains: defaultdict[str, float] = defaultdict(float)
        self._known: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._hooks = Patches()
        self._readings_left = _MOST_READINGS
        self._before_backward = 0.0

    def __call__(self, name: str, arguments: Any) -> Callable[[Any], object]:
        if internals.in_backward():  # a recomputation, whose tensors belong to a node that is not in sight
            return lambda result: None
        first_node = internals.next_node_number()
        before = self._level(arguments)
        return partial(self._isolate, self._end_forward, name, first_node, before)

    def end_step(self) -> defaultdict[str, float]:
        """Return the gains since the last call, by part."""
        self._hooks.remove()
        self._learn([*self._model.parameters(), *self._model.buffers()])
        gains = self._gains
        self._gains = defaultdict(float)
        return gains

    def close(self) -> None:
        self._hooks.remove()

    def _end_forward(self, name: str, first_node: int, before: float, result: Any) -> None:
        nodes = list(_nodes_since(first_node, internals.tensors_in(result)))
        self._gains[name] += self._level([result, *map(tensors.saved_by, nodes)]) - before
        for node in filter(internals.is_compiled_backward, nodes):
            self._hooks.on_removal(node.register_prehook(self._begin_backward).remove)
            self._hooks.on_removal(node.register_hook(partial(self._end_backward, name)).remove)

    def _begin_backward(self, gradients: Any) -> None:
        self._before_backward = self._level(gradients)

    def _end_backward(self, name: str, gradients: Any, _: Any) -> None:
        self._gains[name] += self._level(gradients) - self._before_backward

    def _level(self, values: Any) -> float:
        return self._isolate(self._read_less_known, values) or 0.0

    def _isolate(self, call: Callable[..., float | None], *args: Any) -> float | None:
        if self.is_spent:
            return None
        try:
            with internals.without_torch_function():
                return call(*args)
        except Exception as error:  # it would be raised in the user's step
            self.is_spent = True
            self.fault = error
            return None

    def _read_less_known(self, values: Any) -> float:
        self._learn(values)
        self._known = {key: (storage, size) for key, (storage, size) in self._known.items() if storage() is not None}
        self._readings_left -= 1
        self.is_spent = self._readings_left < 0
        return self._read() - sum(size for _, size in self._known.values())

    def _learn(self, values: Any) -> None:
        """Leave the tensors among these values out of all later readings."""
        for tensor in internals.tensors_in(values):
            for dense in internals.dense_parts(tensor):
                if tensors.is_on_device(dense) == self._on_device:
                    storage = dense.untyped_storage()
                    self._known[internals.storage_id(storage)] = (weakref.ref(storage), storage.nbytes())


def _nodes_since(first: int, outputs: list[torch.Tensor]) -> Iterator[Any]:
    """Yield the autograd nodes behind the outputs whose number is at least `first`."""
    pending = [output.grad_fn for output in outputs]
    seen: set[int] = set()
    while pending and len(seen) < tensors.MOST_GRAPH_NODES:
        node = pending.pop()
        if node is None:
            continue
        number = internals.node_number(node)
        if number >= first and number not in seen:
            seen.add(number)
            pending.extend(following for following, _ in node.next_functions)
            yield node
