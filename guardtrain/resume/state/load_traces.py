"""Undoing what a loader's `load_state_dict` has left in it, once the pass that needed it is over.

A loader may note that it was restored, and clear that only when it is read past its last batch. Lightning never reads
a loader with a length so far. Its next epoch would then be empty, as it is with litdata.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from guardtrain.resume.state.containers import Removed
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.nodes import Nodes
from guardtrain.resume.state.tokens import Tokens
from guardtrain.resume.state.walk import Walk

Trace = tuple[Any, str, Any]  # a node, an attribute's label, and the value that it had before the load


class LoadTraces:
    """The attributes that a load has set, with the values that an uninterrupted pass has there."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._content_of = Tokens(nodes, lambda key: None).of_content
        self._traces: list[tuple[Trace, str]] = []  # with a digest of what the load has set

    @contextlib.contextmanager
    def loading(self, loaders: Walk, earlier: list[Trace]) -> Iterator[None]:
        """Note which attributes of the loaders are set within this context.

        Args:
            earlier: What was `pending` from an earlier load in the same pass.
        """
        before = Memento(loaders, self._nodes)
        yield
        changed = [(node, label, value) for node, fields in before.changes() for label, value in fields.items()]
        # The earlier traces come last, since they have the values from before any load.
        traces = {(id(node), label): (node, label, value) for node, label, value in changed + earlier}
        self._traces = []
        for node, label, value in traces.values():
            if not label.startswith("."):
                continue
            loaded = self._digest_now(node, label)
            if loaded != self._content_of(value):
                self._traces.append(((node, label, value), loaded))

    def pending(self) -> list[Trace]:
        """List the attributes that still have the value which the load gave them."""
        return [
            (node, label, value)
            for (node, label, value), loaded in self._traces
            if self._digest_now(node, label) == loaded
        ]

    def undo(self) -> None:
        """Give each pending attribute the value that it had before the load."""
        for node, label, value in self.pending():
            self._nodes.write(node, {label: value})
        self._traces = []

    def _digest_now(self, node: object, label: str) -> str:
        return self._content_of(self._nodes.read(node).get(label, Removed))
