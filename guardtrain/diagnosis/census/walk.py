"""Taking a census: a walk over what the program holds, within a budget of objects."""

import contextlib
import gc
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census import classes, objects
from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.diagnosis.census.classes import Layout
from guardtrain.diagnosis.census.nodes import Node, Root, Scope, leads_to
from guardtrain.diagnosis.census.objects import Entries
from guardtrain.diagnosis.census.tensors import TensorScale
from guardtrain.policy.findings import HolderPath

CENSUS_NODES_A_TIER = 40_000  # so that a huge first root cannot starve the later ones
CENSUS_NODES = 200_000  # a few seconds of naming objects
CENSUS_VISITS = 600_000  # a few seconds of sampling containers
CENSUS_VISITS_A_CONTAINER = 5_000  # then the entries measured so far stand for the rest
CENSUS_VISITS_AN_ENTRY = 20_000  # one entry may lead to the whole program
CENSUS_VISITS_A_CHAIN = 150_000  # half a second; a linked list cannot be sampled
CENSUS_DEPTH = 12  # anything deeper is a linked list, most likely
CENSUS_INNER_SAMPLES = (32, 6)  # entries of a container within an entry, and of one that is itself a sample
CENSUS_NAMED_ENTRIES = 48  # a container up to this long has a path for each entry
CENSUS_NAMED_FAN = 256  # unless it lies within containers that multiply to more than this
CENSUS_NAMED_ATOM_BYTES = 1024  # a smaller string or number is not worth a path
CENSUS_SHARED_REFERENCES = 64  # so many refer to such an object that one more entry does not keep it alive
THOROUGH_CONTAINERS = 4  # the longest, which share those entries
THOROUGH_VISITS_AN_ENTRY = 16  # a record of a few fields
THOROUGH_REACH = 64  # times the sample: a longer dict is not gone through, since that touches every entry


class Census:
    """Walks from the roots, tier by tier, so that each object gets the shortest path of the best tier that has it.

    Args:
        barred: Objects that are not entered, unless as a root.
        first_node: See `TensorScale`.
        exempt: See `TensorScale`.
        previous: The census to be compared with, so that new entries are the ones measured.
        thorough_entries: How many entries may be measured besides, in the program's containers that are no longer.
        along: If given, only these paths are followed, and all that lies below their ends.

    Attributes:
        objects: What it met, by id. It keeps them alive, so whoever takes the census has to `let_go` within the step.
    """

    def __init__(
        self,
        tiers: Iterable[list[Root]],
        barred: Iterable[Any],
        *,
        first_node: int,
        exempt: set[int],
        previous: "Census | None" = None,
        thorough_entries: int = 0,
        along: Sequence[HolderPath] = (),
    ) -> None:
        self.root = Node("", "", 0)
        self.objects: dict[int, Any] = {}
        self.lengths: dict[int, int] = {}
        self.first_node = first_node
        scale = TensorScale(first_node, exempt, previous.large_shared if previous else set())
        with internals.without_torch_function(), _collector_paused():
            walk = _Walk(self, scale, previous.lengths if previous else {}, thorough_entries)
            walk.run(tiers, barred, along)
        self.large_shared: set[tuple[int, int]] = scale.large_shared
        self.graphs_are_short = scale.is_short

    def let_go(self) -> "Census":
        self.objects.clear()
        return self


