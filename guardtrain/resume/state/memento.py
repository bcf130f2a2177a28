"""Remembering some nodes as they are now, in memory, so that they can be taken back to that."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from guardtrain.common.sizes import MIB
from guardtrain.resume.state import tensors
from guardtrain.resume.state.baseline import Change
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import KEYS, Fields, Items, Removed
from guardtrain.resume.state.natives import Mark
from guardtrain.resume.state.nodes import CLASS, Nodes, PickledState
from guardtrain.resume.state.walk import Visit

_MOST_BYTES = MIB
_POINTER_BYTES = 8
_VIEWS = (tensors.DATA, tensors.VIEW)  # each is a node, and where in that the values are


class Memento:
    """The fields of some nodes at one moment. Weights, and buffers or containers that are large, are left out.

    Args:
        most_bytes: The most that it copies of any one node.
    """

    def __init__(self, visits: Iterable[Visit], nodes: Nodes, most_bytes: float = _MOST_BYTES) -> None:
        self._nodes = nodes
        self._kept: list[Change] = []
        self._left_out: list[tuple[str, Callable[[], bool]]] = []
        visits = list(visits)
        weights = {_storage_id(visit) for visit in visits if visit.fields.get(CLASS) is torch.nn.Parameter}
        for visit in visits:
            size = _size_of(visit.fields)
            if size <= most_bytes and id(visit.node) not in weights:
                self._kept.append(Change(visit.node, {label: _copy(value) for label, value in visit.fields.items()}))
            elif type(visit.node) is not torch.UntypedStorage:
                self._leave_out(visit.path, lambda node=visit.node: _size_of(nodes.read(node)))  # type: ignore[misc]
            if visit.fields.get(CLASS) is torch.Tensor and not _is_small(visit, most_bytes):
                self._leave_out(visit.path, lambda node=visit.node: node.is_inference() or node._version)  # type: ignore[misc]

    def changes(self) -> list[Change]:
        """Return what takes the nodes from how they are now to how they were."""
        changes = []
        for node, before in self._kept:
            now = self._nodes.read(node)
            fields = {label: value for label, value in before.items() if not _is_same(label, value, now)}
            fields.update({label: Removed for label in now if label not in before})
            if fields:
                changes.append(Change(node, fields))
        return changes

    def lost(self) -> str | None:
        """Name a node that was left out, and is seen to have changed."""
        return next((path for path, has_changed in self._left_out if has_changed()), None)

    def _leave_out(self, path: str, stamp: Callable[[], object]) -> None:
        before = stamp()
        self._left_out.append((path, lambda: stamp() != before))


def _storage_id(visit: Visit) -> int | None:
    data = visit.fields.get(tensors.DATA)
    return id(data[0]) if type(data) is tuple else None


def _is_small(tensor: Visit, most_bytes: float) -> bool:
    data = tensor.fields.get(tensors.DATA)
    return type(data) is tuple and data[0].nbytes() <= most_bytes


def _size_of(fields: Fields) -> int:
    buffers = sum(value.size for value in fields.values() if type(value) is Buffer)
    return buffers + _POINTER_BYTES * sum(len(value) for value in fields.values() if type(value) is Items)


def _copy(value: Any) -> Any:
    if type(value) is Items:
        return Items(list(value))
    return value.copy() if type(value) is Buffer else value


def _is_same(label: str, before: Any, fields: Fields) -> bool:
    now = fields.get(label, Removed)
    if before is now or type(before) in (PickledState, tensors.Whole, Mark):
        return True
    if type(before) is not type(now):
        return False
    if type(before) is Items:
        members = list(now)
        return len(members) == len(before) and all(map(operator.is_, before, members))
    if type(before) is Buffer:
        return before.digest() == now.digest()  # type: ignore[no-any-return]
    if label in _VIEWS:
        return before[0] is now[0] and before[1:] == now[1:]
    # These are made anew whenever they are read.
    return (label == KEYS or type(before) in (int, str, bytes)) and bool(before == now)
