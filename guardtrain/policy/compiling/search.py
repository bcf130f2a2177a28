"""The order in which a trial tries arrangements: the parts that were seen to grow, and then the whole model."""

from collections.abc import Mapping

from guardtrain.policy.arrangement import Arrangement
from guardtrain.policy.compiling.measuring import best_rung
from guardtrain.policy.compiling.rungs import RungChoice, has_room_to_compile
from guardtrain.policy.findings import Finding
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.still_growing import Trend, trend

PARTS_TRIED_IN_TURN = 6  # each costs a compilation and a measurement


class Search:
    """Goes down until a growth ends. If that took the whole model, the parts then go back up in turn.

    Attributes:
        sound: The highest arrangement that is known to end it.
    """

    def __init__(self, rungs: RungChoice, suspect: Finding, now: Observation) -> None:
        self._rungs, self._suspect, self._origin = rungs, suspect, now.ladder.arrangement
        self._had_cuda_graphs = now.ladder.has_cuda_graphs
        self._growing = {each.name: each.recompiles for each in suspect.parts} if rungs.tries_smallest_cure else {}
        ways = {each and each.change == "shape" for each in self._growing.values()}
        self._do_all_grow = len(ways) == 1 and self._growing.keys() >= set(now.ladder.parts)
        if self._do_all_grow:
            self._growing = {}
        self.sound: Arrangement | None = None
        self._low = self._origin  # the first that ended it
        self._lowered: list[str] = []  # the parts that are as there
        self._untried: list[str] = []
        self._tried = ""

    def lower(self, shares_left: Mapping[Arrangement, float], now: Observation) -> Arrangement | None:
        """What to try while it still grows."""
        at, below = now.ladder.arrangement, self._rungs.below
        if self._growing:
            steps = {name: below(at.placement(name), each, now) for name, each in self._growing.items()}
            if (lower := at.with_parts({name: each for name, each in steps.items() if each})) != at:
                return lower
            self._growing = {}
            at = best_rung(shares_left, keeps_recompiling=self._suspect.recompiles is not None) or self._origin
        whole = below(at.whole, self._suspect.recompiles, now)
        return None if whole is None else at.join(Arrangement(whole))

    def higher(self, share_left: float, now: Observation) -> Arrangement | None:
        """What to try once it has ended, given how much goes on as things are. None when `sound` is the answer."""
        at = now.ladder.arrangement
        if self.sound is None:
            self.sound = self._low = at
            self._lowered = self._parts_to_try(now)
            self._untried = self._lowered[:]
        # Another rank may have kept that part down, and then nothing was learnt of it.
        elif at == self._rungs.wanted and trend(share_left, 1) is Trend.FLAT:
            self.sound = at
            self._lowered.remove(self._tried)
        if not self._untried or len(self._lowered) == 1 or not has_room_to_compile(now):
            return None
        self._tried = self._untried.pop(0)
        others = (name for name in self._lowered if name != self._tried)
        return self._origin.with_parts({name: self._low.placement(name) for name in others})

    def _parts_to_try(self, now: Observation) -> list[str]:
        at, origin, rungs = now.ladder.arrangement, self._origin, self._rungs
        is_known = self._do_all_grow or self._suspect.recompiles is not None
        # Leaving CUDA graphs costs little, and each way back to them would recompile every part.
        is_cheap = self._had_cuda_graphs and not rungs.rungs[at.whole.index].is_unfused
        if not rungs.tries_smallest_cure or at.whole.index == origin.whole.index or is_known or is_cheap:
            return []
        moved = [name for name in now.ladder.parts if at.placement(name) != origin.placement(name)]
        return moved if len(moved) <= PARTS_TRIED_IN_TURN else []