class _Walk:
    def __init__(self, census: Census, scale: TensorScale, old_lengths: dict[int, int], thorough_entries: int) -> None:
        self._census, self._scale, self._old_lengths, self._thorough_entries = (
            census,
            scale,
            old_lengths,
            thorough_entries,
        )
        self._seen = census.objects  # holds the objects, so that no id is reused during the walk
        self._layouts: dict[int, Layout] = {}
        self._classes: list[Root] = []
        self._to_sample: list[tuple[Node, Entries]] = []
        self._ways: dict[int, list[tuple[str, ...]]] = {}  # what is left of the paths, for each node that is on one
        self._nodes_left, self._visits_left = CENSUS_NODES, CENSUS_VISITS

    def run(self, tiers: Iterable[list[Root]], barred: Iterable[Any], along: Sequence[HolderPath]) -> None:
        if along:
            self._ways[id(self._census.root)] = [each.parts for each in along]
        self._seen.update((id(each), each) for each in barred)
        bars = set(self._seen)
        programs: list[tuple[Node, Entries]] = []
        for roots in tiers:
            for identity in bars & {id(root.value) for root in roots}:
                bars.remove(identity)
                del self._seen[identity]
            self._name_all(roots)
            while self._classes:
                met, self._classes = self._classes, []
                self._name_all(met)
            if self._thorough_entries and roots and roots[0].kind != "library":
                programs = self._to_sample[:]
        thorough = self._share_out(programs)
        # Sampling comes last, so that an entry does not claim an object that has a name of its own.
        self._to_sample.sort(key=lambda each: each[1].length == self._old_lengths.get(each[0].identity))
        for node, entries in self._to_sample:
            if self._visits_left > 0:
                self._sample(node, entries, thorough.get(node.identity))
            else:
                node.is_cut = True
        _sum_up(self._census.root)

    def _share_out(self, containers: list[tuple[Node, Entries]]) -> dict[int, int]:
        """How many entries to measure in each long container. A usual sample would miss a few that get heavier."""
        lengths = {node.identity: each.length for node, each in containers if each.length > thresholds.CENSUS_SAMPLE}
        longest = sorted(lengths, key=lambda identity: -lengths[identity])[:THOROUGH_CONTAINERS]
        # One that is measured in full within its even share takes nothing from the others.
        sampled = sum(lengths[identity] * len(longest) > self._thorough_entries for identity in longest)
        return dict.fromkeys(longest, self._thorough_entries // max(1, sampled))

    def _name_all(self, roots: list[Root]) -> None:
        top = self._census.root
        queue: deque[tuple[Node, str | Root, Any, int, int]] = deque((top, root, root.value, 0, 1) for root in roots)
        last = max(0, self._nodes_left - CENSUS_NODES_A_TIER)
        while queue and self._nodes_left > last:
            parent, name, value, depth, fan = queue.popleft()
            label, ways = name if isinstance(name, str) else name.label, self._ways.get(id(parent))
            if ways is not None and label and not (ways := [way[1:] for way in ways if leads_to(way[0], label)]):
                self._seen[id(value)] = value  # or a holder that refers to it would be charged with it
                continue
            layout = self._enter(value)
            if layout is None:
                continue
            self._nodes_left -= 1
            node = Node(label, layout.name, id(value), layout.home)
            if ways is not None and all(ways):
                self._ways[id(node)] = ways
            node.is_metric, node.root = layout.is_metric, None if isinstance(name, str) else name._replace(value=None)
            parent.children.append(node)
            if depth >= CENSUS_DEPTH:
                del self._seen[id(value)]
                node.is_link = node.kind == parent.kind
                self._to_sample.append((node, Entries([value], list, 1)))
                continue
            named, entries = self._open(value, layout, node.total, node, 1.0, is_fresh=False)
            if entries is not None:
                node.length, node.bound = entries.length, entries.bound
                self._census.lengths[node.identity] = entries.length
                fan *= max(1, entries.length)
                is_small = entries.length <= CENSUS_NAMED_ENTRIES and fan <= CENSUS_NAMED_FAN
                if entries.has_labels and is_small:
                    named += _safely(entries.labelled)
                else:
                    self._to_sample.append((node, entries))
            _note_source(node, value, layout)
            queue.extend((node, label, each, depth + 1, fan) for label, each in named if _is_worth_a_name(each))
        for parent, _, value, _, _ in queue:
            parent.is_cut |= id(value) not in self._seen

    def _enter(self, value: Any) -> Layout | None:
        """The object's layout, if it is new to the walk and may belong to the program."""
        if id(value) in self._seen:
            return None
        kind = type(value)
        layout = self._layouts.get(id(kind))
        if layout is None:
            layout = self._layouts[id(kind)] = Layout.of(kind)
            users = filter(_is_user_class, layout.ancestors)
            self._classes += [Root("class", classes.class_name(each), each) for each in users]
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
                amounts.add(self._scale.weigh(value, is_fresh=is_fresh), weight)
                if id(value) == node.identity and not value.is_nested and value.dim():
                    node.rows = value.size(0)
                return [], None
            amounts.python += objects.own_bytes(value, layout) * weight
            amounts.descriptors += objects.holds_descriptor(value, layout) * weight
            amounts.threads += objects.is_running_thread(value, layout) * weight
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

    def _sample(self, node: Node, entries: Entries, thorough_size: int | None) -> None:
        node.is_sampled = True
        node.kinds, size = Counter(), thresholds.CENSUS_SAMPLE
        added = entries.length - self._old_lengths.get(node.identity, entries.length)
        if added > 0:
            fresh = self._mean(node, _safely(entries.newest, min(added, size)), is_fresh=True)
            fresh.python += node.total.python / entries.length  # its slot in the container
            node.gained = Amounts().add(fresh, added)
            if self._thorough_entries and (older := entries.length - added):
                node.is_thorough = True
                sample = _safely(entries.sample, size)[min(added, size * added // entries.length + 1) :]
                node.total.add(node.gained).add(self._mean(node, sample, is_fresh=False), older)
            else:
                node.total.add(fresh, entries.length)
        elif thorough_size:
            node.is_thorough = True
            sample = _safely(entries.sample, thorough_size, THOROUGH_REACH * thorough_size)
            visits = THOROUGH_VISITS_AN_ENTRY * thorough_size
            node.total.add(self._mean(node, sample, is_fresh=False, most_visits=visits), entries.length)
        else:
            node.total.add(self._mean(node, _safely(entries.sample, size), is_fresh=False), entries.length)

    def _mean(self, node: Node, sample: list[tuple[Any, ...]], *, is_fresh: bool, most_visits: int = 0) -> Amounts:
        total, measured, visits = Amounts(), 0, 0
        for entry in sample:
            before = total.host + total.device
            visits += self._measure(node, entry, total, is_fresh=is_fresh, may_be_shared=len(sample) > 1)
            if node.kinds is not None:
                kind = classes.class_name(type(entry[-1]))
                node.kinds[kind] += 1 + int(total.host + total.device - before)
            measured += 1
            if visits > (most_visits or CENSUS_VISITS_A_CONTAINER):
                break
        self._visits_left -= visits
        return Amounts().add(total, 1 / max(1, measured))

    def _measure(
        self, node: Node, entry: tuple[Any, ...], total: Amounts, *, is_fresh: bool, may_be_shared: bool
    ) -> int:
        pending, visits = [(each, 1.0) for each in entry], 0
        most_visits = CENSUS_VISITS_A_CHAIN if node.is_link else CENSUS_VISITS_AN_ENTRY
        while pending and visits < most_visits:
            value, weight = pending.pop()
            visits += 1
            if may_be_shared and sys.getrefcount(value) > CENSUS_SHARED_REFERENCES:
                continue
            if id(type(value)) in objects.ATOMS:
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    total.python += (value.__sizeof__() + 15) // 16 * 16 * weight
                continue
            if (layout := self._enter(value)) is None:
                continue
            named, entries = self._open(value, layout, total, node, weight, is_fresh=is_fresh)
            pending += [(each, weight) for _, each in named]
            size = CENSUS_INNER_SAMPLES[weight != 1]
            if entries is not None and (sample := _safely(entries.sample, size)):
                pending += [(each, weight * entries.length / len(sample)) for inner in sample for each in inner]
        return visits


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A walk makes enough objects to set off full collections, which would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _safely(read: Callable[..., list[Any]], *args: Any) -> list[Any]:
    try:
        return read(*args)
    except RuntimeError:  # changed by another thread
        return []


def _is_worth_a_name(value: object) -> bool:
    kind = type(value)
    if id(kind) in objects.ATOMS:
        return value.__sizeof__() > CENSUS_NAMED_ATOM_BYTES
    # A module has a dozen empty tables of hooks.
    return not (classes.class_name(kind) == "OrderedDict" and issubclass(kind, dict) and not dict.__len__(value))  # type: ignore[arg-type]


def _is_user_class(kind: type) -> bool:
    return classes.is_user_module(classes.class_module(kind))


def _note_source(node: Node, value: Any, layout: Layout) -> None:
    """Keep what it takes to find the object's attributes or variables in the user's source."""
    is_class = issubclass(layout.kind, type)
    if layout.is_users or is_class:
        bases = classes.ancestors(value) if is_class else layout.ancestors
        node.classes = tuple((classes.class_module(each), classes.class_name(each)) for each in bases)
        node.own_name = node.classes[0][1]
    elif layout.kind in (types.FunctionType, types.GeneratorType):
        code = value.__code__ if layout.kind is types.FunctionType else value.gi_code
        node.variables = Scope(code.co_filename, code.co_firstlineno)
        node.own_name = value.__qualname__.replace(".<locals>", "") if is_user_file(code.co_filename) else None


def _sum_up(node: Node) -> None:
    node.is_short = node.is_cut
    for child in node.children:
        _sum_up(child)
        node.total.add(child.total)
        node.is_short |= child.is_short
