"""Rehearsing steps on the model of the CUDA allocator. tests/gpu holds that model to the real one."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import GIB, MIB
from guardtrain.sensing.allocator.model import AllocatorModel, NoRoom
from guardtrain.sensing.allocator.rehearsal import count_steps_that_fit
from guardtrain.sensing.allocator.steps import Event, find_cycle, read_step


def empty_model(capacity, *, is_expandable=False):
    """One free segment of 2 MiB tells the model which kind the allocator has."""
    blocks = [{"address": 0, "state": "inactive", "size": 2 * MIB}]
    segment = {"address": 0, "total_size": 2 * MIB, "stream": 0, "segment_type": "small", "blocks": blocks}
    return AllocatorModel([{**segment, "is_expandable": is_expandable}], capacity=capacity)


def blocks_that_fit(model, size):
    blocks = []
    with pytest.raises(NoRoom):
        while True:
            blocks.append(model.allocate(size, 0))
    return len(blocks)


@pytest.mark.parametrize(
    ("mib", "is_expandable", "count"),
    [(7.1, False, 100), (7.1, True, 140), (0.7, False, 1000), (10.1, False, 83), (1001, False, 0)],
)
def test_blocks_are_rounded_and_packed_into_segments(mib, is_expandable, count):
    assert blocks_that_fit(empty_model(1000 * MIB, is_expandable=is_expandable), int(mib * MIB)) == count


@pytest.mark.parametrize("is_expandable", [False, True])
def test_a_small_block_pins_a_large_segment_unless_that_is_expandable(is_expandable):
    model = empty_model(1000 * MIB, is_expandable=is_expandable)
    model.free(model.allocate(600 * MIB, 0))
    model.allocate(2 * MIB, 0)
    assert blocks_that_fit(model, 600 * MIB) == is_expandable


@given(st.lists(st.integers(1, 300 * MIB) | st.integers(1, MIB), max_size=30), st.randoms(), st.booleans())
def test_whatever_was_allocated_all_the_room_comes_back_once_it_is_freed(sizes, dice, is_expandable):
    model, blocks = empty_model(10 * GIB, is_expandable=is_expandable), []
    for size in sizes:
        blocks.append(model.allocate(size, dice.randrange(2)))
        if dice.random() < 0.3:
            model.free(blocks.pop(dice.randrange(len(blocks))))
    for block in blocks:
        model.free(block)
    assert blocks_that_fit(model, 10 * GIB) == 1


class Job:
    """Makes the events of steps that each have an activation, replace their gradient, and keep something."""

    def __init__(self, keeps=lambda step: 7 * MIB, activation=lambda step: 100 * MIB, gradient=None, most_kept=None):
        self._keeps, self._activation, self._most_kept = keeps, activation, most_kept
        self._gradient_size = gradient or (lambda step: 7 * MIB)
        self._addresses, self._gradient, self._kept = itertools.count(), [], []

    def cycle(self, steps):
        recorded = []
        for step in range(steps):
            recorded.append(read_step(self._events(step), recorded[-1] if recorded else None))
        return find_cycle(recorded)

    def _events(self, step):
        activation, gradient = (self._new(size(step)) for size in (self._activation, self._gradient_size))
        kept = [self._new(self._keeps(step))] if self._keeps(step) else []
        self._kept += kept
        gone = [*self._gradient, activation]
        if self._most_kept and len(self._kept) > self._most_kept:
            gone.append(self._kept.pop(0))
        self._gradient = [gradient]
        return [activation, *kept, gradient, *(event._replace(is_allocation=False) for event in gone)]

    def _new(self, size):
        return Event(True, next(self._addresses), size)


@pytest.mark.parametrize(
    ("job", "length", "is_exact", "mib"),
    [
        (Job(), 1, True, 7),
        (Job(keeps=lambda step: (step % 3 == 0) * 6 * MIB), 3, True, 2),
        (Job(keeps=lambda step: 0, gradient=lambda step: step * 5 * MIB), 1, True, 5),
        (Job(activation=lambda step: (step * step % 23 + 1) * MIB), 11, False, 7),
    ],
)
def test_a_cycle_has_what_stays_and_not_what_is_replaced(job, length, is_exact, mib):
    cycle = job.cycle(12)
    assert (len(cycle.steps), cycle.is_exact, cycle.gain) == (length, is_exact, mib * MIB)


@pytest.mark.parametrize(
    "job",
    [
        Job(keeps=lambda step: 0),
        Job(most_kept=3),
        Job(keeps=lambda step: (step * step % 23 + 1) * MIB, most_kept=3),
        Job(keeps=lambda step: (step < 4) * MIB),
    ],
)
def test_a_job_that_keeps_no_more_has_no_cycle(job):
    assert job.cycle(12) is None


@given(st.integers(2 * MIB, 200 * MIB), st.integers(MIB, 300 * MIB), st.integers(1, 4), st.booleans())
def test_the_count_holds_the_step_at_which_the_model_runs_out(kept, activation, gib, is_expandable):
    def new_model():
        return empty_model(gib * GIB, is_expandable=is_expandable)

    cycle = Job(keeps=lambda step: kept, activation=lambda step: activation).cycle(3)
    fit = count_steps_that_fit(new_model, cycle, room=gib * GIB)
    model, gradient, steps = new_model(), None, 0
    with pytest.raises(NoRoom):
        while True:
            passing, _, new = (model.allocate(size, 0) for size in (activation, kept, 7 * MIB))
            for block in filter(None, (gradient, passing)):
                model.free(block)
            gradient, steps = new, steps + 1
    assert 0.9 * fit.least <= steps <= fit.most
