"""The bytes that a tensor holds, and those that its autograd graph pins."""

import contextlib
import functools
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.census.amounts import Amounts

MOST_GRAPH_NODES = 60_000  # about a second of walking autograd graphs
GRAPH_SHARE = 1 / 3  # of a gain, for graphs to stand for all of it. It is under half, since the scale weighs them short

_TENSOR_OVERHEAD = 450  # host bytes of a tensor's C++ and Python objects, as measured on torch 2.13
_NODE_OVERHEAD = 600  # host bytes of an autograd node, as measured on torch 2.13
_LARGE_STORAGE_BYTES = MIB  # a smaller storage is not worth remembering from one census to the next


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def saved_by(node: Any) -> list[torch.Tensor]:
    """List the tensors that an autograd node keeps for backward."""
    return _tensors_in(_saved_slots(node))


@functools.lru_cache(maxsize=1024)
def _saved_fields(node_type: Any) -> list[str]:
    return internals.saved_tensor_fields(node_type)


def _saved_slots(node: Any) -> list[Any]:
    slots: list[Any] = []
    node_type: Any = type(node)
    for field in _saved_fields(node_type):
        with contextlib.suppress(RuntimeError):  # freed by backward
            saved = getattr(node, field)
            if isinstance(saved, (tuple, list)):
                slots += saved
            else:
                slots.append(saved)
    return [slot for slot in slots if slot is not None]


def _tensors_in(slots: list[Any]) -> list[torch.Tensor]:
    saved: list[Any] = [getattr(slot, "data", None) for slot in slots]
    return [value for value in saved if issubclass(type(value), torch.Tensor)]


class TensorScale:
    """Weighs the tensors of one census, so that each storage and each graph node counts once.

    Args:
        first_node: Graph nodes made before this one are left out, so that a long chain costs no more than a short one.
        exempt: The ids of storages that are not counted.
        known: The `large_shared` of the census before. A new view of such a storage is no new memory.

    Attributes:
        large_shared: The id and the size of each large storage that several tensors use.
        is_short: Whether a graph pins more than could be counted.
    """

    def __init__(self, first_node: int, *, exempt: set[int], known: set[tuple[int, int]]) -> None:
        self.large_shared: set[tuple[int, int]] = set()
        self.is_short = False
        self._first_node = first_node
        self._exempt = exempt
        self._known = known
        self._nodes: set[int] = set()
        self._pinned: set[int] = set()
        self._weighed: set[int] = set()

    def weigh(self, tensor: torch.Tensor, *, is_fresh: bool) -> Amounts:
        """Return what a tensor holds, with its graph or its gradient.

        Args:
            is_fresh: Whether the tensor is in an entry that was added since the census before.
        """
        amounts = Amounts(host_tensors=_TENSOR_OVERHEAD)
        for dense in internals.dense_parts(tensor):
            self._add_storage(dense, amounts, is_strided=tensor.layout is torch.strided, is_fresh=is_fresh)
        if tensor.grad_fn is not None:
            self._add_graph(tensor.grad_fn, amounts, is_fresh=is_fresh)
        elif tensor.grad is not None and tensor.grad is not tensor:
            amounts.add(self.weigh(tensor.grad, is_fresh=is_fresh))
        return amounts

    def _add_storage(self, dense: torch.Tensor, amounts: Amounts, *, is_strided: bool, is_fresh: bool) -> None:
        storage = dense.untyped_storage()
        users = internals.storage_users(dense, storage)
        if users is None:  # then the first tensor that is met bears it all
            if internals.storage_id(storage) in self._weighed:
                return
            self._weighed.add(internals.storage_id(storage))
            users = 1
        elif not is_strided:
            users = max(1, users - 1)  # `dense` is a view that was made just now
        if not self._counts(storage, is_fresh=is_fresh, is_shared=users > 1):
            return
        # Views split their storage between them, so a sample of a list of views scales up rightly.
        share = storage.nbytes() / users
        if is_on_device(dense):
            amounts.device_tensors += share
            return
        amounts.host_tensors += share
        if dense.is_cpu and storage.is_shared():
            amounts.shared += share
            amounts.descriptors += 1 / users

    def _counts(self, storage: torch.UntypedStorage, *, is_fresh: bool, is_shared: bool) -> bool:
        identity = internals.storage_id(storage)
        size = storage.nbytes()
        if is_shared and size >= _LARGE_STORAGE_BYTES:
            self.large_shared.add((identity, size))
        is_new_view_of_old = is_fresh and (identity, size) in self._known
        return identity not in self._exempt and not is_new_view_of_old

    def _add_graph(self, root: Any, amounts: Amounts, *, is_fresh: bool) -> None:
        pending = [root]
        while pending:
            node = pending.pop()
            number = internals.node_number(node)
            if number < self._first_node or number in self._nodes:
                continue
            if len(self._nodes) > MOST_GRAPH_NODES:
                self.is_short = True
                return
            self._nodes.add(number)
            amounts.host_graph += _NODE_OVERHEAD
            pending.extend(following for following, _ in node.next_functions if following is not None)
            slots = _saved_slots(node)
            if not all(hasattr(type(slot), "data") for slot in slots):  # older torch hides what is saved
                self.is_short = True
            for saved in _tensors_in(slots):
                if not _is_parameter_or_its_view(saved):
                    self._pin(saved, amounts, is_fresh=is_fresh)

    def _pin(self, tensor: torch.Tensor, amounts: Amounts, *, is_fresh: bool) -> None:
        for dense in internals.dense_parts(tensor):
            storage = dense.untyped_storage()
            identity = internals.storage_id(storage)
            is_shared = (internals.storage_users(dense, storage) or 1) > 1
            if identity not in self._pinned and self._counts(storage, is_fresh=is_fresh, is_shared=is_shared):
                self._pinned.add(identity)
                if is_on_device(dense):
                    amounts.device_graph += storage.nbytes()
                else:
                    amounts.host_graph += storage.nbytes()


def _is_parameter_or_its_view(tensor: torch.Tensor) -> bool:
    base = internals.view_base(tensor)
    return issubclass(type(tensor if base is None else base), torch.nn.Parameter)
