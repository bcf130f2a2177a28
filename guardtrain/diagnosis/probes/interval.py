"""The first probe: two censuses and two exact readings, far enough apart for the growth to show."""

import sys
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.context import Baseline, DiagnosisContext, Interval, Steps
from guardtrain.policy.actions import Diagnose
from guardtrain.policy.trend.still_growing import still_growing
from guardtrain.sensing.pools import resident_by_pool
from guardtrain.sensing.resources.spec import Level

_MOST_INTERVALS = 3  # if the growth has not shown after these, it has faded or is in a lull
_ALLOCATED_SHARE = 1 / 4  # if malloc's count shows less of a growth than this, it is no guide to that growth
_SURELY_ALLOCATED_SHARE = 0.7  # if malloc's count shows this much of a growth, no stray allocation made it so
_UNTOUCHED_RATIO = 3  # allocations of over this times the growth are mostly never touched; holes alone hide less
_PYTHON_ARENA_BYTES = MIB  # Python takes memory in arenas of this size, so any interval may catch one
_IN_POOLS_SHARE = 1 / 2  # of this process's gain, for libraries' own allocators to be where it grows
_STORM_GRAPHS = 3  # fewer new graphs are the usual late recompiles

_STAIR_SHARE = 1 / 3  # of the largest rise in a step; a smaller rise is no stair
_STAIR_STEPS_SHARE = 1 / 4  # of the steps; with more jumps than this, the growth is a slope
_STAIRS_GAIN_SHARE = 0.7  # the jumps have to add up to the gain, within this factor either way
_STAIRS_SPAN_SHARE = 0.7  # of the steps; jumps whose periods cover less do not come round


@dataclass(frozen=True, kw_only=True)
class _Start:
    """The state of the process as an interval begins."""

    census: Census
    training_state: float
    pools: dict[range, int]
    level: Level
    graphs: int
    step: int
    python_blocks: int


@dataclass(frozen=True, kw_only=True)
class _Change:
    """What the readings have gained since the start.

    Attributes:
        levels: The level at the start, and after each step.
        after: The exact reading at the end.
        used: The gain in what this process uses.
        allocated: The gain in what this process has asked for and not freed.
        children: The gain in child processes.
    """

    levels: list[float]
    after: Level
    used: float
    allocated: float
    children: float

    @property
    def steps(self) -> int:
        return len(self.levels) - 1

    @property
    def in_process(self) -> float:
        return max(self.used, self.allocated)

    @property
    def whole(self) -> float:
        return self.in_process + self.children


def measure_growth(context: DiagnosisContext, *, may_repeat: bool = True) -> Steps:
    """Set `context.interval`. If the growth has faded, end the diagnosis with no finding instead."""
    first_node = internals.next_node_number()
    yield from context.wait(1)
    start = _read_start(context, first_node)
    change = yield from _wait_for_growth(context, start.level)
    if change is None:
        return True
    python_blocks = sys.getallocatedblocks() - start.python_blocks
    seen = max(change.used, context.request.rate * change.steps)
    is_untouched = change.allocated > _UNTOUCHED_RATIO * seen
    # Either may be a single allocation, which would make the first touch of an array look like a leak.
    is_doubtful = is_untouched or _turns_on_one_arena(change)
    if is_doubtful and may_repeat and context.resource.is_heap and not context.must_finish:
        del start
        return (yield from measure_growth(context, may_repeat=False))
    if is_untouched:  # such address space, as the stacks of new threads, is no part of the growth
        change = replace(change, allocated=seen)
    context.interval = _conclude(context, start, change, python_blocks)
    context.baseline = Baseline(context.interval.census, is_wide=False)
    context.allocated_rate = change.allocated / context.interval.steps
    return False


def _read_start(context: DiagnosisContext, first_node: int) -> _Start:
    # The census goes first, so that its own memory is in the readings.
    return _Start(
        census=context.program.census(first_node=first_node),
        training_state=_training_state(context),
        pools=resident_by_pool() if context.resource.is_heap else {},
        level=context.gauge.exact(),
        graphs=internals.graphs_compiled(),
        step=context.step,
        python_blocks=sys.getallocatedblocks(),
    )


