"""A calm step reads little, and has to lose nothing by it. The device is simulated."""

import math
import mmap
import os
from types import SimpleNamespace

import pytest
from torch import nn

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from guardtrain.engine.observe.calm_steps import CalmSteps
from guardtrain.policy.controller import Controller
from guardtrain.policy.observations import Observation
from guardtrain.sensing import host
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.readers import Samples
from tests.training import MIB, Model, curves, fit, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
USED = "memory/host/used_mib"


@pytest.fixture(autouse=True)
def roomy_shm(clock, monkeypatch):
    monkeypatch.setattr(host, "shm_usage", lambda: (0, 8192 * MIB))


def pages(mib):
    """Not from malloc, so that they come and go whatever holes the heap has."""
    memory = mmap.mmap(-1, int(mib * MIB), mmap.MAP_PRIVATE)
    memory[:: mmap.PAGESIZE] = b"x" * len(range(0, len(memory), mmap.PAGESIZE))
    return memory


@pytest.fixture
def observations(monkeypatch):
    seen, decide = [], Controller.decide
    monkeypatch.setattr(Controller, "decide", lambda self, now: seen.append(now) or decide(self, now))
    return lambda: [each for each in seen if isinstance(each, Observation)]


def run(steps, each_step=lambda step: None, **options):
    with Guard(nn.Linear(1, 1), dirpath="log", **options) as guard:
        for step in range(steps):
            each_step(step)
            guard.step()
    return guard


def steps_read_in_full(monkeypatch, steps, each_step=lambda step: None, **options):
    now, full, read = [None], set(), HostSensor.read
    monkeypatch.setattr(HostSensor, "read", lambda self, **kwargs: full.add(now[0]) or read(self, **kwargs))
    run(steps, lambda step: now.__setitem__(0, step) or each_step(step), **options)
    return full


def test_few_steps_are_read_in_full_but_each_has_its_point_and_its_samples(monkeypatch, observations):
    assert len(steps_read_in_full(monkeypatch, 3000)) < 300
    assert [step for step, _ in curves("log")[USED]] == list(range(3000))
    for resource in observations()[0].samples:
        assert sum(len(each.samples[resource]) for each in observations()) == 3000


@pytest.mark.parametrize(("mib", "is_followed_at_once"), [(1.5, False), (4, True)])
def test_a_slight_rise_after_a_long_calm_does_not_start_the_readings_over(mib, is_followed_at_once):
    rules = SimpleNamespace(unit=MIB, sudden_gain=None, least_growth=16 * MIB)
    reader = SimpleNamespace(name="host", level=100 * MIB, room=math.inf, spec=SimpleNamespace(rules=rules))
    plan = CalmSteps()
    plan.allow([reader], 8, math.inf)
    reader.level += mib * MIB
    plan.allow([reader], 256, math.inf)
    assert plan.length == (0 if is_followed_at_once else 31)
    reader.level += mib * MIB
    plan.allow([reader], 260, math.inf)
    assert plan.length == 0


def test_slow_steps_are_all_read_in_full(monkeypatch, clock):
    assert steps_read_in_full(monkeypatch, 200, lambda step: clock.wait(5)) >= set(range(200))


def test_so_are_those_with_little_room_for_descriptors(monkeypatch):
    monkeypatch.setattr(host, "descriptor_limit", lambda: len(os.listdir("/proc/self/fd")) + 30)
    assert steps_read_in_full(monkeypatch, 200) >= set(range(200))


def test_a_jump_and_a_fall_show_in_their_own_steps():
    kept = [None]

    def each_step(step):
        pages(0.1)  # a fall shows after a few page faults
        if step in (600, 700):
            kept[0] = pages(3) if step == 600 else None

    run(800, each_step)
    used = dict(curves("log")[USED])
    assert used[600] - used[599] > 2 and used[699] - used[700] > 2


def test_a_peak_within_a_calm_step_is_observed_in_that_step(observations):
    sensor = HostSensor()
    sensor.read(exact=True)
    sensor.close()
    above = (sensor.peak_rss - sensor.rss) / MIB + 64
    run(700, lambda step: step == 600 and pages(above))
    (reading,) = (each.readings["host"] for each in observations() if each.step == 600)
    assert reading.peak > reading.level + 48 * MIB


@pytest.mark.slow
def test_a_sudden_leak_after_a_long_calm_is_stopped_in_time():
    kept, limit = [], used_now() + 400 * MIB
    with pytest.raises(MemoryLimitReached):
        run(700, lambda step: step >= 600 and kept.append(pages(40)), host_limit=limit)
    assert 6 <= len(kept) <= 10


@pytest.mark.slow
def test_the_highest_batch_of_a_step_is_its_point():
    def each_batch(model, output):
        model.kept = [pages(3)] if model.batches_run == 2 * 300 + 1 else []

    fit(Model(each_batch), MemoryGuard(dirpath="log"), steps=310, accumulate_grad_batches=2)
    used = dict(curves("log")[USED])
    assert used[300] - max(used[299], used[301]) > 2


def test_a_step_that_is_left_out_has_the_level_before_it():
    samples = Samples()
    for steps_run, level in [(5, 1.0), (5, 9.0), (8, 2.0)]:
        samples.add(steps_run, level)
    assert (samples.take(9), samples.take(9), samples.take(11)) == ((1, 1, 1, 2, 2), (), (2, 2))
