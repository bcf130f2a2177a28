"""Comparing two censuses: which paths hold more than they did."""

import re
from collections import Counter
from dataclasses import dataclass, field

from guardtrain.diagnosis.amounts import Amounts, Resource
from guardtrain.diagnosis.census import Census, Node

_INDEX = re.compile(r"\[\d+\]")


@dataclass(eq=False)
class Holder:
    """One path that holds more than it did.

    Attributes:
        owner: The object that has it as an attribute.
        added: How many entries it gained; 0 if it is no container, or grew inside its entries.
    """

    path: str
    node: Node
    owner: Node
    gained: Amounts
    added: int = 0
    is_metric: bool = False
    kinds: Counter[str] = field(default_factory=Counter)
    lines: Counter[str] = field(default_factory=Counter)


def find_holders(before: Census, after: Census, resource: Resource) -> list[Holder]:
    """What grew, most first. Holders that differ only in an index, as in a stack of layers, count as one."""
    groups: dict[str, list[Holder]] = {}
    for holder in _compare(before.root, after.root, "", after.root, resource)[1]:
        groups.setdefault(_INDEX.sub("[*]", holder.path), []).append(holder)
    merged = []
    for pattern, group in groups.items():
        first, *rest = sorted(group, key=lambda holder: -holder.gained.of(resource))
        for other in [each for each in rest if each.gained.of(resource) >= first.gained.of(resource) / 10]:
            first.path = pattern
            first.gained.add(other.gained)
            first.lines += other.lines
        merged.append(first)
    return sorted(merged, key=lambda holder: -holder.gained.of(resource))


def largest(census: Census, resource: Resource, count: int = 5) -> list[tuple[str, float]]:
    """The paths that hold most, each followed down for as long as one child has most of its bytes."""
    found = []
    pending = [(child.label, child) for child in census.root.children]
    whole = census.root.total.of(resource)
    while pending:
        path, node = pending.pop()
        size = node.total.of(resource)
        heavy = [child for child in node.children if child.total.of(resource) >= max(size / 5, whole / 100, 1)]
        if heavy and (node.length is None or len(heavy) == 1):
            pending += [(path + child.label, child) for child in heavy]
        elif size >= max(whole / 100, 1):
            found.append((path, size))
    return sorted(found, key=lambda each: -each[1])[:count]


def held_at(node: Node, path: str, resource: Resource) -> float:
    """What is held at `path`, below `node`."""
    if not path:
        return node.total.of(resource)
    return sum(
        held_at(child, path.removeprefix(label), resource)
        for child in node.children
        for label in {child.label, _INDEX.sub("[*]", child.label)}
        if path.startswith(label)
    )


def _compare(
    before: Node | None, after: Node, path: str, owner: Node, resource: Resource
) -> tuple[Amounts, list[Holder]]:
    """What a node has gained, and the holders that account for it: itself, or some below it."""
    gained = after.total.minus(before.total if before else Amounts())
    inner: list[Holder] = []
    if after.gained is not None:
        gained = Amounts().add(after.gained)
    elif before is not None and before.identity == after.identity:
        # Roots of a later tier may repeat a label.
        same = {(child.label, child.identity): child for child in before.children}
        by_label = {child.label: child for child in before.children}
        for child in after.children:
            match = same.get((child.label, child.identity)) or by_label.get(child.label)
            if match is not None or after.length is None:
                its_gain, holders = _compare(
                    match, child, path + child.label, owner if after.length else after, resource
                )
                # A sampled child knows its gain better than the difference of two estimates does.
                gained.add(its_gain).add(child.total.minus(match.total if match else Amounts()), -1.0)
                inner += holders
    added = (after.length or 0) - ((before.length or 0) if before else 0)
    size, sizes = gained.of(resource), [holder.gained.of(resource) for holder in inner]
    has_many_new_names = before is not None and len(after.children) - len(before.children) > 8
    is_spread = (after.length is not None or has_many_new_names) and max(sizes, default=0) < 0.25 * size
    is_whole = after.is_metric or is_spread or sum(sizes) < 0.5 * size
    if not path or not is_whole or size <= 0:
        return gained, inner
    if after.is_sampled and added <= 0 and size < 0.05 * after.total.of(resource):
        return Amounts(), []  # sampling noise
    if after.is_metric:
        added = max((each.added for each in inner), default=0)
    holder = Holder(path, after, owner, Amounts().add(gained), max(0, added), after.is_metric)
    _collect(after, holder)
    if not after.is_sampled and after.length:
        holder.kinds.update({child.kind: 1 for child in after.children[-1:]})
    return gained, [holder]


def _collect(node: Node, holder: Holder) -> None:
    if node is holder.node:
        holder.kinds.update(node.kinds or {})
    holder.lines.update(node.lines or {})
    for child in node.children:
        _collect(child, holder)
