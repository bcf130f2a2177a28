"""What each compiled part keeps, from readings before and after it runs."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census import tensors

PART_READINGS = 600  # of malloc's count, which is slow on a fragmented heap


class PartMeter:
    """Each reading leaves out the tensors that have crossed a part's edge or were saved for backward, for as long as
    they live. So a sound part gains nothing, in its forward or in its compiled backward. It keeps no tensor alive.

    Attributes:
        is_spent: Whether it ran out of readings, or met a fault, so that the present step's gains are not whole.
    """

    def __init__(self, model: nn.Module, read: Callable[[], float], *, on_device: bool) -> None:
        self._model, self._read, self._on_device = model, read, on_device
        self._gains: defaultdict[str, float] = defaultdict(float)
        self._known: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._hooks: list[Any] = []
        self._readings_left, self._before_backward = PART_READINGS, 0.0
        self.is_spent = False
        self.fault: Exception | None = None

    def __call__(self, name: str, arguments: Any) -> Callable[[Any], object]:
        if internals.in_backward():  # a recomputation, whose tensors belong to a node that is not in sight
            return lambda result: None
        return partial(self._isolate, self._end_forward, name, internals.next_node_number(), self._level(arguments))

    def end_step(self) -> defaultdict[str, float]:
        """The gains since the last call, by part."""
        self.close()
        self._learn([*self._model.parameters(), *self._model.buffers()])
        gains, self._gains = self._gains, defaultdict(float)
        return gains

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _end_forward(self, name: str, first_node: int, before: float, result: Any) -> None:
        nodes = list(_nodes_since(first_node, internals.tensors_in(result)))
        self._gains[name] += self._level([result, *map(tensors.saved_by, nodes)]) - before
        for node in filter(internals.is_compiled_backward, nodes):
            self._hooks.append(node.register_prehook(self._begin_backward))
            self._hooks.append(node.register_hook(partial(self._end_backward, name)))

    def _begin_backward(self, gradients: Any) -> None:
        self._before_backward = self._level(gradients)

    def _end_backward(self, name: str, gradients: Any, _: Any) -> None:
        self._gains[name] += self._level(gradients) - self._before_backward

    def _level(self, values: Any) -> float:
        return self._isolate(self._read_less_known, values) or 0.0

    def _isolate(self, call: Callable[..., float | None], *args: Any) -> float | None:
        if not self.is_spent:
            try:
                with internals.without_torch_function():
                    return call(*args)
            except Exception as error:  # it would be raised in the user's step
                self.is_spent, self.fault = True, error
        return None

    def _read_less_known(self, values: Any) -> float:
        self._learn(values)
        self._known = {key: each for key, each in self._known.items() if each[0]() is not None}
        self._readings_left -= 1
        self.is_spent = self._readings_left < 0
        return self._read() - sum(size for _, size in self._known.values())

    def _learn(self, values: Any) -> None:
        for part in (part for each in internals.tensors_in(values) for part in internals.dense_parts(each)):
            if tensors.is_on_device(part) == self._on_device:
                storage = part.untyped_storage()
                self._known[internals.storage_id(storage)] = (weakref.ref(storage), storage.nbytes())


def _nodes_since(first: int, outputs: list[torch.Tensor]) -> Iterator[Any]:
    pending, seen = [each.grad_fn for each in outputs], set[int]()
    while pending and len(seen) < thresholds.CENSUS_GRAPH_NODES:
        node = pending.pop()
        if node is not None and (number := internals.node_number(node)) >= first and number not in seen:
            seen.add(number)
            pending.extend(following for following, _ in node.next_functions)
            yield node
