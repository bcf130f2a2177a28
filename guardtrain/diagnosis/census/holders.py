"""Comparing two censuses: which paths hold more than they did."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.diagnosis.census.nodes import Node, Scope, leads_to, with_any_index
from guardtrain.diagnosis.census.walk import Census
from guardtrain.policy.findings import HolderPath
from guardtrain.sensing.resources.spec import ResourceSpec

SIBLING_SHARE = 1 / 10  # of the largest of holders that differ only in an index; a smaller one does not count
SPREAD_SHARE = 1 / 4  # if no entry has this much of a container's gain, the container is the holder
SPREAD_NEW_NAMES = 8  # an object that gains more attributes than this is used as a container
SAMPLING_ERROR_SHARE = 0.05  # of a sampled container's size; a smaller change with no new entry is noise
LARGEST_CHILD_SHARE = 1 / 5  # of its parent, for a child to be listed in its place among the largest holders
LARGEST_HOLDER_SHARE = 1 / 100  # of all that is held; a smaller holder is not listed

_MODULE_CONTAINERS = ("ModuleDict", "ModuleList", "Sequential", "ParameterDict", "ParameterList")
_VARIABLES = (".__closure__.", ".__defaults__.")


@dataclass(frozen=True)
class _Place:
    """A path, and where its last name lives: as an attribute of `owner`, or as a variable in `scope`."""

    path: HolderPath
    owner: Node
    scope: Scope | None
    trail: tuple[Node, ...] = ()

    @classmethod
    def of_root(cls, top: Node, node: Node) -> "_Place":
        assert node.root is not None
        return cls(HolderPath(node.root.kind, (node.label,)), top, node.root.scope)

    def below(self, parent: Node, child: Node) -> "_Place":
        path = replace(self.path, parts=(*self.path.parts, child.label)) if child.label else self.path
        if parent.own_name and self.trail and path.root_kind in ("trainer", "library"):
            path = replace(path, shortcut=(len(self.path.parts), parent.own_name))
        trail = (*self.trail, parent)
        if not child.label.startswith("."):
            return _Place(path, self.owner, self.scope, trail)
        is_variable = parent.kind == "generator" or child.label.startswith(_VARIABLES)
        return _Place(path, parent, parent.variables if is_variable else None, trail)


@dataclass(eq=False)
class Holder:
    """One path that holds more than it did.

    Attributes:
        owner: The object that has it as an attribute.
        scope: Where it lives, if it is a variable instead.
        trail: The objects on the way to it, from its root on.
        total: What it holds. Like `gained`, that includes the holders that differ from it only in an index.
        added: How many entries or submodules it gained; 0 if it is no container, or grew inside its entries.
    """

    path: HolderPath
    node: Node
    owner: Node
    scope: Scope | None
    trail: tuple[Node, ...]
    gained: Amounts
    total: Amounts
    added: int = 0
    kinds: Counter[str] = field(default_factory=Counter)


def find_holders(before: Census, after: Census, resource: ResourceSpec) -> list[Holder]:
    """What grew, most first. Holders that differ only in an index, as in a stack of layers, count as one."""
    groups: dict[HolderPath, list[Holder]] = {}
    for holder in _Comparison(before, after, resource).gain(before.root, after.root, None)[1]:
        pattern = replace(holder.path, parts=tuple(map(with_any_index, holder.path.parts)))
        groups.setdefault(pattern, []).append(holder)
    merged = []
    for pattern, group in groups.items():
        first, *rest = sorted(group, key=lambda holder: -holder.gained.of(resource))
        least = SIBLING_SHARE * first.gained.of(resource)
        for other in [each for each in rest if each.gained.of(resource) >= least]:
            first.path = pattern
            first.gained.add(other.gained)
            first.total.add(other.total)
        merged.append(first)
    return sorted(merged, key=lambda holder: -holder.gained.of(resource))


def largest(census: Census, resource: ResourceSpec, count: int = 5) -> list[tuple[HolderPath, float]]:
    """The paths that hold most, each followed down for as long as one child has most of its bytes."""
    found = []
    pending = [(_Place.of_root(census.root, child), child) for child in census.root.children]
    least = max(LARGEST_HOLDER_SHARE * census.root.total.of(resource), 1)
    while pending:
        place, node = pending.pop()
        size = node.total.of(resource)
        enough = max(LARGEST_CHILD_SHARE * size, least)
        heavy = [child for child in node.children if child.total.of(resource) >= enough]
        if heavy and (node.length is None or len(heavy) == 1):
            pending += [(place.below(node, child), child) for child in heavy]
        elif size >= least:
            found.append((place.path, size))
    return sorted(found, key=lambda each: -each[1])[:count]


def held_at(census: Census, path: HolderPath, resource: ResourceSpec) -> float | None:
    amounts = amounts_at(census, path)
    return None if amounts is None else amounts.of(resource)


def amounts_at(census: Census, path: HolderPath) -> Amounts | None:
    """What is held at `path`, or None if the census ran out of budget on the way there or below it."""

    def reach(node: Node, parts: tuple[str, ...]) -> Iterator[Node | None]:
        if not parts:
            yield None if node.is_short else node
            return
        children = [each for each in node.children if leads_to(parts[0], each.label)]
        for child in children:
            yield from reach(child, parts[1:])
        for child in (each for each in node.children if not each.label):
            yield from reach(child, parts)
        if node.is_cut and not children:
            yield None

    nodes = list(reach(census.root, path.parts))
    return reduce(Amounts.add, (node.total for node in nodes if node), Amounts()) if all(nodes) else None


class _Comparison:
    """Where a census ran out of budget, only what both of them saw is compared."""

    def __init__(self, before: Census, after: Census, resource: ResourceSpec) -> None:
        self._resource, self._after_is_short = resource, after.root.is_short
        # What one of them did not reach by its usual path may have turned up by another.
        is_either_short = before.root.is_short or after.root.is_short
        self._named_before = {node.identity for node in _descend(before.root)} if is_either_short else set()

    def gain(self, before: Node | None, after: Node, place: _Place | None) -> tuple[Amounts, list[Holder]]:
        """What a node has gained, and the holders that account for it: itself, or some below it."""
        gained = after.total.minus(before.total if before else Amounts())
        inner: list[Holder] = []
        if after.gained is not None:
            is_weighed = after.is_thorough and self._is_comparable(before, after)
            # Its old entries may get heavier too, as a hook does that keeps each output.
            if not is_weighed or thresholds.MOST_SHARE * gained.of(self._resource) < after.gained.of(self._resource):
                gained = Amounts().add(after.gained)
        elif not self._is_comparable(before, after):
            return Amounts(), []
        elif before is not None and before.identity == after.identity:
            inner = self._compare_children(before, after, place, gained)
        holder = self._as_holder(before, after, place, gained, inner) if place else None
        if holder is None:
            return gained, inner
        is_noise = gained.of(self._resource) < SAMPLING_ERROR_SHARE * after.total.of(self._resource)
        is_rough = after.is_sampled and not after.is_thorough
        return (Amounts(), []) if is_rough and not holder.added and is_noise else (gained, [holder])

    def _is_comparable(self, before: Node | None, after: Node) -> bool:
        if before is None:
            return after.identity not in self._named_before
        if after.is_sampled:  # its entries are charged with whatever the walk left without a name
            return not (self._after_is_short or before.is_short)
        return before.identity == after.identity or not (before.is_short or after.is_short)

    def _compare_children(self, before: Node, after: Node, place: _Place | None, gained: Amounts) -> list[Holder]:
        """Correct `gained` by what is known of each child, and return the holders among them."""
        inner: list[Holder] = []
        for match, child in _pair_up(before.children, after.children):
            if match is None and before.is_cut:
                gained.add(child.total, -1.0)
            elif match is not None and match.total == child.total:  # most of any program
                continue
            elif match is not None or (after.length is None and after.kind not in _MODULE_CONTAINERS):
                below = place.below(after, child) if place else _Place.of_root(after, child)
                its_gain, holders = self.gain(match, child, below)
                # A sampled child knows its gain better than the difference of two estimates does.
                gained.add(its_gain).add(child.total.minus(match.total if match else Amounts()), -1.0)
                inner += holders
        if after.is_cut:
            labels = {child.label for child in after.children}
            for child in (each for each in before.children if each.label not in labels):
                gained.add(child.total)
        return inner

    def _as_holder(
        self, before: Node | None, after: Node, place: _Place, gained: Amounts, inner: list[Holder]
    ) -> Holder | None:
        """The node as a holder, unless the holders below it account for its gain."""
        size, sizes = gained.of(self._resource), [holder.gained.of(self._resource) for holder in inner]
        new_names = len(after.children) - len(before.children) if before and not before.is_cut else 0
        is_container = after.length is not None or new_names > (
            0 if after.kind in _MODULE_CONTAINERS else SPREAD_NEW_NAMES
        )
        is_spread = is_container and max(sizes, default=0) < SPREAD_SHARE * size
        if size <= 0 or not (after.is_metric or is_spread or sum(sizes) < thresholds.MOST_SHARE * size):
            return None
        added = (after.length or 0) - ((before.length or 0) if before else 0)
        if after.is_metric:
            added = max((each.added for each in inner), default=0)
        elif after.length is None and is_container:
            added = new_names
        amounts = Amounts().add(gained), Amounts().add(after.total)
        holder = Holder(place.path, after, place.owner, place.scope, place.trail, *amounts, max(0, added))
        holder.kinds.update(after.kinds or {})
        if not after.is_sampled and after.length:
            holder.kinds.update({child.kind: 1 for child in after.children[-1:]})
        return holder


def _pair_up(before: list[Node], after: list[Node]) -> Iterator[tuple[Node | None, Node]]:
    """Yield each later node with its earlier self, or with the one that it replaced, or with None if it is new.

    A label may repeat: roots of different tiers may share one, and so do keys that are not shown. Such nodes are
    told apart by their identity, and those that were replaced by their order.
    """
    same = {(node.label, node.identity): node for node in before}
    remaining = {(node.label, node.identity) for node in after}
    replaced: dict[str, deque[Node]] = defaultdict(deque)
    for node in before:
        if (node.label, node.identity) not in remaining:
            replaced[node.label].append(node)
    for node in after:
        match = same.get((node.label, node.identity))
        if match is None and replaced.get(node.label):
            match = replaced[node.label].popleft()
        yield match, node


def _descend(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _descend(child)
