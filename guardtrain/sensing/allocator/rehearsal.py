"""Repeating a cycle of steps on a model of the allocator, to count the steps that still fit.

A far limit would take too many steps to rehearse. So each rehearsed step stands for a *stride* of real ones, and keeps
as much as they would. The stride shrinks to one as the limit comes near.

Where the steps differ at random, a large one may come at any time. So a *probe*, which is such a step without what it
keeps, is tried before each of the others.
"""

import math
from collections.abc import Callable
from itertools import cycle as repeated

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import StepsThatFit
from guardtrain.sensing.allocator.model import AllocatorModel, Block, NoRoom
from guardtrain.sensing.allocator.steps import Allocation, Cycle, Free, Step

_ACTIONS = 60_000  # in one rehearsal, which then takes about a fifth of a second
_FEWEST_STRIDES = 8  # however long a step is
_MOST_STRIDES = 512
_CLOSER_LOOK_RATIO = 4  # an end that comes this much sooner than expected is rehearsed again, in shorter strides
_STRIDING_ERROR = 1.25  # kept blocks fill the holes in another order when they come in strides
_MODEL_ERROR_BYTES = 20 * MIB  # a segment more or less, since the model cannot know where the driver puts new ones
_ALIKE_SHARE = 0.98  # a step with this much of another's swing is as large
_TURNS_TO_BE_SURE = 6  # a size that has had this many chances to come has come, all but one time in 400

_Carried = list[Block | None]


def count_steps_that_fit(new_model: Callable[[], AllocatorModel], cycle: Cycle, *, room: float) -> StepsThatFit:
    """Return how many more steps fit.

    Args:
        new_model: Makes a model of the allocator as it is now.
        room: The bytes that are not in use. No more than that can be gained.
    """
    by_bytes = math.ceil(max(0.0, room) / cycle.gain)
    error = math.ceil(_MODEL_ERROR_BYTES / cycle.gain)
    if cycle.is_exact:
        least, most = _rehearse_closely(new_model, cycle, by_bytes, probe=None)
        return StepsThatFit(least, most + error, cycle.gain)
    # The largest step may have been the only one of its kind. A size that two steps have reached comes again.
    by_swing = sorted(cycle.steps, key=lambda step: -step.swing)
    recurring = by_swing[:2][-1]
    share = sum(step.swing >= _ALIKE_SHARE * recurring.swing for step in by_swing) / len(by_swing)
    least, _ = _rehearse_closely(new_model, cycle, by_bytes, probe=by_swing[0])
    _, most = _rehearse_closely(new_model, cycle, by_bytes, probe=recurring)
    return StepsThatFit(least, max(least, most) + error + math.ceil(_TURNS_TO_BE_SURE / share), cycle.gain)


def _rehearse_closely(
    new_model: Callable[[], AllocatorModel], cycle: Cycle, expected: int, *, probe: Step | None
) -> tuple[int, int]:
    """Return the least and the most steps that fit, in strides that are as short as can be afforded."""
    actions_a_stride = max(len(step.actions) for step in cycle.steps) + (len(probe.actions) if probe else 0)
    strides = min(_MOST_STRIDES, max(_FEWEST_STRIDES, _ACTIONS // actions_a_stride))
    while True:
        stride = max(1, math.ceil(expected / strides))
        most_strides = 2 * strides + len(cycle.steps)
        least = stride * _strides_that_fit(new_model(), cycle, probe, stride=stride, most_strides=most_strides)
        if stride == 1:
            return least, least
        if (least + stride) * _CLOSER_LOOK_RATIO > expected:
            return least, math.ceil(_STRIDING_ERROR * (least + stride))
        expected = 2 * (least + stride)


def _strides_that_fit(
    model: AllocatorModel, cycle: Cycle, probe: Step | None, *, stride: int, most_strides: int
) -> int:
    carried: _Carried = [model.in_use.get(address) for address in cycle.carried]
    for count, step in zip(range(most_strides), repeated(cycle.steps)):
        steps_ahead = (count + 1) * stride
        try:
            if probe is not None:
                carried = _run(model, probe, carried, keeps=0, steps_ahead=steps_ahead)
            if probe is None or step.swing <= probe.swing:
                carried = _run(model, step, carried, keeps=stride, steps_ahead=steps_ahead)
            else:
                _only_keep(model, step, stride)
        except NoRoom:
            return count
    return most_strides


def _run(model: AllocatorModel, step: Step, carried: _Carried, *, keeps: int, steps_ahead: int) -> _Carried:
    """Run one step after one that has `carried` those blocks over, and return the blocks that this one carries.

    Args:
        keeps: How many times over it keeps what it kept in fact.
    """
    to_free = dict(enumerate(carried))
    live: dict[Allocation, Block | None] = {}
    for action in step.actions:
        block = None
        if isinstance(action, Free):
            block = live.pop(action.allocation)
        elif not isinstance(action, Allocation):
            block = to_free.pop(action.place, None)
        elif action.is_kept:
            model.keep(action.size_in(steps_ahead), action.stream, count=keeps)
        else:
            live[action] = model.allocate(action.size_in(steps_ahead), action.stream)
        if block is not None:
            model.free(block)
    for block in filter(None, to_free.values()):  # the steps of a sample need not follow on from each other
        model.free(block)
    return list(live.values())


def _only_keep(model: AllocatorModel, step: Step, count: int) -> None:
    for allocation in step.survivors:
        if allocation.is_kept:
            model.keep(allocation.size, allocation.stream, count=count)
