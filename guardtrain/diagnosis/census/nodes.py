"""The tree of a census. It keeps names and numbers, and no object."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.policy.findings import RootKind

_INDEX = re.compile(r"\[\d+\]")


def with_any_index(label: str) -> str:
    """Return the label with ``[*]`` for each index, so that it stands for all the layers of a stack."""
    return _INDEX.sub("[*]", label)


def leads_to(hop: str, label: str) -> bool:
    """Tell whether a hop of a holder's path names the child with that label."""
    return hop == label or hop == with_any_index(label)


class VariableScope(NamedTuple):
    """The place where variables live: the function that starts at `line`, or the file's globals if that is 0."""

    filename: str
    line: int = 0

    @property
    def is_global(self) -> bool:
        return not self.line


class Root(NamedTuple):
    """An object from which a census starts, with its scope if it is a variable."""

    kind: RootKind
    label: str
    value: Any
    scope: VariableScope | None = None


@dataclass(slots=True)
class Node:
    """One object that has a path.

    Attributes:
        label: The hop from its parent, such as ``.outputs``. It is empty if the reference has no name.
        kind: The name of its class.
        identity: Its id.
        home: The module of its class.
        length: Its number of entries, if it is a container.
        rows: Its first dimension, if it is a tensor.
        bound: The length that its type allows, as a deque's ``maxlen`` does.
        total: What it and its children hold. This is an estimate if `is_sampled`.
        is_thorough: Whether the estimate is from so many entries that a few heavy ones show.
        is_link: Whether it is where naming stopped in a chain of its kind, such as a linked list or a traceback.
        gained: If it is sampled and longer than in the census before, what its new entries hold.
        kinds: The bytes of its unnamed contents, by type.
        own_name: Its class's name or its function's, if the user wrote that.
        classes: The module and name of its class and the bases, if that is the user's; or its own, if it is a class.
        variables: If it is a function or a generator, the scope of the variables among its children.
        root: If it is a root, that root without its object.
        is_cut: Whether the budget ran out before all of its children or entries were visited.
        is_short: Whether it or anything below it is cut, so that `total` is too low.
    """

    label: str
    kind: str
    identity: int
    home: str = ""
    total: Amounts = field(default_factory=Amounts)
    children: list["Node"] = field(default_factory=list)
    length: int | None = None
    rows: int | None = None
    bound: int | None = None
    is_sampled: bool = False
    is_thorough: bool = False
    is_link: bool = False
    is_metric: bool = False
    gained: Amounts | None = None
    kinds: Counter[str] | None = None
    own_name: str | None = None
    classes: tuple[tuple[str, str], ...] = ()
    variables: VariableScope | None = None
    root: Root | None = None
    is_cut: bool = False
    is_short: bool = False
