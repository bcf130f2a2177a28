"""Every device here is simulated."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from guardtrain import MemoryGuard
from guardtrain.sensors.device import open_device
from guardtrain.sizes import GIB, MIB
from tests.device_checks import DeviceChecks
from tests.sensors.simulated_card import SimulatedCard
from tests.training import Model, fit, kinds


@pytest.fixture
def card(monkeypatch, clock):
    return SimulatedCard(monkeypatch, clock)


class TestOnASimulatedCard(DeviceChecks):
    pass


def read(device="cuda:0"):
    sensor = open_device(torch.device(device))
    sensor.read()
    sensor.close()
    return sensor


def test_the_driver_is_not_asked_before_there_is_a_context(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: pytest.fail("this starts a context"))
    card.reserved = 0
    assert read().other == 0
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: {})
    assert read().allocated == 0


def test_the_limit_heeds_the_users_memory_fraction(card):
    assert (read().other, read().limit) == (600 * MIB, 8 * GIB)
    card.fraction = 0.5
    assert read().limit == 4 * GIB + 600 * MIB


def test_with_nvml_another_process_lowers_the_limit_and_is_not_counted_as_ours(card, monkeypatch):
    card.context += GIB
    processes = [SimpleNamespace(pid=1, usedGpuMemory=GIB), SimpleNamespace(pid=os.getpid(), usedGpuMemory=602 * MIB)]
    nvml = SimpleNamespace(nvmlInit=int, nvmlShutdown=int, NVMLError=OSError, nvmlDeviceGetHandleByUUID=str)
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: processes
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="0"))
    assert (read().other, read().limit) == (600 * MIB, 7 * GIB)


def test_fragmentation_is_told_from_a_leak(card):
    def retries(model, output):
        card.retries += 1
        card.reserved, card.stranded = 7 * GIB, 3 * GIB
        if model.global_step == 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    guard = MemoryGuard()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(retries), guard)
    assert kinds(guard) == ["notice", "oom"]
    assert all("expandable_segments" in event.message for event in guard.events)
    assert (guard.diagnoses[0].cause, guard.diagnoses[0].device) == ("allocator", "cuda:0")


def test_leaving_a_cuda_graph_rung_releases_its_pools(card, monkeypatch):
    def fails(graph, inputs, options):
        raise RuntimeError("cannot capture")

    guard = MemoryGuard(compile={"backend": fails, "options": {"triton.cudagraphs": True}}, fallback="eager")
    fit(Model(lambda model, _: model.global_step or card.fill(0.5, cached=True)), guard, steps=3)
    assert (guard.rung, card.reserved) == ("eager", 2 * MIB)


def test_xpu_and_mps_report_what_they_have(card, monkeypatch):
    kept = card.block(8)
    monkeypatch.setattr(torch.xpu, "memory_stats_as_nested_dict", torch.cuda.memory_stats_as_nested_dict)
    monkeypatch.setattr(torch.xpu, "mem_get_info", torch.cuda.mem_get_info)
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda device: 1.0, raising=False)
    for name, size in (("current_allocated", kept.nbytes), ("driver_allocated", GIB), ("recommended_max", 8 * GIB)):
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    for sensor in (read("xpu:0"), read("mps")):
        assert (sensor.allocated, sensor.peak, sensor.limit) == (8 * MIB, 8 * MIB, 8 * GIB)
