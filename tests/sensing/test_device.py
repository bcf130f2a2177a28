"""The devices that have no stand-in are SIMULATED here. CUDA is tested in tests/gpu."""

import pytest
import torch

from guardtrain.common.sizes import GIB, MIB
from guardtrain.sensing.device import open_device


def read(device):
    sensor = open_device(torch.device(device))
    sensor.read()
    sensor.close()
    return sensor


def counters(allocated, reserved):
    return {
        "allocated_bytes": {"all": {"current": allocated, "peak": allocated}},
        "reserved_bytes": {"all": {"current": reserved}},
    }


@pytest.mark.parametrize("stats", [{}, counters(0, 0)])
def test_the_driver_is_not_asked_before_there_is_a_context(monkeypatch, stats):
    monkeypatch.setattr(torch.xpu, "memory_stats_as_nested_dict", lambda device: stats)
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda device: pytest.fail("this starts a context"))
    assert (read("xpu:0").allocated, read("xpu:0").other) == (0, 0)


def test_xpu_and_mps_report_what_they_have(monkeypatch):
    monkeypatch.setattr(torch.xpu, "memory_stats_as_nested_dict", lambda device: counters(8 * MIB, 20 * MIB))
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda device: (7 * GIB, 8 * GIB))
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda device: 1.0, raising=False)
    for name, size in (("current_allocated", 8 * MIB), ("driver_allocated", GIB), ("recommended_max", 8 * GIB)):
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    for sensor in (read("xpu:0"), read("mps")):
        assert (sensor.allocated, sensor.peak, sensor.limit) == (8 * MIB, 8 * MIB, 8 * GIB)
