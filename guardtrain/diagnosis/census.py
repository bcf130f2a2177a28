"""A tree of what the program holds, by path. It keeps names and numbers, and no object."""

import sys
import time
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import objects
from guardtrain.diagnosis.amounts import Amounts
from guardtrain.diagnosis.objects import Entries, Layout
from guardtrain.diagnosis.tensors import TensorScale
from guardtrain.user_code import format_location, is_user_file

Roots = list[tuple[str, Any]]

SECONDS = 3.0
_NODES_A_TIER = 40_000
_VISITS_A_CONTAINER = 5_000
_SAMPLE = 96
_DEEPEST = 12


@dataclass(slots=True)
class Node:
    """One object that has a path.

    Attributes:
        length: Its number of entries, if it is a container.
        rows: Its first dimension, if it is a tensor.
        total: What it and its children hold; an estimate if `is_sampled`.
        gained: If it is sampled and longer than in the census before, what its new entries hold.
        kinds: The bytes of its unnamed contents, by type.
        lines: The bytes of its tensors, by the line that made them, where known.
        defined_at: The line of a cached function.
        numbers: Its integer attributes, if its class is the user's: one may be a container's capacity.
    """

    label: str
    kind: str
    identity: int
    total: Amounts = field(default_factory=Amounts)
    children: list["Node"] = field(default_factory=list)
    length: int | None = None
    rows: int | None = None
    bound: int | None = None
    is_sampled: bool = False
    is_metric: bool = False
    gained: Amounts | None = None
    kinds: Counter[str] | None = None
    lines: Counter[str] | None = None
    defined_at: str | None = None
    numbers: dict[str, int] | None = None


class Census:
    """Walks from the roots, tier by tier, so that each object gets the shortest path of the best tier that has it.

    Args:
        barred: Objects that are not entered, unless as a root.
        first_node: See `TensorScale`.
        exempt: See `TensorScale`.
        previous: The census to be compared with, so that new entries are the ones measured.
        line_of: Gives the line that made a tensor.
    """

    def __init__(
        self,
        tiers: Iterable[Roots],
        barred: Iterable[Any],
        *,
        first_node: int,
        exempt: set[int],
        previous: "Census | None" = None,
        line_of: Callable[[torch.Tensor], str | None] | None = None,
    ) -> None:
        self.root = Node("", "", 0)
        self.lengths: dict[int, int] = {}
        self.first_node = first_node
        scale = TensorScale(first_node, exempt, previous.large_shared if previous else set())
        with internals.without_torch_function():
            _Walk(self, scale, previous.lengths if previous else {}, line_of).run(tiers, barred)
        self.large_shared: set[tuple[int, int]] = scale.large_shared
        self.graphs_are_short = scale.is_short


