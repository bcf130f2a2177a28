"""When the controller spills, on a SIMULATED job whose memory is killed at its limit."""

import math
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain.common.sizes import MIB
from guardtrain.policy import actions as do
from guardtrain.policy import observations as seen
from guardtrain.policy import reports
from guardtrain.policy.findings import HolderPath
from tests.policy.capped_job import CappedJob, Part
from tests.policy.simulated_job import Holder, Job


@dataclass
class SpillingJob(CappedJob):
    """A capped job of which the parts with the indexes in `movable` can go to a disk.

    Attributes:
        copies: Whether each step makes its parts anew, which brings them back into memory.
        in_use_at: The spills, counted from 1, at which a thread has everything.

    A part that has reached its capacity is a ring: each step frees its oldest entry, and adds a new one.
    """

    movable: tuple = (0,)
    disk_mib: float = 1_000_000
    copies: bool = False
    are_small: bool = False
    in_use_at: tuple = ()

    def run(self):
        self.on_disk = dict.fromkeys(self.movable, 0.0)
        self._has_spilled_in_validation = False
        return super().run()

    @property
    def spilled(self):
        return sum(self.on_disk.values())

    def _use(self, where, ends=None, validating=False):
        if self.copies:
            self.on_disk = dict.fromkeys(self.movable, 0.0)
        for index in self.movable:
            part = self.parts[index]
            if part.where == where and self.holders[index].size >= part.capacity * MIB:
                self.on_disk[index] = max(0.0, self.on_disk[index] - part.gain(self.step) * MIB)
        super()._use(where, ends, validating)
        self.on_disk = {index: min(size, self.holders[index].size) for index, size in self.on_disk.items()}

    def _reach(self, level):
        super()._reach(level - self.spilled)
        self.highest = max(self.highest, level)

    def _reading(self):
        return replace(super()._reading(), spilled=self.spilled, gathered=self._gathered())

    def _is_calm(self):
        return super()._is_calm() and self._reading().limit >= self.controller.calm_bands["host"].limit

    def _gathered(self):
        return self.level - self._resting if self._progress else 0.0

    def _observe(self, moment):
        if moment == "validation_end" and self._has_spilled_in_validation:
            self._swing.forget_validation()
            self._has_spilled_in_validation = False
        return replace(super()._observe(moment), can_spill=True)

    def _act(self, action, now):
        if not isinstance(action, do.Spill):
            return super()._act(action, now)
        is_in_use = self.count(do.Spill) in self.in_use_at
        if is_in_use or (action.only_if_small and not self.are_small):
            return seen.Spilled(self._reading(), seen.SpillOutcome())
        moved = []
        for index in self.movable:
            size = min(self.holders[index].size - self.on_disk[index], self.disk_mib * MIB - self.spilled)
            self.on_disk[index] += size
            moved += [(HolderPath("model", ("model", f".part{index}")), size)] if size else []
        self._has_spilled_in_validation |= now.validation is not None
        spare = self.disk_mib * MIB - self.spilled
        outcome = seen.SpillOutcome(tuple(moved), disk_spare=spare, failure=None if spare else "the disk is full")
        return seen.Spilled(self._reading(), outcome)


def steady(mib, **options):
    return Part(gain=lambda step: mib, **options)


def reported(job, kind):
    return [action for action in job.actions if isinstance(action, kind)]


@settings(max_examples=15)
@given(st.floats(2, 20), st.integers(150, 400), st.floats(0, 1), st.sampled_from([0, 1]), st.integers(0, 40))
def test_a_leak_of_ten_times_the_room_finishes_in_few_spills(mib, room_mib, noise_mib, lag, peak_mib):
    steps = math.ceil(10 * room_mib / mib)
    parts = (steady(mib), Part(peak=lambda step: peak_mib))
    job = SpillingJob(parts=parts, steps=steps, room_mib=room_mib, noise_mib=noise_mib, lag=lag).run()
    assert job.end == "finished"
    assert job.count(do.Spill) <= 10 * room_mib / max(mib, room_mib - peak_mib - 4 * mib - 35) + 2
    assert job.kinds.count("spill") == 1


@settings(max_examples=25)
@given(st.floats(0.1, 8), st.floats(0.1, 0.8), st.floats(0, 1), st.sampled_from([None, 20]))
def test_a_job_with_room_never_spills(mib, share, noise_mib, epoch):
    job = SpillingJob(
        parts=(steady(mib),),
        steps=int(share * 300 / mib),
        room_mib=300,
        noise_mib=noise_mib,
        epoch=epoch,
        are_small=True,
    )
    assert (job.run().end, job.count(do.Spill)) == ("finished", 0)


