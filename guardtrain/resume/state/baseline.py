"""The program as training starts, and what has changed in it since."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from guardtrain.resume.state import tensors, tokens
from guardtrain.resume.state.containers import Fields, Removed
from guardtrain.resume.state.natives import RANDOM_STATE
from guardtrain.resume.state.nodes import CLASS, Nodes
from guardtrain.resume.state.tokens import NEW, Tokens
from guardtrain.resume.state.variables import Variable
from guardtrain.resume.state.walk import Visit, Walk

StartTokens = dict[str, dict[str, str]]  # by path, and then by label


class Change(NamedTuple):
    """Some fields that are to be written into a node."""

    node: Any
    fields: Fields


class Changes(NamedTuple):
    """How the program differs from its start.

    Attributes:
        changed: The fields that have changed, by their nodes.
        unchanged: The tokens of all other fields, which a new process has to make by itself.
    """

    changed: list[Change]
    unchanged: StartTokens


class Difference(NamedTuple):
    """A field that two starts have made differently.

    Attributes:
        before: Its token in the earlier start.
        now: Its token in this start, or None if this start lacks the field.
    """

    visit: Visit
    label: str
    before: str
    now: str | None


class _Entry(NamedTuple):
    """What the baseline knows of one node."""

    path: str
    is_same_node: Callable[[object], bool]
    tokens: dict[str, str]


class Baseline:
    """The path and the tokens of each node as training starts. It keeps none of the nodes alive."""

    def __init__(self, walk: Walk, nodes: Nodes) -> None:
        self._nodes = nodes
        self._entries: dict[int, _Entry] = {}
        paths = {key: visit.path for key, visit in walk.visits.items()}
        maker = Tokens(nodes, paths.get)
        trained = set(map(id, _storages_of_trained(walk)))
        for key, visit in walk.visits.items():
            # A field with no token is always saved. Trained weights are about to change, and
            # reading a large model's weights takes long.
            made = {} if key in trained else maker.of_fields(visit.fields, is_entered=visit.is_entered)
            made.pop(RANDOM_STATE, None)
            self._entries[key] = _Entry(visit.path, _recogniser(visit.node), made)

    def has(self, value: object) -> bool:
        """Tell whether the value is a node that was there at the start."""
        entry = self._entries.get(id(value))
        return entry is not None and entry.is_same_node(value)

    def paths_in(self, walk: Walk) -> dict[int, str]:
        """Return the path that each node of a later walk had at the start, by its id, if it was there."""
        return {key: self._entries[key].path for key, visit in walk.visits.items() if self.has(visit.node)}

    def changes(self, walk: Walk, always: Collection[int] = ()) -> Changes:
        """Compare a later walk with the start.

        Args:
            always: The ids of nodes that count as changed, and so are not read.
        """
        paths = self.paths_in(walk)
        maker = Tokens(self._nodes, paths.get)
        changes = Changes([], {})
        for key, visit in walk.visits.items():
            if key not in paths:
                # A new node is saved with the field that leads to it. But no field leads to a global variable.
                if type(visit.node) is Variable:
                    changes.changed.append(Change(visit.node, visit.fields))
                continue
            before = {} if key in always else self._entries[key].tokens
            compared = {label: value for label, value in visit.fields.items() if label in before}
            now = maker.of_fields(compared, is_entered=visit.is_entered)
            same = {label: token for label, token in now.items() if token != NEW and token == before[label]}
            fields = {label: value for label, value in visit.fields.items() if label not in same}
            fields.update({label: Removed for label in before if label not in visit.fields})
            if fields:
                changes.changed.append(Change(visit.node, fields))
            if same:
                changes.unchanged[paths[key]] = same
        return changes

    def differences(self, walk: Walk, earlier: StartTokens) -> Iterator[Difference]:
        """Yield each field in which this start differs from an earlier one.

        Args:
            walk: The walk from which this baseline was made.
            earlier: The tokens of the fields that the earlier fit had not changed.
        """
        for key, visit in walk.visits.items():
            own = self._entries[key].tokens
            for label, before in earlier.get(visit.path, {}).items():
                now = own.get(label)
                if now is None and label == tensors.BYTES:
                    continue  # This start trains these weights, so it has not read them.
                if now is None or not tokens.is_same(before, now):
                    yield Difference(visit, label, before, now)


def _recogniser(node: object) -> Callable[[object], bool]:
    """Return a test of whether an object with this node's id is still the node.

    A list or a dict cannot be referred to weakly. If a new one has taken its id, then nothing refers to the old one
    any more, and it does no harm to take the one for the other.
    """
    with contextlib.suppress(TypeError):
        reference = weakref.ref(node)
        return lambda found: reference() is found
    kind = type(node)
    return lambda found: type(found) is kind


def _storages_of_trained(walk: Walk) -> Iterator[object]:
    for visit in walk:
        is_trained = visit.fields.get(CLASS) is torch.nn.Parameter and visit.fields[tensors.REQUIRES_GRAD]
        if is_trained and (storage := tensors.storage_in(visit.fields)) is not None:
            yield storage
