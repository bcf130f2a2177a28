"""The order in which a trial tries arrangements: the parts that were seen to grow, and then the whole model."""

from collections.abc import Mapping

from guardtrain.policy.arrangement import Arrangement
from guardtrain.policy.compiling.measuring import best_rung
from guardtrain.policy.compiling.rungs import RungChoice, has_room_to_compile
from guardtrain.policy.findings import Finding, Recompiles
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.still_growing import Trend, trend

_MOST_PARTS_TRIED = 6  # each costs a compilation and a measurement


class RungSearch:
    """A search that goes down until a growth ends. If that took the whole model, the parts then go back up in turn.

    Attributes:
        sound: The highest arrangement that is known to end the growth.
    """

    def __init__(self, rungs: RungChoice, suspect: Finding, now: Observation) -> None:
        self.sound: Arrangement | None = None
        self._rungs = rungs
        self._suspect = suspect
        self._origin = now.ladder.arrangement
        self._had_cuda_graphs = now.ladder.has_cuda_graphs

        # The way down. Parts that all grow alike go down as the whole model.
        growing = {part.name: part.recompiles for part in suspect.parts} if rungs.tries_smallest_cure else {}
        self._do_all_grow = _grow_alike(growing) and growing.keys() >= set(now.ladder.parts)
        self._growing = {} if self._do_all_grow else growing

        # The way back up.
        self._first_sound = self._origin
        self._lowered: list[str] = []  # the parts that are still as in `_first_sound`
        self._untried: list[str] = []
        self._raised = ""  # the part that is being tried

    def lower(self, shares_left: Mapping[Arrangement, float], now: Observation) -> Arrangement | None:
        """Return what to try while the growth continues, or None if no safe arrangement is left."""
        at = now.ladder.arrangement
        if self._growing:
            lower = self._with_growing_parts_lower(now)
            if lower != at:
                return lower
            self._growing = {}
            at = best_rung(shares_left, keeps_recompiling=self._suspect.recompiles is not None) or self._origin
        whole = self._rungs.below(at.whole, self._suspect.recompiles, now)
        return None if whole is None else at.join(Arrangement(whole))

    def higher(self, share_left: float, now: Observation) -> Arrangement | None:
        """Return what to try once the growth has ended somewhere, or None if `sound` is the answer.

        Args:
            share_left: How much of the growth is left in the present arrangement.
        """
        at = now.ladder.arrangement
        if self.sound is None:
            self.sound = at
            self._first_sound = at
            self._lowered = self._parts_to_try(now)
            self._untried = list(self._lowered)
        # Another rank may have kept the raised part down, and then nothing was learnt of it.
        elif at == self._rungs.wanted and trend(share_left, 1) is Trend.FLAT:
            self.sound = at
            self._lowered.remove(self._raised)
        if not self._untried or len(self._lowered) == 1 or not has_room_to_compile(now):
            return None
        self._raised = self._untried.pop(0)
        others = (name for name in self._lowered if name != self._raised)
        return self._origin.with_parts({name: self._first_sound.placement(name) for name in others})

    def _with_growing_parts_lower(self, now: Observation) -> Arrangement:
        at = now.ladder.arrangement
        lowered = {}
        for name, recompiles in self._growing.items():
            if placement := self._rungs.below(at.placement(name), recompiles, now):
                lowered[name] = placement
        return at.with_parts(lowered)

    def _parts_to_try(self, now: Observation) -> list[str]:
        """Return the parts that are worth trying on their old rung again."""
        at = now.ladder.arrangement
        if not self._rungs.tries_smallest_cure or at.whole.index == self._origin.whole.index:
            return []
        are_parts_known = self._do_all_grow or self._suspect.recompiles is not None
        # Leaving CUDA graphs costs little, and each way back to them would recompile every part.
        is_cheap = self._had_cuda_graphs and not self._rungs.rungs[at.whole.index].is_unfused
        if are_parts_known or is_cheap:
            return []
        moved = [name for name in now.ladder.parts if at.placement(name) != self._origin.placement(name)]
        return moved if len(moved) <= _MOST_PARTS_TRIED else []


def _grow_alike(growing: Mapping[str, Recompiles | None]) -> bool:
    """Tell whether the parts all grow in one way: by recompiling for shapes, or for anything else, or without."""
    ways = {None if recompiles is None else recompiles.change == "shape" for recompiles in growing.values()}
    return len(ways) == 1
