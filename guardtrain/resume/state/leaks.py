"""Choosing what not to bring back: the oldest members of containers that keep growing and would fill the memory."""

import gc
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain.common.sizes import MIB, format_size
from guardtrain.resume.state import containers, tensors
from guardtrain.resume.state.containers import Items
from guardtrain.resume.state.nodes import Nodes
from guardtrain.resume.state.walk import Visit, Walk, readable

HOST = "cpu"

MOST_RESTORED = 0.5  # All growing containers together may take this share of the room after a restart.
_NEWEST_RESTORED = 0.02  # A container that is left behind keeps its newest members, up to this share of the room.
_LEAST_BYTES = 8 * MIB  # So much is restored however little room there is.
_MOST_PAUSE = 2  # A container has stopped growing once it has paused this many times as long as it usually does.
_SAMPLED = 16  # So many members of a container are weighed, and half as many at each level within them.
_MOST_DEPTH = 6  # of the objects within a member that are weighed

Weights = Counter[str]  # bytes, by the type of device


class Leak(NamedTuple):
    """A container whose first `left` members are left behind. `reason` is the refusal if one of them is used."""

    container: Any
    left: int
    reason: str


class _History(NamedTuple):
    """What has been seen of one container's length."""

    length: int
    since: int  # the batch at which it was first seen with that length
    has_shrunk: bool


class Leaks:
    """Follows the lengths of containers from one walk to the next."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._histories: dict[str, _History] = {}

    def note(self, walk: Walk, batches: int) -> None:
        """Note the lengths in a walk of the whole program, made after the fit has run so many batches."""
        histories = {}
        for visit in filter(_is_unbounded, walk):
            length = len(Items(visit.node))
            before = self._histories.get(visit.path, _History(0, batches, has_shrunk=False))
            since = before.since if length == before.length else batches
            if length or before.length or before.has_shrunk:
                histories[visit.path] = _History(length, since, has_shrunk=before.has_shrunk or length < before.length)
        self._histories = histories

    def choose(self, walk: Walk, batches: int, rooms: Mapping[str, float], on_disk: Iterable[Any] = ()) -> list[Leak]:
        """Pick the heaviest growing containers, until the others fit well into the room.

        Args:
            rooms: The memory that the fit had to spare as it began, by the type of device.
            on_disk: Holders that a resume puts on disk again, and that so take none of the room.
        """
        paths = [walk.visits[id(holder)].path for holder in on_disk if id(holder) in walk.visits]
        growing = [visit for visit in walk if self._is_growing(visit, batches) and not _is_within(visit.path, paths)]
        weighed = [(visit, self._weigh_members(Items(visit.node), _MOST_DEPTH)) for visit in growing]
        leaks: dict[int, Leak] = {}
        for device, room in rooms.items():
            total = sum(weights[device] for _, weights in weighed)
            for visit, weights in sorted(weighed, key=lambda pair: -pair[1][device]):
                if total <= max(_LEAST_BYTES, MOST_RESTORED * room):
                    break
                total -= weights[device]
                leaks[id(visit.node)] = _leak(visit, weights[device], room)
        return list(leaks.values())

    def weigh(self, values: list[Any]) -> int:
        """Estimate the bytes that some values hold, on all devices."""
        return sum(self._weigh(value, _MOST_DEPTH).total() for value in values)

    def _is_growing(self, visit: Visit, batches: int) -> bool:
        history = self._histories.get(visit.path)
        if history is None or history.has_shrunk or not _is_unbounded(visit):
            return False
        usual_pause = batches / history.length
        return batches - history.since <= _MOST_PAUSE * usual_pause

    def _weigh(self, value: Any, depth: int) -> Weights:
        kind = type(value)
        if issubclass(kind, torch.nn.Module | torch.nn.Parameter | type) or self._nodes.is_machinery(value):
            return Weights()  # These are there anyway.
        if issubclass(kind, torch.Tensor):
            data = tensors.data_of(value)
            if data is None:
                return Weights()
            storage, layout = data
            return Weights({storage.device.type: layout.size})
        if issubclass(kind, np.ndarray):
            return Weights({HOST: value.nbytes})
        is_plain = kind.__module__ == "builtins"
        weights = Weights({HOST: sys.getsizeof(value) if is_plain else object.__sizeof__(value)})
        if depth and not callable(value) and not self._nodes.is_constant(value):
            members = value if containers.base_of(kind) else gc.get_referents(value)
            weights.update(self._weigh_members(Items(members), depth - 1))
        return weights

    def _weigh_members(self, items: Items, depth: int) -> Weights:
        """Estimate what a container's members weigh, from a sample that is the smaller the deeper it lies."""
        count = len(items)
        if not count:
            return Weights()
        most = max(2, _SAMPLED >> (_MOST_DEPTH - depth))
        stride = max(1, count // most)
        sample = list(islice(_values(items), 0, None, stride))
        weights = Weights()
        for member in sample:
            weights.update(self._weigh(member, depth))
        return Weights({device: size * count // len(sample) for device, size in weights.items()})


def _values(items: Items) -> Iterator[Any]:
    return iter(items.base.values(items.container) if issubclass(items.base, dict) else items)


def _is_within(path: str, holders: list[str]) -> bool:
    return any(path == holder or path.startswith((f"{holder}.", f"{holder}[")) for holder in holders)


def _is_unbounded(visit: Visit) -> bool:
    """Tell whether the node may grow, and has members that a stand-in could replace. A set's are all keys."""
    base = containers.base_of(type(visit.node))
    is_bounded = base is deque and visit.node.maxlen is not None
    return base not in (None, set) and not is_bounded and not Items(visit.node).is_structure


def _leak(visit: Visit, weight: float, room: float) -> Leak:
    length = len(Items(visit.node))
    restored_share = min(1, _NEWEST_RESTORED * max(0, room) / weight)
    newest = int(length * restored_share)
    reason = (
        f"{readable(visit.path)} is read, but {format_size(weight)} of it was not restored, since it kept "
        "growing and would have filled the memory again. Keep less in it, or give the job more memory."
    )
    return Leak(visit.node, length - newest, reason)
