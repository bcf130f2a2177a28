"""Comparing two censuses: which paths hold more than they did."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from guardtrain.diagnosis.amounts import Amounts, Resource
from guardtrain.diagnosis.census import Census, Node

_INDEX = re.compile(r"\[\d+\]")


@dataclass
class Holder:
    """Attributes:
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
    merged: dict[str, Holder] = {}
    for holder in _grown(before.root, after.root, "", after.root, resource):
        pattern = _INDEX.sub("[*]", holder.path)
        first = merged.setdefault(pattern, holder)
        if first is holder:
            continue
        mine, theirs = holder.gained.of(resource), first.gained.of(resource)
        if mine > 10 * theirs:
            merged[pattern] = holder
        elif theirs <= 10 * mine:
            first.path = pattern
            first.gained.add(holder.gained)
            first.lines += holder.lines
    return sorted(merged.values(), key=lambda holder: -holder.gained.of(resource))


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


def _grown(before: Node | None, after: Node, path: str, owner: Node, resource: Resource) -> Iterator[Holder]:
    gained = after.gained or after.total.minus(before.total if before else Amounts())
    added = (after.length or 0) - ((before.length or 0) if before else 0)
    inner: list[Holder] = []
    if before is not None and before.identity == after.identity:
        # Roots of a later tier may repeat a label.
        earlier = {(child.label, child.identity): child for child in before.children}
        by_label = {child.label: child for child in before.children}
        child_owner = after if after.length is None else owner
        for child in after.children:
            match = earlier.get((child.label, child.identity)) or by_label.get(child.label)
            if match is not None or after.length is None:
                inner += _grown(match, child, path + child.label, child_owner, resource)
    size, inner_size = gained.of(resource), sum(holder.gained.of(resource) for holder in inner)
    has_many_new_names = before is not None and len(after.children) - len(before.children) > 8 and after.length is None
    largest_inner = max((holder.gained.of(resource) for holder in inner), default=0)
    is_spread = (after.length is not None or has_many_new_names) and largest_inner < 0.25 * size
    is_whole = after.is_metric or is_spread or inner_size < 0.5 * size or (after.is_sampled and added > 0)
    if not path or not is_whole or (size <= 0 and gained.opaque <= 0):
        yield from inner
    elif added > 0 or not after.is_sampled or size >= 0.05 * after.total.of(resource):  # else it is sampling noise
        holder = Holder(path, after, owner, Amounts().add(gained), max(0, added), after.is_metric)
        if inner and after.is_metric:
            holder.gained, holder.added = Amounts(), max(each.added for each in inner)
            for each in inner:
                holder.gained.add(each.gained)
        _collect(after, holder)
        if not after.is_sampled and after.length:
            holder.kinds.update({child.kind: 1 for child in after.children[-1:]})
        yield holder


def _collect(node: Node, holder: Holder) -> None:
    if node is holder.node:
        holder.kinds.update(node.kinds or {})
    holder.lines.update(node.lines or {})
    for child in node.children:
        _collect(child, holder)
