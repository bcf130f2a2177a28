"""Finding the nodes that can be reached from some roots, and naming each by its path."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import Dataset, Sampler

from guardtrain.resume.state import kinds
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import MOST_ENTERED, Fields, Items
from guardtrain.resume.state.nodes import VALUE, Nodes, PickledState
from guardtrain.resume.state.tensors import OpaqueValues
from guardtrain.resume.state.variables import Variable, Variables

_MOST_NODES = 200_000  # From there on, every container of data is taken as one value, which keeps a walk fast.
_MODULE_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_INTERNAL_STEPS = re.compile(r"<(data|value|bytes|class|view|random state|pickle|items|keys)>(#\d+)?|#\d+$")
# A walk adds primes to a path that is taken. A dict's key is matched as a whole, since its quotes have to stay.
_KEY_OR_PRIMES = re.compile(r"""(\[(['"])(?:\\.|(?!\2).)*\2\])|'+(?=[.\[<#]|$)""")
_NOT_WALKED = (Buffer, PickledState, OpaqueValues)  # These fields hold no node.


class Visit(NamedTuple):
    """A node, as a walk has found it.

    Attributes:
        is_data: Whether it was reached through a dataset or a sampler.
        is_entered: Whether the members of its `Items`, if it has any, were visited too.
    """

    node: Any
    path: str
    fields: Fields
    is_data: bool
    is_entered: bool


class Walk:
    """One walk through the graph, which is made as this object is. Drop it soon: it keeps all that it found alive.

    The walk is breadth-first, and finishes each root before it begins the next. Global variables come last. So a node
    that can be reached in several ways gets its shortest path from the first root that leads to it.

    Args:
        roots: The nodes to start from, by their paths.
        variables: Finds the global variables that a node leads to. Without it, none is visited.
        may_enter: Tells whether to visit a node that is not a root.

    Attributes:
        visits: Each node that was found, by its id.
        iterators: Each native iterator and its path, by its id.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        nodes: Nodes,
        variables: Variables | None = None,
        may_enter: Callable[[object], bool] = lambda node: True,
    ) -> None:
        self.roots = roots
        self.visits: dict[int, Visit] = {}
        self.iterators: dict[int, tuple[Any, str]] = {}
        self._nodes = nodes
        self._variables = variables
        self._may_enter = may_enter
        self._pending: deque[tuple[Any, str, bool]] = deque()  # the arguments of `_visit`
        self._pending_variables: deque[Variable] = deque()
        self._paths: set[str] = set()
        self._opened: dict[int, object] = {}  # the composites, which are kept so that no other value gets their ids
        self._seen = {id(root) for root in roots.values()}
        for path, root in roots.items():
            if id(root) not in self.visits:
                self._seen.discard(id(root))
                self._find(root, path, is_data=False, is_root=True)
                self._exhaust()
        while self._pending_variables:
            variable = self._pending_variables.popleft()
            self._visit(variable, variable.path, is_data=False)
            self._exhaust()

    def __iter__(self) -> Iterator[Visit]:
        return iter(self.visits.values())

    def _exhaust(self) -> None:
        while self._pending:
            self._visit(*self._pending.popleft())

    def _visit(self, node: Any, path: str, is_data: bool) -> None:
        while path in self._paths:  # two modules of one name, or a variable that is named like a root
            path += "'"
        self._paths.add(path)
        is_data = is_data or issubclass(type(node), Dataset | Sampler)
        fields = self._nodes.read(node)
        is_entered = True
        for label, value in fields.items():
            if type(value) is Items:
                is_entered = value.is_structure or not (value.is_bulk or len(self.visits) > _MOST_NODES)
                if is_entered:
                    for index, member in enumerate(value):
                        self._find(member, f"{path}[{index}]", is_data=is_data)
            elif type(value) not in _NOT_WALKED:
                self._find(value, path + step_of(label), is_data=is_data)
        self.visits[id(node)] = Visit(node, path, fields, is_data=is_data, is_entered=is_entered)
        self._find_variables(node)

    def _find_variables(self, node: object) -> None:
        if self._variables is None:
            return
        for variable in self._variables.reached_from(node):
            if id(variable) not in self._seen:
                self._seen.add(id(variable))
                self._pending_variables.append(variable)

    def _find(self, value: Any, path: str, *, is_data: bool, is_root: bool = False) -> None:
        """Queue the value if it is a new node. If it is a composite, queue the nodes within it."""
        if id(value) in self._seen or self._nodes.is_constant(value):
            return
        if not self._nodes.is_composite(value):
            if is_root or self._may_enter(value):
                self._seen.add(id(value))
                self._pending.append((value, path, is_data))
            return
        if id(value) in self._opened:
            return
        self._opened[id(value)] = value
        if kinds.is_iterator(type(value)):
            self.iterators[id(value)] = (value, path)
        components = kinds.components_of(value)
        if len(components) <= MOST_ENTERED:
            for index, component in enumerate(components):
                self._find(component, f"{path}#{index}", is_data=is_data)


def step_of(label: str) -> str:
    """Return what a field adds to its node's path."""
    if label.startswith("["):
        return f"[{label[1:]!r}]"
    return "" if label == VALUE else label


def readable(path: str) -> str:
    """Return a path as the user would type it, as far as that is possible."""
    path = _KEY_OR_PRIMES.sub(r"\1", path)
    path = _MODULE_TABLE.sub(r".\1", path)
    path = _INTERNAL_STEPS.sub("", path)
    path = re.sub(r"<(\w+)>", r".\1", path)
    return re.sub(r"#(\d+)", r"[\1]", path)
