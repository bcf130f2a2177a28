"""Remembering some nodes as they are now, in memory, so that they can be taken back to that."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain.common.sizes import MIB
from guardtrain.resume.state import tensors
from guardtrain.resume.state.baseline import Change
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import KEYS, Fields, Items, Removed
from guardtrain.resume.state.natives import Unsavable
from guardtrain.resume.state.nodes import CLASS, Nodes, PickledState
from guardtrain.resume.state.walk import Visit
from guardtrain.sensing import spilled

_MOST_BYTES = MIB  # of one node, since a memento of the whole program is made before each validation run
_POINTER_BYTES = 8
_VIEWS = (tensors.DATA, tensors.VIEW)  # Each of these fields has a node, and then where in that the values are.


class _LeftOut(NamedTuple):
    """A node that was too large to copy, with a cheap measure by which most changes to it are seen."""

    path: str
    node: Any
    measure: Callable[[Any], object]
    measured: object


class Memento:
    """The fields of some nodes at one moment. Weights, what is spilled, and whatever is large are left out.

    Args:
        most_bytes: The most that is copied of any one node.
    """

    def __init__(self, visits: Iterable[Visit], nodes: Nodes, most_bytes: float = _MOST_BYTES) -> None:
        self._nodes = nodes
        self._kept: list[Change] = []
        self._left_out: list[_LeftOut] = []

        def size_now(node: object) -> int:
            return _size_of(nodes.read(node))

        visits = list(visits)
        weights = {_storage_id(visit) for visit in visits if visit.fields.get(CLASS) is torch.nn.Parameter}
        for visit in visits:
            if _size_of(visit.fields) <= most_bytes and id(visit.node) not in weights and not _is_on_disk(visit.node):
                self._kept.append(Change(visit.node, {label: _copy(value) for label, value in visit.fields.items()}))
            elif type(visit.node) is not torch.UntypedStorage:
                self._leave_out(visit, size_now)
            if visit.fields.get(CLASS) is torch.Tensor and not _has_small_storage(visit, most_bytes):
                self._leave_out(visit, _version_of)

    def changes(self) -> list[Change]:
        """Return the changes that take the nodes from how they are now to how they were."""
        changes = []
        for node, before in self._kept:
            now = self._nodes.read(node)
            fields = {label: value for label, value in before.items() if not _is_same(label, value, now)}
            fields.update({label: Removed for label in now if label not in before})
            if fields:
                changes.append(Change(node, fields))
        return changes

    def lost(self) -> str | None:
        """Return the path of a node that was left out and is seen to have changed, if there is one."""
        for path, node, measure, measured in self._left_out:
            if measure(node) != measured:
                return path
        return None

    def _leave_out(self, visit: Visit, measure: Callable[[Any], object]) -> None:
        self._left_out.append(_LeftOut(visit.path, visit.node, measure, measure(visit.node)))


def _storage_id(tensor: Visit) -> int | None:
    storage = tensors.storage_in(tensor.fields)
    return None if storage is None else id(storage)


def _has_small_storage(tensor: Visit, most_bytes: float) -> bool:
    storage = tensors.storage_in(tensor.fields)
    return storage is not None and storage.nbytes() <= most_bytes and not _is_on_disk(storage)


def _is_on_disk(node: object) -> bool:
    """Tell whether a storage or an array has been spilled. Copies of all those would not fit."""
    if not issubclass(type(node), torch.UntypedStorage | np.ndarray) or not spilled.total():
        return False
    from guardtrain.spill.buffers import is_spilled, way_to_owner  # it loads only on Linux

    return is_spilled(way_to_owner(node)[-1])


def _version_of(tensor: torch.Tensor) -> int | None:
    """Return a number that each write in place increases. A tensor that was made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def _size_of(fields: Fields) -> int:
    """Return the bytes that a copy of the fields would take."""
    buffer_bytes = sum(value.size for value in fields.values() if type(value) is Buffer)
    members = sum(len(value) for value in fields.values() if type(value) is Items)
    return buffer_bytes + _POINTER_BYTES * members


def _copy(value: Any) -> Any:
    """Copy a field that is only a view of its node. Any other value is kept as it is."""
    if type(value) is Items:
        return Items(list(value))
    return value.copy() if type(value) is Buffer else value


def _is_same(label: str, before: Any, fields: Fields) -> bool:
    """Tell whether a node's field still has its earlier value. One that could not be copied counts as the same."""
    now = fields.get(label, Removed)
    if before is now or type(before) in (PickledState, tensors.OpaqueValues, Unsavable):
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
    is_made_at_each_read = label == KEYS or type(before) in (int, str, bytes)
    return is_made_at_each_read and bool(before == now)
