"""Which rung to ask for, and which lower ones are safe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.actions import Action, SetRung
from guardtrain.policy.arrangement import TOP, Arrangement, NamedRung, Placement, named_rungs, on_rung
from guardtrain.policy.findings import Recompiles
from guardtrain.policy.observations import AllocatorReading, Observation
from guardtrain.policy.reports import CompileFailed, NoRoomForEager, NothingCompiled
from guardtrain.policy.settings import HOST, RungTraits, Settings

ROOM_TO_COMPILE_BYTES = 512 * MIB  # what a compiler may take on the host
EAGER_LIMIT_SHARE = 0.06  # and the least room, since a step's swing may not have been seen in full
IDLE_RUNG_STEPS = 8  # by then a rung that has compiled nothing never will


def next_rung(rungs: Sequence[RungTraits], index: int, *, eager_fits: bool, is_eager_best: bool) -> int | None:
    """The rung to try after `index` when memory grows, or None if none is safe."""
    below = [at for at in range(index + 1, len(rungs)) if eager_fits or not rungs[at].is_unfused]
    if below and rungs[below[-1]].is_eager and is_eager_best:
        return below[-1]
    return below[0] if below else None


def eager_fits(allocator: AllocatorReading, limit: float, *, frees_pools: bool) -> bool:
    """Whether a device has room for the activations that compiled code saves, and for those that it does not.

    Args:
        frees_pools: Whether the private pools are those of the rung's CUDA graphs, and so hold its activations.
    """
    freed = allocator.pooled if frees_pools else 0.0
    activations = max(allocator.peak - allocator.allocated, freed)
    needed = activations + max(thresholds.EAGER_SWING_SHARE * activations, EAGER_LIMIT_SHARE * limit)
    room = limit - allocator.allocated - allocator.other - (allocator.pooled - freed)
    return not allocator.has_flex_attention and room >= needed


def has_room_to_compile(now: Observation) -> bool:
    return (now.readings[HOST].room if HOST in now.readings else math.inf) >= ROOM_TO_COMPILE_BYTES


class RungChoice:
    """This rank's wish.

    Attributes:
        wanted: The arrangement that it asks for.
        settled: The one that concluded verdicts put the job on.
    """

    def __init__(self, settings: Settings) -> None:
        self.rungs, self.tries_smallest_cure = settings.rungs, settings.tries_smallest_cure
        self.wanted = self.settled = TOP
        self._has_told_of_idling = self._has_told_of_no_room = False

    def name(self, placement: Placement) -> NamedRung:
        return NamedRung(self.rungs[placement.index].label, placement)

    def names(self, arrangement: Arrangement, origin: Arrangement) -> tuple[NamedRung, ...]:
        return named_rungs([each.label for each in self.rungs], arrangement, origin)

    def check(self, now: Observation, *, is_on_trial: bool) -> Iterator[Action]:
        """Step down if the rung failed to compile, and say so if it compiled nothing."""
        ladder, at = now.ladder, now.ladder.arrangement
        self.settled = self.settled.join(ladder.settled)
        self.wanted = self.wanted.join(self.settled)
        patience = 1 if now.is_last and at == TOP else IDLE_RUNG_STEPS
        if ladder.failure and at.includes(self.wanted):
            yield from self._leave_failed_rung(now, ladder.failure, settle=not is_on_trial)
        elif ladder.idle_steps >= patience and not self._has_told_of_idling:
            self._has_told_of_idling = True
            yield NothingCompiled(self.rungs[at.whole.index].label)

    def ask_for(self, arrangement: Arrangement, *, settle: bool = False) -> SetRung:
        self.wanted = arrangement.join(self.settled)
        self.settled = self.wanted if settle else self.settled
        return SetRung(self.wanted, self.settled)

    def below(self, at: Placement, recompiles: Recompiles | None, now: Observation) -> Placement | None:
        """The least step down from there that could end a growth, if there is a safe one."""
        rung = self.rungs[at.index]
        if not now.ladder.can_change:
            return None
        is_of_shapes = recompiles is not None and recompiles.change == "shape"
        # A value that changes forces recompiles on any backend. So does a shape, under the user's `dynamic=False`.
        is_on_any_backend = recompiles is not None and (
            self.rungs[0].is_users or (self.tries_smallest_cure and not is_of_shapes)
        )
        if self.tries_smallest_cure and has_room_to_compile(now) and not rung.is_eager:
            if is_of_shapes and not (at.is_dynamic or rung.is_dynamic):
                return replace(at, is_dynamic=True)
            has_graphs = rung.can_drop_cuda_graphs and now.ladder.has_cuda_graphs and not at.lacks_cuda_graphs
            if has_graphs and (is_of_shapes or recompiles is None):
                return replace(at, lacks_cuda_graphs=True)
        index = next_rung(
            self.rungs,
            at.index,
            eager_fits=rung.is_unfused or _has_room_for_eager(now),
            is_eager_best=is_on_any_backend or not has_room_to_compile(now),
        )
        return None if index is None else Placement(index)

    def tell_of_no_room(self, now: Observation) -> Iterator[NoRoomForEager]:
        if now.ladder.can_change and not _has_room_for_eager(now) and not self._has_told_of_no_room:
            self._has_told_of_no_room = True
            yield NoRoomForEager()

    def _leave_failed_rung(self, now: Observation, error: str, *, settle: bool) -> Iterator[Action]:
        at, parts = now.ladder.arrangement, now.ladder.failed_parts
        failed = min(map(at.placement, parts), default=at.whole)
        if self.tries_smallest_cure and parts and set(parts) < set(now.ladder.parts):
            lower = at.with_parts({name: Placement(at.placement(name).index + 1) for name in parts})
        else:
            lower = at.join(on_rung(failed.index + 1))
        yield self.ask_for(lower, settle=settle)
        yield CompileFailed(self.name(failed), self.names(lower, at), error)


def _has_room_for_eager(now: Observation) -> bool:
    if not (allocator := now.allocator) or not allocator.reserved:
        return True
    return eager_fits(allocator, now.readings[allocator.resource].limit, frees_pools=now.ladder.has_cuda_graphs)
