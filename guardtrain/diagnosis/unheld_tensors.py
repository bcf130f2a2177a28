"""Tensors as the collector lists them, which includes those that only C++ keeps alive."""

import gc
import sys
import weakref
from typing import NamedTuple

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census import classes
from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.diagnosis.census.tensors import TensorScale
from guardtrain.diagnosis.program import Program
from guardtrain.profiling.storages import storages_of

UNHELD_SAMPLE = 2_000  # tensors that are weighed, of those that no holder has
LISTED_OBJECTS = 3_000_000  # a list of more would take over 24 MB


class NewTensor(NamedTuple):
    """`node` is the number of its autograd node, or of its gradient's if `is_grad_in_graph`."""

    storage: "weakref.ref[torch.UntypedStorage]"
    amounts: Amounts
    node: int | None
    is_grad_in_graph: bool


class TensorCount:
    """The tensors that there are now, by id."""

    def __init__(self, program: Program) -> None:
        # A list of all objects is slow, takes memory, and touches each.
        is_affordable = not program.is_worker and sys.getallocatedblocks() < LISTED_OBJECTS
        self._lists_all = is_affordable and not internals.HAS_REFERRERS_HELD_BY_CPP
        self._first_node, self._known = internals.next_node_number(), set(map(id, self._all()))

    def new(self, exempt: set[int]) -> list[NewTensor]:
        """A sample of those made since, each weighted by how many it stands for. Empty unless there are more now."""
        tensors = self._all()
        new = [each for each in tensors if id(each) not in self._known] if len(tensors) > len(self._known) else []
        stride, scale = len(new) // UNHELD_SAMPLE + 1 | 1, TensorScale(self._first_node, exempt, set())
        found = []
        with internals.without_torch_function():
            for tensor in (each for each in new[::stride] if not torch.nn.parameter.is_lazy(each)):
                grad = tensor.grad if tensor.grad_fn is None else None
                node = tensor.grad_fn if grad is None else grad.grad_fn
                for storage in storages_of(tensor)[:1]:
                    amounts = Amounts().add(scale.weigh(tensor, is_fresh=False), stride)
                    number = None if node is None else internals.node_number(node)
                    found.append(
                        NewTensor(weakref.ref(storage), amounts, number, grad is not None and node is not None)
                    )
        return found

    def _all(self) -> list[torch.Tensor]:
        kinds = internals.with_subclasses(torch.Tensor)
        identities = set(map(id, kinds))
        # Each class that is asked for slows the search, and the other subclasses in torch hold no bytes.
        usual = [each for each in kinds if not classes.class_module(each).startswith("torch.")]
        listed = gc.get_objects() if self._lists_all else gc.get_referrers(torch.nn.Parameter, *usual)
        return [each for each in listed if id(type(each)) in identities]