def _wait_for_growth(context: DiagnosisContext, before: Level) -> Generator[None, None, _Change | None]:
    """Wait until the exact readings show the growth, and return the change. Return None if they never do."""
    levels = [context.gauge.each_step()]
    for _ in range(_MOST_INTERVALS):
        for _ in range(context.request.interval):
            if (yield from context.wait(1)):
                levels.append(context.gauge.each_step())
        after = context.gauge.exact()
        children = _in_children(after) - _in_children(before)
        change = _Change(
            levels=levels,
            after=after,
            used=after.used - before.used - children,
            allocated=after.allocated - before.allocated,
            children=children,
        )
        if change.steps and still_growing(change.whole, context.request.rate * change.steps):
            return change
    return None


def _conclude(context: DiagnosisContext, start: _Start, change: _Change, python_blocks: int) -> Interval:
    steps, period = _steps_and_period(change.levels, change.whole, context.request)
    # Gradients and optimizer state grow only to the size of the model.
    bounded = max(0.0, _training_state(context) - start.training_state)
    own = change.in_process - bounded
    own_allocated = change.allocated - bounded
    is_free_heap = own_allocated < _ALLOCATED_SHARE * own
    graphs = internals.graphs_compiled()
    keeps_recompiling = graphs > start.graphs and graphs - context.graphs_before >= _STORM_GRAPHS
    pools = []
    if start.pools and is_free_heap and own > change.children:
        pools = _filled_pools(start.pools, least_gain=_IN_POOLS_SHARE * own)
    census = context.live_census(start.census)
    return Interval(
        steps=steps,
        period=period,
        before=start.level,
        after=change.after,
        census=census,
        holders=find_holders(start.census, census, context.resource),
        children=change.children,
        whole=change.whole,
        own=own,
        gain=own if is_free_heap or keeps_recompiling else own_allocated,
        is_free_heap=is_free_heap,
        python_blocks=python_blocks,
        pools=pools,
        keeps_recompiling=keeps_recompiling,
        compiling_share=None if is_free_heap else _compiling_share(context, start, own_allocated),
    )


def _compiling_share(context: DiagnosisContext, start: _Start, allocated: float) -> float | None:
    meter = context.meter
    if meter is None or meter.is_spent or allocated <= 0:
        return None
    return sum(step.gain for step in meter.steps[start.step :]) / allocated


def _steps_and_period(levels: list[float], gain: float, request: Diagnose) -> tuple[int, int]:
    """Return the steps that a gain belongs to, and the steps between its jumps, or 1 if it does not come in stairs."""
    steps = len(levels) - 1
    jumps = _find_jumps(levels, gain)
    if not jumps:
        return steps, 1
    if request.has_whole_cycles:
        return steps, steps // len(jumps)
    if len(jumps) == 1:
        period = gain / request.rate
    else:
        period = (jumps[-1] - jumps[0]) / (len(jumps) - 1)
        if period * (len(jumps) + 1) < _STAIRS_SPAN_SHARE * steps:
            return steps, 1  # tables that were resized at about the same time
    return max(1, round(period * len(jumps))), max(1, round(period))


def _find_jumps(levels: list[float], gain: float) -> list[int]:
    """List the steps in which the level jumped for good, if a few separate jumps make up the gain."""
    floors = list(accumulate(reversed(levels), min))[::-1]
    rises = [after - before for before, after in pairwise(floors)]
    least = _STAIR_SHARE * max(rises)
    jumps = [step for step, rise in enumerate(rises) if rise >= least]
    are_few = len(jumps) <= _STAIR_STEPS_SHARE * len(rises)
    are_apart = all(after - before > 1 for before, after in pairwise(jumps))
    are_the_gain = _STAIRS_GAIN_SHARE * gain <= sum(rises[step] for step in jumps) <= gain / _STAIRS_GAIN_SHARE
    return jumps if are_few and are_apart and are_the_gain else []


def _turns_on_one_arena(change: _Change) -> bool:
    """Tell whether the growth would not count as allocated, had Python taken one arena fewer."""
    least = _ALLOCATED_SHARE * change.used
    return least <= change.allocated < min(least + _PYTHON_ARENA_BYTES, _SURELY_ALLOCATED_SHARE * change.used)


def _filled_pools(before: dict[range, int], least_gain: float) -> list[range]:
    """List the pools that have more resident pages than before, if all pools together have gained enough."""
    after = resident_by_pool()
    if sum(after.values()) - sum(before.values()) < least_gain:
        return []
    return [pool for pool, resident in after.items() if resident > before.get(pool, 0)]


def _in_children(level: Level) -> float:
    return sum(added for added, _ in level.children.values())


def _training_state(context: DiagnosisContext) -> float:
    state = context.program.training_state()
    return state.gradients.of(context.resource) + state.optimizer.of(context.resource)
