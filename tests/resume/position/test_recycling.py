"""Workers that leak are replaced, at the same position and in the same process."""

import gc
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.sensing.host import HostSensor
from tests.processes import run_forked
from tests.resume.position.jobs import Samples, start
from tests.training import MIB, assert_same_weights, block, kinds, used_now

pytestmark = pytest.mark.slow

CHECKS = {}
ROOM_MIB, LENGTH = 200, 60


class Leaky(Samples):
    def __init__(self, mib):
        super().__init__(LENGTH)
        self.mib = mib

    def __getitem__(self, number):
        self.loaded.append(block(self.mib))
        return super().__getitem__(number)


def leaky(mib, **options):
    return lambda: DataLoader(Leaky(mib), shuffle=True, num_workers=2, prefetch_factor=1, **options)


def in_a_small_process(check):
    """What a worker copies from its parent would depend on the tests before."""
    CHECKS[check.__name__] = check

    def test():
        run_forked("-c", f"from {__name__} import run_check; run_check({check.__name__!r})")

    return test


def run_check(name):
    # Workers are read on a time budget, which would leave it to the machine's load how stale a reading is.
    usual = HostSensor.read
    HostSensor.read = lambda self, exact=False: usual(self, exact=True)
    start(leaky(0), max_steps=1)  # loads what the first step would
    gc.freeze()
    CHECKS[name]()


def guard_with_room(**options):
    return MemoryGuard(host_limit=used_now() + ROOM_MIB * MIB, **options)


@pytest.mark.long
@in_a_small_process
def test_workers_that_leak_ten_times_the_room_end_as_if_they_had_not():
    options = {"max_epochs": 2, "limit_val_batches": 0}
    whole = start(leaky(0, persistent_workers=True), **options)
    model = start(leaky(17, persistent_workers=True), guard := guard_with_room(resume=True), **options)
    assert model.trail == whole.trail
    assert_same_weights(model, whole)
    assert kinds(guard).count("release") >= 10 and "stop" not in kinds(guard)
    assert multiprocessing.active_children() == []


@pytest.mark.long
@in_a_small_process
def test_without_resume_each_sample_comes_once_and_no_random_number_twice():
    model = start(leaky(10), guard := guard_with_room(), max_epochs=1)
    rows = torch.tensor([each[2][0] for each in model.trail if each[0] == 0])
    assert sorted(rows[:, 0].tolist()) == list(range(LENGTH)) and len(rows[:, 1].unique()) == LENGTH
    released = [each for each in guard.events if each.kind == "release"]
    assert len(released) >= 2 and "random streams start over" in released[0].message


@in_a_small_process
def test_a_streams_workers_are_not_replaced_since_they_would_leak_on_the_way_back():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Leaky(10).__getitem__, range(LENGTH))

    with pytest.raises(MemoryLimitReached):
        start(lambda: DataLoader(Stream(), num_workers=1), guard := guard_with_room())
    assert "release" not in kinds(guard)
