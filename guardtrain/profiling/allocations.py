"""The record of one new storage, and the totals of such records by module, operator and line."""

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
        shape: The shape of the first tensor that used the storage.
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
        """The module's name in ``named_modules()``. It is empty for a storage that belongs to no submodule."""
        return self._life.module

    @property
    def role(self) -> str:
        """The role that the storage's bytes count under, such as ``gradients`` or ``optimizer_state``."""
        return self._life.role

    @property
    def alive(self) -> bool:
        """Tell whether anything holds the storage now."""
        return self._life.died == math.inf

    def __repr__(self) -> str:
        names = ("module", "phase", "op", "nbytes", "shape", "dtype", "device", "location", "role", "alive")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"Allocation({fields})"


GROUPINGS: dict[str, Callable[[Allocation], str]] = {
    "module": lambda allocation: allocation.module or "(model)",
    "op": lambda allocation: allocation.op,
    "line": lambda allocation: allocation.location or "(library code)",
}


@dataclass
class Totals:
    """The sums over the allocations of one module, operator or line."""

    bytes_by_phase: Counter[str] = field(default_factory=Counter)
    alive_bytes: int = 0
    storages: int = 0

    @property
    def nbytes(self) -> int:
        """The bytes that were made in all phases."""
        return self.bytes_by_phase.total()


def totals_by(allocations: Iterable[Allocation], by: str) -> dict[str, Totals]:
    """Return the totals of each module, operator or line, largest first."""
    if not isinstance(by, str) or by not in GROUPINGS:
        raise ValueError(f"by={by!r} is not a grouping. Use 'module', 'op' or 'line'.")
    name_of = GROUPINGS[by]
    groups: defaultdict[str, Totals] = defaultdict(Totals)
    for allocation in allocations:
        totals = groups[name_of(allocation)]
        totals.bytes_by_phase[allocation.phase] += allocation.nbytes
        totals.storages += 1
        if allocation.alive:
            totals.alive_bytes += allocation.nbytes
    return dict(sorted(groups.items(), key=lambda item: -item[1].nbytes))


def tabulate(allocations: list[Allocation], by: str) -> Table:
    """Return a table with the totals of each module, operator or line, largest first."""
    header = [by, *(f"{phase} B" for phase in PHASES), "alive B", "storages"]
    rows = []
    for name, totals in totals_by(allocations, by).items():
        figures = [totals.bytes_by_phase[phase] for phase in PHASES]
        figures += [totals.alive_bytes, totals.storages]
        rows.append([name, *(f"{figure:,}" for figure in figures)])
    return Table(header, rows)
