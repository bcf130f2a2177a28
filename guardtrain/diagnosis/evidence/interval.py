"""Two censuses and two exact readings, far enough apart for the growth to show."""

from guardtrain import thresholds
from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.context import DiagnosisContext, Interval, Steps
from guardtrain.policy.trend import still_growing
from guardtrain.resources.spec import Level


def run(context: DiagnosisContext) -> Steps:
    """Ends the diagnosis, with no finding, if the growth has faded."""
    first_node = internals.next_node_number()
    yield from context.wait(1)
    first, state = context.program.census(first_node=first_node), _training_state(context)
    before, graphs, steps = context.level(), internals.graphs_compiled(), 0
    for _ in range(thresholds.INTERVALS_TO_SEE_GROWTH):
        steps += yield from context.wait(context.request.interval)
        after = context.level()
        children = _in_children(after) - _in_children(before)
        used, allocated = after.used - before.used - children, after.allocated - before.allocated
        if steps and still_growing(max(used, allocated) + children, context.request.rate * steps):
            break
    else:
        return True
    bounded = max(0.0, _training_state(context) - state)
    second = context.program.census(previous=first)
    context.last, context.allocated_rate = (second, False), allocated / steps
    own, graphs_now = max(used, allocated) - bounded, internals.graphs_compiled()
    is_free_heap = allocated - bounded < thresholds.ALLOCATED_SHARE * own
    keeps_recompiling = graphs_now > graphs and graphs_now - context.graphs_before >= thresholds.STORM_GRAPHS
    context.interval = Interval(
        steps,
        before,
        after,
        second,
        holders=find_holders(first, second, context.resource),
        children=children,
        whole=max(used, allocated) + children,
        own=own,
        gain=own if is_free_heap or keeps_recompiling else allocated - bounded,
        is_free_heap=is_free_heap,
        keeps_recompiling=keeps_recompiling,
    )
    return False


def _in_children(level: Level) -> float:
    return sum(added for added, _ in level.children.values())


def _training_state(context: DiagnosisContext) -> float:
    state = context.program.training_state()
    return state.gradients.of(context.resource) + state.optimizer.of(context.resource)
