"""Where on the ladder a model and its parts are: plain data, with no words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Placement:
    """A rung by its index, and the smaller steps that have been taken on it."""

    index: int = 0
    lacks_cuda_graphs: bool = False
    is_dynamic: bool = False

    def join(self, other: "Placement") -> "Placement":
        """The highest that is no higher than either."""
        if self.index != other.index:
            return max(self, other)
        lacks_cuda_graphs = self.lacks_cuda_graphs or other.lacks_cuda_graphs
        return Placement(self.index, lacks_cuda_graphs, self.is_dynamic or other.is_dynamic)


@dataclass(frozen=True, order=True)
class Arrangement:
    """The model's placement, and by name that of each part that is lower. Build it with `of`."""

    whole: Placement = Placement()
    parts: tuple[tuple[str, Placement], ...] = ()

    @staticmethod
    def of(whole: Placement, parts: Mapping[str, Placement]) -> "Arrangement":
        joined = ((name, each.join(whole)) for name, each in parts.items())
        return Arrangement(whole, tuple(sorted(each for each in joined if each[1] != whole)))

    @property
    def placements(self) -> list[Placement]:
        return [self.whole, *(each for _, each in self.parts)]

    @property
    def lowest(self) -> Placement:
        return max(self.placements)

    def placement(self, part: str | None) -> Placement:
        return next((each for name, each in self.parts if name == part), self.whole)

    def join(self, other: "Arrangement") -> "Arrangement":
        """Each part as low as either has it. The order of joining does not matter, so ranks agree by it."""
        if other is self or other == self:
            return self
        parts = {name: self.placement(name).join(other.placement(name)) for name, _ in (*self.parts, *other.parts)}
        return Arrangement.of(self.whole.join(other.whole), parts)

    def includes(self, other: "Arrangement") -> bool:
        """Whether no part is higher than in `other`."""
        return self.join(other) == self

    def with_parts(self, parts: Mapping[str, Placement]) -> "Arrangement":
        return Arrangement.of(self.whole, {**dict(self.parts), **parts})

    def as_plain_data(self) -> dict[str, Any]:
        return {"whole": dict(vars(self.whole)), "parts": {name: dict(vars(each)) for name, each in self.parts}}

    @staticmethod
    def from_plain_data(data: Any) -> "Arrangement":
        """Raises `KeyError`, `TypeError` or `AttributeError` if it is malformed."""
        parts = {str(name): _placement_from(each) for name, each in data["parts"].items()}
        return Arrangement.of(_placement_from(data["whole"]), parts)


def on_rung(index: int) -> Arrangement:
    return Arrangement(Placement(index))


TOP = Arrangement()


@dataclass(frozen=True)
class NamedRung:
    """A placement with its rung's label, and the parts that are there; none if that is the whole model."""

    label: str
    placement: Placement = Placement()
    parts: tuple[str, ...] = ()


def named_rungs(labels: Sequence[str], arrangement: Arrangement, origin: Arrangement) -> tuple[NamedRung, ...]:
    """What is not as in `origin`; or the whole model's rung, if nothing differs."""
    groups: dict[Placement, tuple[str, ...]] = {}
    for name, placement in arrangement.parts:
        if placement != origin.placement(name):
            groups[placement] = (*groups.get(placement, ()), name)
    if arrangement.whole != origin.whole or not groups:
        groups = {arrangement.whole: (), **groups}
    return tuple(NamedRung(labels[placement.index], placement, parts) for placement, parts in groups.items())


def _placement_from(data: Any) -> Placement:
    if type(data["index"]) is not int or data["index"] < 0:
        raise TypeError("the index is no place on a ladder")
    return Placement(data["index"], bool(data["lacks_cuda_graphs"]), bool(data["is_dynamic"]))
