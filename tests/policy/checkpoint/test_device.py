"""The decisions that rest on a device's allocator, on made-up readings."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import GIB, MIB
from guardtrain.engine.failed_allocation import read_sizes
from guardtrain.policy.actions import Stop
from guardtrain.policy.controller import Controller
from guardtrain.policy.observations import (
    AllocatorReading,
    FailedAllocation,
    Observation,
    Reading,
    Schedule,
    StepsThatFit,
)
from guardtrain.policy.settings import RungTraits, Settings
from guardtrain.sensing.resources import RULES

CARD, CONTEXT, WEIGHTS = 8 * GIB, GIB // 2, GIB // 2


class Job:
    """It gains `mib` a step on the device, whose allocator has room for `last_step` steps."""

    def __init__(self, mib=0, steps=10_000, last_step=None, lag=0):
        self.controller = Controller(Settings((RungTraits("eager", True, True),), lag=lag), RULES)
        self.gain, self.steps, self.last_step, self.step = mib * MIB, steps, last_step, 0

    def look(self, moment, **more):
        level = CONTEXT + WEIGHTS + self.step * self.gain
        left = None if self.last_step is None else self.last_step - self.step
        fit = None if left is None else StepsThatFit(left, left + 1, self.gain)
        readings = {"host": Reading(GIB), "device": Reading(level, CARD, device="cuda:0", steps_that_fit=fit)}
        samples = {name: (reading.level,) * (moment == "step") for name, reading in readings.items()}
        allocator = AllocatorReading("device", level - CONTEXT, level, level, CONTEXT, resting=level)
        schedule = Schedule(self.steps - self.step, math.inf)
        now = Observation(moment, self.step, readings, samples, schedule, allocator=allocator, can_diagnose=False)
        return self.controller.decide(replace(now, **more))

    def run(self, steps):
        """Return the step after which it is stopped, or None."""
        for self.step in range(1, steps + 1):
            if any(isinstance(action, Stop) for action in self.look("step")):
                return self.step
        return None

    def fail(self, request_gib, taken_gib=0, **facts):
        allocated = WEIGHTS + self.step * self.gain + taken_gib * GIB
        failure = FailedAllocation(request_gib * GIB, allocated, **{"may_expand": True, "batch_size": 64, **facts})
        (explanation,) = self.look("out_of_memory", exhausted="device", failure=failure)
        return explanation


@given(st.integers(5, 600), st.integers(0, 3))
def test_a_doomed_job_stops_in_the_last_twentieth_of_what_its_allocator_has_room_for(last_step, lag):
    stopped_at = Job(7, last_step=last_step, lag=lag).run(last_step)
    assert 0.95 * last_step - lag - 1 <= stopped_at <= last_step - lag


@given(st.integers(5, 600))
def test_a_job_that_ends_as_its_allocator_fills_is_not_stopped(last_step):
    assert Job(7, steps=last_step, last_step=last_step).run(last_step) is None


@pytest.mark.parametrize(
    ("mib", "request_gib", "taken_gib", "facts", "culprit"),
    [
        (0, 16, 0, {}, "oversized"),
        (2, 16, 0, {}, "oversized"),
        (0, 2, 3, {}, "fragmentation"),
        (0, 2, 3, {"may_expand": False}, "oversized"),
        (0, 2, 3, {"share_run": 0.5}, "oversized"),
        (50, 1, 2, {}, "leak"),
        (40, 0.02, 1, {}, "leak"),
    ],
)
def test_the_blame_goes_to_that_without_which_the_step_would_fit(mib, request_gib, taken_gib, facts, culprit):
    job = Job(mib)
    job.run(100)
    assert job.fail(request_gib, taken_gib, **facts).culprit == culprit


@given(st.floats(1.05, 50), st.integers(2, 40), st.integers(2, 4096))
def test_an_advised_batch_fits_and_is_no_smaller_than_need_be(times_too_large, layers, batch_size):
    room = CARD - CONTEXT - WEIGHTS
    layer = times_too_large * room / layers
    done = int(room // layer)
    failure = Job().fail(layer / GIB, done * layer / GIB, share_run=(done + 1) / layers, batch_size=batch_size)
    fitting = batch_size / times_too_large
    assert failure.culprit == "oversized" and 0.4 * fitting - 1 <= failure.need.batch_size <= fitting


NATIVE = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 8.00 GiB of which 7.47 GiB is free. Of "
    "the allocated memory {} is allocated by PyTorch, with 22.00 MiB allocated in private pools (e.g., CUDA Graphs), "
    "and {} is reserved by PyTorch but unallocated."
)
ASYNC = "It would exceed allowed memory.\nCurrently allocated     : {1}\nRequested               : {0}"
SIZES = st.tuples(st.integers(0, 1023), st.sampled_from(["bytes", "KiB", "MiB", "GiB"]))


@given(st.tuples(SIZES, SIZES, SIZES))
def test_the_sizes_are_read_from_either_allocators_error(sizes):
    texts = [f"{count} bytes" if unit == "bytes" else f"{count:.2f} {unit}" for count, unit in sizes]
    expected = tuple(count * 1024 ** "bKMG".index(unit[0]) for count, unit in sizes)
    assert read_sizes(NATIVE.format(*texts)) == (expected[0], expected[1] - 22 * MIB, expected[2])
    assert read_sizes(ASYNC.format(*texts)) == (*expected[:2], None)


@given(st.text())
def test_another_error_has_no_sizes(text):
    assert read_sizes(text) == (None, None, None)
