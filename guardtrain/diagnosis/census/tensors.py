"""The bytes that a tensor holds, and those that its autograd graph pins."""

import contextlib
import functools
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.amounts import Amounts

# Host bytes of the C++ and Python objects themselves, as measured on torch 2.13.
_TENSOR_OVERHEAD = 450
_NODE_OVERHEAD = 600


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


@functools.lru_cache(maxsize=1024)
def _saved_fields(node_type: Any) -> list[str]:
    return internals.saved_tensor_fields(node_type)


def _saved_slots(node: Any) -> list[Any]:
    slots: list[Any] = []
    node_type: Any = type(node)
    for field in _saved_fields(node_type):
        with contextlib.suppress(RuntimeError):  # freed by backward
            saved = getattr(node, field)
            slots += saved if isinstance(saved, (tuple, list)) else (saved,)
    return [each for each in slots if each is not None]


def _tensors_in(slots: list[Any]) -> list[torch.Tensor]:
    saved = (getattr(each, "data", None) for each in slots)
    return [each for each in saved if issubclass(type(each), torch.Tensor)]  # type: ignore[misc]


def saved_by(node: Any) -> list[torch.Tensor]:
    """What an autograd node keeps for backward."""
    return _tensors_in(_saved_slots(node))


class TensorScale:
    """Weighs tensors for one census.

    Args:
        first_node: Graph nodes made before this one are left out, so that a long chain costs no more than a short one.
        exempt: Storages that are not counted.
        known: Large storages that the census before saw shared. A new view of one is no new memory.
    """

    def __init__(self, first_node: int, exempt: set[int], known: set[tuple[int, int]]) -> None:
        self.large_shared: set[tuple[int, int]] = set()
        self.is_short = False  # whether a graph pins more than could be counted
        self._first_node, self._exempt, self._known = first_node, exempt, known
        self._nodes: set[int] = set()
        self._pinned: set[int] = set()
        self._weighed: set[int] = set()

    def weigh(self, tensor: torch.Tensor, *, is_fresh: bool) -> Amounts:
        amounts = Amounts(host_tensors=_TENSOR_OVERHEAD)
        for part in internals.dense_parts(tensor):
            storage = part.untyped_storage()
            users = internals.storage_users(part, storage)
            if users is None:  # then the first tensor that is met bears it all
                if internals.storage_id(storage) in self._weighed:
                    continue
                self._weighed.add(internals.storage_id(storage))
                users = 1
            elif tensor.layout is not torch.strided:
                users = max(1, users - 1)  # `part` is a view that was made just now
            if not self._counts(storage, is_fresh=is_fresh, is_shared=users > 1):
                continue
            # Views split their storage between them, so a sample of a list of views scales up rightly.
            share = storage.nbytes() / users
            if is_on_device(part):
                amounts.device_tensors += share
                continue
            amounts.host_tensors += share
            if part.is_cpu and storage.is_shared():
                amounts.shared += share
                amounts.descriptors += 1 / users
        if tensor.grad_fn is not None:
            self._add_graph(tensor.grad_fn, amounts, is_fresh=is_fresh)
        elif tensor.grad is not None and tensor.grad is not tensor:
            amounts.add(self.weigh(tensor.grad, is_fresh=is_fresh))
        return amounts

    def _counts(self, storage: torch.UntypedStorage, *, is_fresh: bool, is_shared: bool) -> bool:
        key = (internals.storage_id(storage), storage.nbytes())
        if is_shared and key[1] >= MIB:
            self.large_shared.add(key)
        return key[0] not in self._exempt and not (is_fresh and key in self._known)

    def _add_graph(self, root: Any, amounts: Amounts, *, is_fresh: bool) -> None:
        pending = [root]
        while pending:
            node = pending.pop()
            number = internals.node_number(node)
            if number < self._first_node or number in self._nodes:
                continue
            if len(self._nodes) > thresholds.CENSUS_GRAPH_NODES:
                self.is_short = True
                return
            self._nodes.add(number)
            amounts.host_graph += _NODE_OVERHEAD
            pending.extend(following for following, _ in node.next_functions if following is not None)
            slots = _saved_slots(node)
            self.is_short |= any(not hasattr(type(each), "data") for each in slots)  # older torch hides it
            for saved in _tensors_in(slots):
                base = saved if internals.view_base(saved) is None else internals.view_base(saved)
                if not issubclass(type(base), torch.nn.Parameter):
                    self._pin(saved, amounts, is_fresh=is_fresh)

    def _pin(self, tensor: torch.Tensor, amounts: Amounts, *, is_fresh: bool) -> None:
        for part in internals.dense_parts(tensor):
            storage = part.untyped_storage()
            identity = internals.storage_id(storage)
            is_shared = (internals.storage_users(part, storage) or 1) > 1
            if identity not in self._pinned and self._counts(storage, is_fresh=is_fresh, is_shared=is_shared):
                self._pinned.add(identity)
                if is_on_device(part):
                    amounts.device_graph += storage.nbytes()
                else:
                    amounts.host_graph += storage.nbytes()