def test_the_leak_keeps_its_card_and_a_checkpoint_comes_first():
    job = SpillingJob(parts=(steady(2),), steps=1000, epoch=50, room_mib=200, save_seconds=1000).run()
    assert [kind for kind in job.kinds if kind != "growth"] == ["leak", "spill"]
    assert 0.8 * job.step_of("spill") <= max(step for step, _ in job.saves if step <= job.step_of("spill"))


@pytest.mark.parametrize("where", ["step", "validation"])
def test_outputs_that_are_too_big_are_spilled_in_every_epoch_with_one_card(where):
    outputs = steady(4, where=where, emptied="epoch" if where == "step" else where)
    lengths = {"epoch": 150} if where == "step" else {"epoch": 20, "validation": 150}
    job = SpillingJob(parts=(outputs, steady(0.05)), steps=6 * lengths["epoch"], room_mib=250, **lengths).run()
    assert (job.end, job.kinds.count("spill")) == ("finished", 1)
    assert job.count(do.Spill) >= 12


@pytest.mark.parametrize(("are_small", "mib"), [(True, 100), (False, 365)])
def test_only_small_buffers_are_spilled_while_most_of_the_room_is_left(are_small, mib):
    job = SpillingJob(parts=(steady(1),), steps=1000, room_mib=400, are_small=are_small).run()
    assert (job.end, job.step_of("spill")) == ("finished", pytest.approx(mib, abs=15))


def test_a_spill_that_moved_nothing_is_tried_once_more_before_a_stop():
    assert SpillingJob(parts=(steady(2),), steps=400, room_mib=200, in_use_at=(1, 2)).run().end == "finished"


def test_a_ring_that_is_too_big_is_spilled_for_as_long_as_it_turns():
    job = SpillingJob(parts=(steady(2, capacity=400),), steps=2000, room_mib=200).run()
    assert job.end == "finished"
    assert 15 < job.count(do.Spill) < 30


def test_the_card_of_a_validation_run_says_how_much_room_it_needs():
    outputs = steady(4, where="validation", emptied="validation")
    job = SpillingJob(parts=(outputs,), steps=40, epoch=20, validation=200, room_mib=250).run()
    rows = dict(next(message for _, message in job.told if message.kind == "spill").card.rows)
    assert rows["Too big"].endswith("it needs about 800 MiB")
    assert "clear" not in rows["Fix"]


@pytest.mark.parametrize(
    "trouble",
    [{"disk_mib": 500}, {"parts": (steady(2), steady(1))}, {"movable": ()}, {"copies": True}],
    ids=["full_disk", "a_part_that_stays", "nothing_movable", "copied_in_each_step"],
)
def test_when_spills_no_longer_help_the_job_is_saved_and_stopped(trouble):
    job = SpillingJob(**{"parts": (steady(2),), "steps": 2000, "room_mib": 200, **trouble}).run()
    assert (job.end, job.saved) == ("stopped", job.steps_run)
    assert job.count(do.Spill) < 30
    assert len(reported(job, reports.CannotSpill)) == ("disk_mib" in trouble)


def test_a_disk_that_fills_in_a_later_epoch_is_a_stop_too():
    parts = (steady(4, emptied="epoch"), steady(0.5))
    job = SpillingJob(parts=parts, movable=(0, 1), steps=3000, epoch=150, room_mib=250, disk_mib=600).run()
    assert job.end == "stopped"
    assert job.steps_run > 300


@pytest.mark.parametrize(("parts", "disk_mib"), [((steady(2),), 2000), ((steady(2), steady(0.25)), 1_000_000)])
def test_the_forecast_counts_the_disk_and_what_cannot_go_there(parts, disk_mib):
    end = SpillingJob(parts=parts, steps=5000, epoch=50, room_mib=300, disk_mib=disk_mib).run().steps_run
    job = SpillingJob(parts=parts, steps=500, epoch=50, room_mib=300, disk_mib=disk_mib).run()
    assert job.controller.steps_left() == pytest.approx(end - 500, rel=0.25)


@dataclass
class JobThatMaySpill(Job):
    def _observe(self, moment):
        return replace(super()._observe(moment), can_spill=True)


@pytest.mark.parametrize(
    "holder",
    [
        Holder("native", 1, traits={"cause": "native"}),
        Holder("workers", 1, is_in_workers=True),
        Holder("garbage", 1, traits={"cause": "reference_cycles", "release": "gc.collect"}),
    ],
    ids=lambda holder: holder.name,
)
def test_growth_that_has_another_remedy_or_no_holder_is_not_spilled(holder):
    assert JobThatMaySpill([holder], steps=600, room_mib=200).run().count(do.Spill) == 0
