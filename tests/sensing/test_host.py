import contextlib
import math
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from guardtrain import MemoryGuard
from guardtrain.common.sizes import MIB
from guardtrain.sensing import process
from guardtrain.sensing.host import HostSensor
from tests.processes import SERVER
from tests.training import Model, fit, keep_a_block

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


def read(local_ranks=1):
    with contextlib.closing(HostSensor(local_ranks)) as sensor:
        sensor.read(exact=True)
    return sensor


@pytest.fixture(params=["proc", "psutil"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(process, "USE_PROC", request.param == "proc")


def test_used_counts_anonymous_memory_and_not_mapped_files(either_path, tmp_path):
    np.ones(64 * MIB, dtype=np.uint8).tofile(tmp_path / "data")
    before = read()
    mapped, owned = np.memmap(tmp_path / "data", mode="r"), np.ones(40 * MIB, dtype=np.uint8)
    assert mapped.sum() and owned.sum()
    after = read()
    assert after.used - before.used == pytest.approx(40 * MIB, abs=8 * MIB)
    assert after.rss - before.rss == pytest.approx(104 * MIB, abs=8 * MIB)


def test_allocated_follows_a_threads_heap_that_shrinks_and_grows_again():
    def changes(sensor):
        blocks, levels = [b""] * 160, [sensor.allocated()]
        for size in (MIB // 16, 0) * 2:
            for at in range(160):
                blocks[at] = bytes(size)
            levels.append(sensor.allocated())
        return np.diff(levels) / MIB

    with contextlib.closing(HostSensor()) as sensor, ThreadPoolExecutor(1) as thread:
        assert thread.submit(changes, sensor).result() == pytest.approx([10, -10, 10, -10], abs=1.5)


def copy_on_request(pipe, inherited):
    while pipe.recv():
        inherited += 1
        pipe.send(True)


def test_a_worker_counts_only_what_it_does_not_share(either_path):
    inherited = np.ones(96 * MIB, dtype=np.uint8)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=copy_on_request, args=(theirs, inherited))
    worker.start()
    idle = read().workers
    ours.send(True)
    ours.recv()
    copied = read().workers
    ours.send(False)
    worker.join()
    assert idle < 40 * MIB
    assert copied - idle == pytest.approx(96 * MIB, abs=16 * MIB)
    assert read().workers == 0


def test_in_a_large_process_page_faults_bring_on_the_count_of_shared_pages(monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.workers.LARGE", 0)
    inherited = np.ones(96 * MIB, dtype=np.uint8)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=copy_on_request, args=(theirs, inherited))
    worker.start()
    sensor = HostSensor()
    sensor.read()
    ours.send(True)
    ours.recv()
    sensor.read()
    seen = sensor.children.read(math.inf, sensor.used - sensor.workers, sensor.used - sensor.workers, exact=False)
    ours.send(False)
    worker.join()
    sensor.close()
    assert seen > 80 * MIB


def test_forks_of_a_server_are_not_each_counted_with_all_that_it_has_imported(monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.workers.LARGE", 0)
    workers = [SERVER.Process(target=time.sleep, args=(600,)) for _ in range(3)]
    with contextlib.closing(HostSensor()) as sensor:
        sensor.children.note_room(math.inf)
        for worker in workers:
            worker.start()
        sensor.read()
        resident = sum(rss for _, rss in sensor.children.by_process().values())
    for worker in workers:
        worker.kill()
        worker.join()
    assert sensor.workers < resident / 2


def test_the_whole_guard_works_on_psutil_alone(monkeypatch):
    monkeypatch.setattr(process, "USE_PROC", False)
    monkeypatch.setattr("guardtrain.sensing.heap.glibc", lambda: None)
    guard = MemoryGuard(max_growth="16MiB")
    fit(Model(keep_a_block), guard, steps=120)
    assert guard.diagnoses[0].holder == "model.kept"


def test_time_that_passes_with_few_batches_does_not_put_off_the_count_of_shared_pages(clock, monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.workers.LARGE", math.inf)  # whatever earlier tests have left behind
    inherited = np.ones(96 * MIB, dtype=np.uint8)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=copy_on_request, args=(theirs, inherited))
    worker.start()
    clock.cpu_seconds_a_look = 0.001
    with contextlib.closing(HostSensor()) as sensor:
        for _ in range(10):  # a stalled job, each of whose batches would otherwise double the spacing
            clock.wait(60)
            sensor.read()
        ours.send(True)
        ours.recv()
        for _ in range(26):  # if starting the worker has copied pages, the next count waits for 24 readings
            sensor.read()
    ours.send(False)
    worker.join()
    assert sensor.workers > 80 * MIB


def copy_a_part_on_request(pipe, inherited):
    for part in np.split(inherited, 8):
        pipe.recv()
        part += 1
        pipe.send(None)
    pipe.recv()


def test_fast_steps_do_not_put_off_the_counts_while_a_worker_copies(clock, monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.workers.LARGE", math.inf)
    ours, theirs = multiprocessing.Pipe()
    inherited = np.ones(96 * MIB, dtype=np.uint8)
    worker = multiprocessing.get_context("fork").Process(target=copy_a_part_on_request, args=(theirs, inherited))
    worker.start()
    clock.cpu_seconds_a_look = 100  # no budget allows a second count within the test
    levels = []
    with contextlib.closing(HostSensor()) as sensor:
        sensor.read()
        for part in range(8):
            ours.send(None)
            ours.recv()
            sensor.read(exact=part == 0)  # that one shows that the worker copies
            for _ in range(24):
                sensor.read()
            levels.append(sensor.workers)
    ours.send(None)
    worker.join()
    assert min(np.diff(levels)) > 8 * MIB
