"""Two censuses and two exact readings, far enough apart for the growth to show."""

import sys
from itertools import accumulate, pairwise

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.context import DiagnosisContext, Interval, Steps
from guardtrain.policy.actions import Diagnose
from guardtrain.policy.trend.still_growing import still_growing
from guardtrain.sensing.pools import resident_by_pool
from guardtrain.sensing.resources.spec import Level

ALLOCATED_SHARE = 1 / 4  # if malloc's count shows less of a growth than this, it is no guide to that growth
INTERVALS_TO_SEE_GROWTH = 3  # after these the growth has faded, or is in a lull
UNTOUCHED_RATIO = 3  # the same for all that is allocated, with more room, since holes in the heap hide some growth
PYTHON_ARENA_BYTES = MIB  # Python takes memory in these, so any interval may catch one
STAIR_SHARE = 1 / 3  # of the largest rise in a step; a smaller one is no stair
STAIR_STEPS_SHARE = 1 / 4  # of the steps; with more jumps than this, it is a slope
STORM_GRAPHS = 3  # fewer new graphs are the usual late recompiles


def run(context: DiagnosisContext, *, may_repeat: bool = True) -> Steps:
    """Ends the diagnosis, with no finding, if the growth has faded."""
    first_node, request, gauge = internals.next_node_number(), context.request, context.gauge
    yield from context.wait(1)
    first, state = context.program.census(first_node=first_node), _training_state(context)
    pools = resident_by_pool() if context.resource.is_heap else {}
    before, graphs, blocks = gauge.exact(), internals.graphs_compiled(), sys.getallocatedblocks()
    levels = [gauge.each_step()]
    for _ in range(INTERVALS_TO_SEE_GROWTH):
        for _ in range(request.interval):
            if (yield from context.wait(1)):
                levels.append(gauge.each_step())
        after, steps = gauge.exact(), len(levels) - 1
        children = _in_children(after) - _in_children(before)
        used, allocated = after.used - before.used - children, after.allocated - before.allocated
        if steps and still_growing(max(used, allocated) + children, request.rate * steps):
            break
    else:
        return True
    blocks, seen = sys.getallocatedblocks() - blocks, max(used, request.rate * steps)
    is_untouched = allocated > UNTOUCHED_RATIO * seen
    may_repeat = may_repeat and context.resource.is_heap and not context.must_finish
    # Either may be a single allocation, which would make the first touch of an array look like a leak.
    if may_repeat and (is_untouched or _turns_on_one_arena(allocated, used)):
        del first
        return (yield from run(context, may_repeat=False))
    if is_untouched:  # such address space, as the stacks of new threads, is no part of the growth
        allocated = seen
    steps, period = steps_and_period(levels, max(used, allocated) + children, request)
    bounded = max(0.0, _training_state(context) - state)
    own, graphs_now = max(used, allocated) - bounded, internals.graphs_compiled()
    is_free_heap = allocated - bounded < ALLOCATED_SHARE * own
    filled_pools = _filled(pools, thresholds.MOST_SHARE * own) if pools and is_free_heap and own > children else []
    second = context.census(first)
    context.last, context.allocated_rate = (second, False), allocated / steps
    keeps_recompiling = graphs_now > graphs and graphs_now - context.graphs_before >= STORM_GRAPHS
    context.interval = Interval(
        steps,
        period,
        before,
        after,
        second,
        holders=find_holders(first, second, context.resource),
        children=children,
        whole=max(used, allocated) + children,
        own=own,
        gain=own if is_free_heap or keeps_recompiling else allocated - bounded,
        is_free_heap=is_free_heap,
        python_blocks=blocks,
        pools=filled_pools,
        keeps_recompiling=keeps_recompiling,
    )
    return False


def steps_and_period(levels: list[float], gain: float, request: Diagnose) -> tuple[int, int]:
    """As `Interval` has them, from the level after each step."""
    floors = list(accumulate(reversed(levels), min))[::-1]
    rises = [after - before for before, after in pairwise(floors)]
    least = STAIR_SHARE * max(rises)
    jumps = [at for at, rise in enumerate(rises) if rise >= least]
    are_few = len(jumps) <= STAIR_STEPS_SHARE * len(rises)
    are_apart = all(after - before > 1 for before, after in pairwise(jumps))
    are_all = thresholds.STEADY_SHARE * gain <= sum(rises[at] for at in jumps) <= gain / thresholds.STEADY_SHARE
    if not (are_few and are_apart and are_all):
        return len(rises), 1
    if request.has_whole_cycles:
        return len(rises), len(rises) // len(jumps)
    period = (jumps[-1] - jumps[0]) / (len(jumps) - 1) if len(jumps) > 1 else gain / request.rate
    if len(jumps) > 1 and period * (len(jumps) + 1) < thresholds.STEADY_SHARE * len(rises):
        return len(rises), 1  # they do not come round: tables that were resized at about the same time
    return max(1, round(period * len(jumps))), max(1, round(period))


def _turns_on_one_arena(allocated: float, used: float) -> bool:
    least = ALLOCATED_SHARE * used
    return least <= allocated < min(least + PYTHON_ARENA_BYTES, thresholds.STEADY_SHARE * used)


def _filled(before: dict[range, int], enough: float) -> list[range]:
    after = resident_by_pool()
    has_gained = sum(after.values()) - sum(before.values()) >= enough
    return [pool for pool, resident in after.items() if has_gained and resident > before.get(pool, 0)]


def _in_children(level: Level) -> float:
    return sum(added for added, _ in level.children.values())


def _training_state(context: DiagnosisContext) -> float:
    state = context.program.training_state()
    return state.gradients.of(context.resource) + state.optimizer.of(context.resource)
