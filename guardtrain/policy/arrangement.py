"""Where on the ladder a model and its parts are: plain data, with no words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, order=True)
class Placement:
    """A rung by its index, and the smaller steps that have been taken on it."""

    index: int = 0
    lacks_cuda_graphs: bool = False
    is_dynamic: bool = False

    def join(self, other: "Placement") -> "Placement":
        """Return the highest placement that is no higher than either.

        Dynamic shapes go down the ladder with the job, since the storm that they ended would come back on any backend.
        """
        lowest = max(self, other)  # on one rung, that is the one without CUDA graphs
        return replace(lowest, is_dynamic=self.is_dynamic or other.is_dynamic)


@dataclass(frozen=True, order=True)
class Arrangement:
    """The model's placement, and by name that of each part that is lower. Build it with `of`."""

    whole: Placement = Placement()
    parts: tuple[tuple[str, Placement], ...] = ()

    @staticmethod
    def of(whole: Placement, parts: Mapping[str, Placement]) -> "Arrangement":
        """Return the arrangement with those of `parts` that are lower than the whole model."""
        joined = {name: placement.join(whole) for name, placement in parts.items()}
        lower = [(name, placement) for name, placement in joined.items() if placement != whole]
        return Arrangement(whole, tuple(sorted(lower)))

    @property
    def placements(self) -> list[Placement]:
        return [self.whole, *(placement for _, placement in self.parts)]

    @property
    def lowest(self) -> Placement:
        return max(self.placements)

    def placement(self, part: str | None) -> Placement:
        """Return the placement of a part, or of the whole model for None."""
        return next((placement for name, placement in self.parts if name == part), self.whole)

    def join(self, other: "Arrangement") -> "Arrangement":
        """Return each part as low as either has it. The order of joining does not matter, so ranks agree by it."""
        if other is self or other == self:
            return self
        parts = {name: self.placement(name).join(other.placement(name)) for name, _ in (*self.parts, *other.parts)}
        return Arrangement.of(self.whole.join(other.whole), parts)

    def includes(self, other: "Arrangement") -> bool:
        """Tell whether no part is higher than in `other`."""
        return self.join(other) == self

    def with_parts(self, parts: Mapping[str, Placement]) -> "Arrangement":
        """Return this arrangement with those parts at least as low as given."""
        return self.join(Arrangement.of(self.whole, parts))

    def as_plain_data(self) -> dict[str, Any]:
        """Return the form that checkpoints store, and that ranks exchange."""
        parts = {name: dict(vars(placement)) for name, placement in self.parts}
        return {"whole": dict(vars(self.whole)), "parts": parts}

    @staticmethod
    def from_plain_data(data: Any) -> "Arrangement":
        """Read what `as_plain_data` gave. Raise `KeyError`, `TypeError` or `AttributeError` if it is malformed."""
        parts = {str(name): _placement_from(stored) for name, stored in data["parts"].items()}
        return Arrangement.of(_placement_from(data["whole"]), parts)


def on_rung(index: int) -> Arrangement:
    """Return the arrangement with the whole model on that rung."""
    return Arrangement(Placement(index))


TOP = Arrangement()


@dataclass(frozen=True)
class NamedRung:
    """A placement with its rung's label, and the parts that are there. No parts stand for the whole model."""

    label: str
    placement: Placement = Placement()
    parts: tuple[str, ...] = ()


def named_rungs(labels: Sequence[str], arrangement: Arrangement, origin: Arrangement) -> tuple[NamedRung, ...]:
    """Name the placements that are not as in `origin`, or the whole model's rung if nothing differs."""

    def as_it_runs(placement: Placement) -> Placement:
        """Leave out the dynamic shapes that have come down to eager, where they mean nothing."""
        return Placement(placement.index) if labels[placement.index] == "eager" else placement

    whole = as_it_runs(arrangement.whole)
    groups: dict[Placement, tuple[str, ...]] = {}
    for name, placement in arrangement.parts:
        own = as_it_runs(placement)
        if placement != origin.placement(name) and own != whole:
            groups[own] = (*groups.get(own, ()), name)
    if arrangement.whole != origin.whole or not groups:
        groups = {whole: (), **groups}
    return tuple(NamedRung(labels[placement.index], placement, parts) for placement, parts in groups.items())


def _placement_from(data: Any) -> Placement:
    if type(data["index"]) is not int or data["index"] < 0:
        raise TypeError("the index is no place on a ladder")
    return Placement(
        data["index"], lacks_cuda_graphs=bool(data["lacks_cuda_graphs"]), is_dynamic=bool(data["is_dynamic"])
    )
