"""The record of one new storage, and its totals by module, operator and line."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from guardtrain.profiling.ledger import Life
from guardtrain.profiling.tables import Table

PHASES = ("forward", "backward", "optimizer", "other")


@dataclass(frozen=True, eq=False, slots=True)
class Allocation:
    """A storage that an operator made.

    Attributes:
        phase: ``forward``, ``backward``, ``optimizer`` or ``other``.
        op: The operator, such as ``aten.addmm``.
        shape: That of the first tensor that used the storage.
        location: The innermost line of the user's code. In backward, the line of the matching forward operator.
    """

    phase: str
    op: str
    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    location: str | None
    _life: Life = field(repr=False)

    @property
    def module(self) -> str:
        """The name from ``named_modules()``. What belongs to no submodule is the model's own, whose name is empty."""
        return self._life.module

    @property
    def role(self) -> str:
        """The part of the split that it counts under, such as ``gradients`` or ``optimizer_state``."""
        return self._life.role

    @property
    def alive(self) -> bool:
        """Whether anything holds the storage now."""
        return self._life.died == math.inf

    def __repr__(self) -> str:
        names = ("module", "phase", "op", "nbytes", "shape", "dtype", "device", "location", "role", "alive")
        return f"Allocation({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


GROUPINGS: dict[str, Callable[[Allocation], str]] = {
    "module": lambda each: each.module or "(model)",
    "op": lambda each: each.op,
    "line": lambda each: each.location or "(library code)",
}


@dataclass
class Group:
    by_phase: Counter[str] = field(default_factory=Counter)
    count: int = 0
    alive: int = 0


def group(allocations: Iterable[Allocation], by: str) -> dict[str, Group]:
    """The totals of each module, operator or line, largest first."""
    if not isinstance(by, str) or by not in GROUPINGS:
        raise ValueError(f"by={by!r} is not a grouping. Use 'module', 'op' or 'line'.")
    groups: defaultdict[str, Group] = defaultdict(Group)
    for allocation in allocations:
        totals = groups[GROUPINGS[by](allocation)]
        totals.by_phase[allocation.phase] += allocation.nbytes
        totals.count += 1
        totals.alive += allocation.nbytes * allocation.alive
    return dict(sorted(groups.items(), key=lambda item: -item[1].by_phase.total()))


def tabulate(allocations: list[Allocation], by: str) -> Table:
    rows = [
        [name, *(f"{n:,}" for n in (*(each.by_phase[phase] for phase in PHASES), each.alive, each.count))]
        for name, each in group(allocations, by).items()
    ]
    return Table([by, *(f"{column} B" for column in (*PHASES, "alive")), "storages"], rows)