class _Walk:
    def __init__(
        self,
        census: Census,
        scale: TensorScale,
        old_lengths: dict[int, int],
        line_of: Callable[[torch.Tensor], str | None] | None,
    ) -> None:
        self._census, self._scale, self._old_lengths, self._line_of = census, scale, old_lengths, line_of
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is reused during the walk
        self._layouts: dict[int, Layout] = {}
        self._classes: Roots = []
        self._to_sample: list[tuple[Node, Entries]] = []
        self._deadline = time.monotonic() + SECONDS

    def run(self, tiers: Iterable[Roots], barred: Iterable[Any]) -> None:
        self._seen.update((id(each), each) for each in barred)
        bars = set(self._seen)
        for roots in tiers:
            for identity in bars & {id(value) for _, value in roots}:
                bars.remove(identity)
                del self._seen[identity]
            self._name_all(roots)
            while self._classes:
                classes, self._classes = self._classes, []
                self._name_all(classes)
        # Sampling comes last, so that an entry does not claim an object that has a name of its own.
        self._deadline = time.monotonic() + SECONDS
        self._to_sample.sort(key=lambda each: each[1].length == self._old_lengths.get(each[0].identity))
        for node, entries in self._to_sample:
            if time.monotonic() < self._deadline:
                self._sample(node, entries)
        _sum_up(self._census.root)

    def _name_all(self, roots: Roots) -> None:
        queue = deque((self._census.root, label, value, 0, 1) for label, value in roots)
        budget = _NODES_A_TIER
        while queue and budget and time.monotonic() < self._deadline:
            parent, label, value, depth, fan = queue.popleft()
            layout = self._enter(value)
            if layout is None:
                continue
            budget -= 1
            node = Node(label, layout.name, id(value), is_metric=layout.is_metric)
            parent.children.append(node)
            if depth >= _DEEPEST:  # a linked list, most likely
                del self._seen[id(value)]
                self._to_sample.append((node, Entries([value], list, 1)))
                continue
            named, entries = self._open(value, layout, node.total, node, 1.0, is_fresh=False)
            if entries is not None:
                node.length, node.bound = entries.length, entries.bound
                self._census.lengths[node.identity] = entries.length
                fan *= max(1, entries.length)
                if entries.has_labels and entries.length <= 48 and fan <= 256:
                    named += _safely(entries.labelled)
                else:
                    self._to_sample.append((node, entries))
            if layout.is_users:
                node.numbers = {name[1:]: each for name, each in named if type(each) is int}
            if layout.name == "_lru_cache_wrapper":
                node.defined_at = _definition(vars(value).get("__wrapped__"))
            queue.extend((node, name, each, depth + 1, fan) for name, each in named if _is_worth_a_name(each))

    def _enter(self, value: Any) -> Layout | None:
        """The object's layout, if it is new to the walk and may belong to the program."""
        if id(value) in self._seen:
            return None
        kind = type(value)
        layout = self._layouts.get(id(kind))
        if layout is None:
            layout = self._layouts[id(kind)] = Layout.of(kind)
            self._classes += [(objects.class_name(each), each) for each in layout.ancestors if _is_user_class(each)]
        if (
            layout.is_ours
            or issubclass(kind, types.ModuleType)
            or (issubclass(kind, type) and not _is_user_class(value))
        ):
            return None
        self._seen[id(value)] = value
        return layout

    def _open(
        self, value: Any, layout: Layout, amounts: Amounts, node: Node, weight: float, *, is_fresh: bool
    ) -> tuple[list[tuple[str, Any]], Entries | None]:
        """Add the object's own size to `amounts`, and return what it refers to."""
        try:
            if issubclass(layout.kind, torch.Tensor):
                self._weigh(value, amounts, node, weight, is_fresh=is_fresh)
                return [], None
            amounts.python += objects.own_bytes(value, layout) * weight
            amounts.descriptors += objects.holds_descriptor(value, layout) * weight
            amounts.opaque += layout.is_opaque * weight
            named = objects.attributes(value, layout)
            if layout.name == "ndarray" and issubclass(type(named[0][1]), torch.Tensor):
                # What the user keeps is an array, though a tensor lends it the bytes.
                amounts.python += self._scale.weigh(named.pop()[1], is_fresh=is_fresh).host_tensors * weight
            amounts.python += (64 + 24 * len(named)) * weight if layout.dict_slot and named else 0
            return named, Entries.of(value, layout)
        except Exception:
            # Another thread changed it, or it is half built or of a kind that cannot be read: it counts as empty.
            return [], None

    def _weigh(self, tensor: torch.Tensor, amounts: Amounts, node: Node, weight: float, *, is_fresh: bool) -> None:
        weighed = self._scale.weigh(tensor, is_fresh=is_fresh)
        amounts.add(weighed, weight)
        if id(tensor) == node.identity and not tensor.is_nested and tensor.dim():
            node.rows = tensor.size(0)
        if self._line_of is not None and (line := self._line_of(tensor)):
            node.lines = node.lines or Counter()
            node.lines[line] += int(weighed.of("host") + weighed.of("device"))

    def _sample(self, node: Node, entries: Entries) -> None:
        node.is_sampled = True
        node.kinds = Counter()
        added = entries.length - self._old_lengths.get(node.identity, entries.length)
        if added > 0:
            fresh = self._mean(node, _safely(entries.newest, min(added, _SAMPLE)), is_fresh=True)
            fresh.python += node.total.python / entries.length  # its slot in the container
            node.gained = Amounts().add(fresh, added)
            node.total.add(fresh, entries.length)
        else:
            node.total.add(self._mean(node, _safely(entries.sample, _SAMPLE), is_fresh=False), entries.length)

    def _mean(self, node: Node, sample: list[tuple[Any, ...]], *, is_fresh: bool) -> Amounts:
        total, measured, visits = Amounts(), 0, 0
        for entry in sample:
            before = total.of("host") + total.of("device")
            visits += self._measure(node, entry, total, is_fresh=is_fresh, may_be_shared=len(sample) > 1)
            if node.kinds is not None:
                kind = objects.class_name(type(entry[-1]))
                node.kinds[kind] += 1 + int(total.of("host") + total.of("device") - before)
            measured += 1
            if visits > _VISITS_A_CONTAINER:
                break
        return Amounts().add(total, 1 / max(1, measured))

    def _measure(
        self, node: Node, entry: tuple[Any, ...], total: Amounts, *, is_fresh: bool, may_be_shared: bool
    ) -> int:
        pending, visits = [(each, 1.0) for each in entry], 0
        while pending and visits < 4 * _VISITS_A_CONTAINER:
            value, weight = pending.pop()
            visits += 1
            if may_be_shared and sys.getrefcount(value) > 64:
                continue  # so many refer to it that one more entry does not keep it alive
            if id(type(value)) in objects.ATOMS:
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    total.python += (value.__sizeof__() + 15) // 16 * 16 * weight
                continue
            if (layout := self._enter(value)) is None:
                continue
            named, entries = self._open(value, layout, total, node, weight, is_fresh=is_fresh)
            pending += [(each, weight) for _, each in named]
            if entries is not None and (sample := _safely(entries.sample, 32 if weight == 1 else 6)):
                pending += [(each, weight * entries.length / len(sample)) for inner in sample for each in inner]
        return visits


def _safely(read: Callable[..., list[Any]], *args: Any) -> list[Any]:
    try:
        return read(*args)
    except RuntimeError:  # changed by another thread
        return []


def _is_worth_a_name(value: object) -> bool:
    kind = type(value)
    if id(kind) in objects.ATOMS:
        return value.__sizeof__() > 1024
    # A module has a dozen empty tables of hooks.
    return not (objects.class_name(kind) == "OrderedDict" and issubclass(kind, dict) and not dict.__len__(value))  # type: ignore[arg-type]


def _is_user_class(kind: type) -> bool:
    return objects.is_user_module(objects.class_module(kind))


def _definition(function: object) -> str | None:
    if type(function) is not types.FunctionType or not is_user_file(function.__code__.co_filename):
        return None
    code = function.__code__
    return format_location(code.co_filename, code.co_firstlineno, code.co_name)


def _sum_up(node: Node) -> None:
    for child in node.children:
        _sum_up(child)
        node.total.add(child.total)
