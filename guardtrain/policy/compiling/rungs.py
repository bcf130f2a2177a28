"""Which rung to ask for, and which lower ones are safe."""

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

_ROOM_TO_COMPILE_BYTES = 512 * MIB  # what a compiler may take on the host
_EAGER_LIMIT_SHARE = 0.06  # of the limit is eager's least margin, since a step's swing may not have been seen in full
_IDLE_RUNG_STEPS = 8  # by then a rung that has compiled nothing never will


def next_rung(rungs: Sequence[RungTraits], index: int, *, eager_fits: bool, is_eager_best: bool) -> int | None:
    """Return the rung to try after `index` when memory grows, or None if none is safe."""
    safe = [lower for lower in range(index + 1, len(rungs)) if eager_fits or not rungs[lower].is_unfused]
    if not safe:
        return None
    if is_eager_best and rungs[safe[-1]].is_eager:
        return safe[-1]
    return safe[0]


def eager_fits(allocator: AllocatorReading, limit: float, *, frees_pools: bool) -> bool:
    """Tell whether a device has room for the activations that compiled code saves, and for those that it does not.

    Args:
        frees_pools: Whether the private pools are those of the rung's CUDA graphs, and so hold its activations.
    """
    freed = allocator.pooled if frees_pools else 0.0
    activations = max(allocator.peak - allocator.allocated, freed)
    needed = activations + max(thresholds.EAGER_SWING_SHARE * activations, _EAGER_LIMIT_SHARE * limit)
    room = limit - allocator.allocated - allocator.other - (allocator.pooled - freed)
    return not allocator.has_flex_attention and room >= needed


def has_room_to_compile(now: Observation) -> bool:
    """Tell whether the host has room for a compiler, as far as is known."""
    return HOST not in now.readings or now.readings[HOST].room >= _ROOM_TO_COMPILE_BYTES


class RungChoice:
    """The arrangement that this rank requests.

    Attributes:
        wanted: The arrangement that it requests now, which may be a trial's.
        settled: The arrangement that finished trials and compile errors have put the job in.
    """

    def __init__(self, settings: Settings) -> None:
        self.rungs = settings.rungs
        self.tries_smallest_cure = settings.tries_smallest_cure
        self.wanted = TOP
        self.settled = TOP
        self._has_told_of_idling = False
        self._has_told_of_no_room = False

    def name(self, placement: Placement) -> NamedRung:
        return NamedRung(self.rungs[placement.index].label, placement)

    def names(self, arrangement: Arrangement, origin: Arrangement) -> tuple[NamedRung, ...]:
        return named_rungs([rung.label for rung in self.rungs], arrangement, origin)

    def check(self, now: Observation, *, is_on_trial: bool) -> Iterator[Action]:
        """Step down if the rung failed to compile, and say so if it compiled nothing."""
        ladder = now.ladder
        at = ladder.arrangement
        self.settled = self.settled.join(ladder.settled)
        self.wanted = self.wanted.join(self.settled)
        patience = 1 if now.is_last and at == TOP else _IDLE_RUNG_STEPS
        if ladder.failure and at.includes(self.wanted):
            yield from self._leave_failed_rung(now, ladder.failure, settle=not is_on_trial)
        elif ladder.idle_steps >= patience and not self._has_told_of_idling:
            self._has_told_of_idling = True
            yield NothingCompiled(self.rungs[at.whole.index].label)

    def ask_for(self, arrangement: Arrangement, *, settle: bool = False) -> SetRung:
        """Request an arrangement, but none that is higher than the settled one. With `settle`, it is for good."""
        self.wanted = arrangement.join(self.settled)
        if settle:
            self.settled = self.wanted
        return SetRung(self.wanted, self.settled)

    def below(self, at: Placement, recompiles: Recompiles | None, now: Observation) -> Placement | None:
        """Return the least step down from `at` that could end a growth, if there is a safe one."""
        rung = self.rungs[at.index]
        if not now.ladder.can_change:
            return None
        is_of_shapes = recompiles is not None and recompiles.change == "shape"
        # A value that changes forces recompiles on any backend. So does a shape, under the user's `dynamic=False`.
        is_of_values = recompiles is not None and not is_of_shapes
        is_users_storm = recompiles is not None and self.rungs[0].is_users
        is_on_any_backend = is_users_storm or (is_of_values and self.tries_smallest_cure)
        if self.tries_smallest_cure and has_room_to_compile(now) and not rung.is_eager:
            if is_of_shapes and not (at.is_dynamic or rung.is_dynamic):
                return replace(at, is_dynamic=True)
            has_graphs = rung.can_drop_cuda_graphs and now.ladder.has_cuda_graphs and not at.lacks_cuda_graphs
            if has_graphs and not is_of_values:
                return replace(at, lacks_cuda_graphs=True)
        index = next_rung(
            self.rungs,
            at.index,
            eager_fits=rung.is_unfused or _has_room_for_eager(now),
            is_eager_best=is_on_any_backend or not has_room_to_compile(now),
        )
        return None if index is None else Placement(index)

    def tell_of_no_room(self, now: Observation) -> Iterator[NoRoomForEager]:
        """Report, once, that the device has no room for a trial in eager."""
        if now.ladder.can_change and not _has_room_for_eager(now) and not self._has_told_of_no_room:
            self._has_told_of_no_room = True
            yield NoRoomForEager()

    def _leave_failed_rung(self, now: Observation, error: str, *, settle: bool) -> Iterator[Action]:
        """Move the parts that failed to compile one rung down, or the whole model if it is not just some parts."""
        at = now.ladder.arrangement
        parts = now.ladder.failed_parts
        failed = min(map(at.placement, parts), default=at.whole)
        if self.tries_smallest_cure and parts and set(parts) < set(now.ladder.parts):
            lower = at.with_parts({name: Placement(at.placement(name).index + 1) for name in parts})
        else:
            lower = at.join(on_rung(failed.index + 1))
        yield self.ask_for(lower, settle=settle)
        yield CompileFailed(self.name(failed), self.names(lower, at), error)


def _has_room_for_eager(now: Observation) -> bool:
    allocator = now.allocator
    if allocator is None or not allocator.reserved:
        return True
    return eager_fits(allocator, now.readings[allocator.resource].limit, frees_pools=now.ladder.has_cuda_graphs)
