"""Repeating a cycle of steps on a model of the allocator, to count the steps that still fit.

A far limit would take too many steps to rehearse. So each rehearsed step stands for a *stride* of real ones, and keeps
as much as they would. The stride shrinks to one as the limit comes near.

Where the steps differ at random, a large one may come at any time. So a *probe*, which is the largest step without what
it keeps, is tried before each of the others. A validation batch is tried in the same way.
"""

import math
from collections.abc import Callable
from itertools import cycle as repeated

from guardtrain.policy.observations import StepsThatFit
from guardtrain.sensing.allocator.model import AllocatorModel, Block, NoRoom, segment_size_for
from guardtrain.sensing.allocator.steps import Allocation, Cycle, Free, Step

_ACTIONS = 60_000  # in one rehearsal, which then takes about a fifth of a second
_FEWEST_STRIDES = 8  # however long a step is
_MOST_STRIDES = 512
_CLOSER_LOOK_RATIO = 4  # an end that comes this much sooner than expected is rehearsed again, in shorter strides
_STRIDING_ERROR = 1.25  # kept blocks fill the holes in another order when they come in strides
_ALIKE_SHARE = 0.98  # a step with this much of another's swing is as large
_TURNS_TO_BE_SURE = 6  # a size that has had this many chances to come has come, all but one time in 400

_Carried = list[Block | None]


def count_steps_that_fit(new_model: Callable[[], AllocatorModel], cycle: Cycle, *, room: float) -> StepsThatFit:
    """Return how many more steps fit.

    Args:
        new_model: Makes a model of the allocator as it is now.
        room: The bytes that are not in use. No more than that can be gained.
    """
    cycle = cycle._replace(steps=[step.shortened() for step in cycle.steps])
    is_expandable = new_model().is_expandable
    by_swing = sorted(cycle.steps, key=lambda step: -step.swing)
    probe = None if cycle.is_exact else by_swing[0]
    least, most = _rehearse_closely(new_model, cycle, math.ceil(max(0.0, room) / cycle.gain), probe=probe)
    if is_expandable:  # a snapshot does not tell where the range of addresses begins, which may move one block
        most += math.ceil(segment_size_for(_largest_lasting(cycle)) / cycle.gain)
    if cycle.is_exact:
        return StepsThatFit(least, most, cycle.gain)

    # The largest step may have been the only one of its kind. A size that two steps have reached comes again.
    recurring = by_swing[:2][-1].swing
    share = sum(step.swing >= _ALIKE_SHARE * recurring for step in by_swing) / len(by_swing)
    if by_swing[-1].swing < _ALIKE_SHARE * by_swing[0].swing:
        # It is luck which pieces such steps leave, so only what the kept blocks take is sure.
        taken_a_step = cycle.gain if is_expandable else _segments_a_step(cycle)
        most = max(least, math.ceil((room - recurring) / taken_a_step))
    return StepsThatFit(least, most + math.ceil(_TURNS_TO_BE_SURE / share), cycle.gain)


def count_steps_before_validation_fails(
    new_model: Callable[[], AllocatorModel], cycle: Cycle, batch: Step, *, steps_that_fit: int
) -> int | None:
    """Return after how many steps a validation batch no longer fits, or None if a step is the first to fail."""
    cycle = cycle._replace(steps=[step.shortened() for step in cycle.steps])
    least, _ = _rehearse_closely(new_model, cycle, steps_that_fit, probe=batch)
    return least if least < steps_that_fit else None


def _largest_lasting(cycle: Cycle) -> int:
    return max(block.size if block.is_kept else block.growth for step in cycle.steps for block in step.survivors)


def _segments_a_step(cycle: Cycle) -> float:
    """Return the bytes of segments that a step's gain takes, with its kept blocks packed as tightly as they go."""
    kept = [block for step in cycle.steps for block in step.survivors if block.is_kept]
    wasted = 0.0
    for block in kept:
        segment = segment_size_for(block.size)
        wasted += block.count * (segment / (segment // block.size) - block.size)
    return cycle.gain + wasted / len(cycle.steps)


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
    carried: _Carried = list(map(model.block_at, cycle.carried))
    for count, step in zip(range(most_strides), repeated(cycle.steps)):
        steps_ahead = (count + 1) * stride
        try:
            if probe is not None:
                carried = _run(model, probe, carried, keeps=0, steps_ahead=steps_ahead)
            carried = _run(model, step, carried, keeps=stride, steps_ahead=steps_ahead)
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
            model.keep(action.size_in(steps_ahead), action.stream, count=keeps * action.count)
        else:
            live[action] = model.allocate(action.size_in(steps_ahead), action.stream)
        if block is not None:
            model.free(block)
    for block in filter(None, to_free.values()):  # the steps of a sample need not follow on from each other
        model.free(block)
    return list(live.values())
