"""Every device here is simulated."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from guardtrain import MemoryGuard
from guardtrain.common.sizes import GIB, MIB
from guardtrain.compiling.rungs import parse_rung
from guardtrain.sensing.device import open_device
from tests.device_checks import DeviceChecks
from tests.sensing.simulated_card import SimulatedCard
from tests.training import Model, fit, kinds, leak_natively


@pytest.fixture
def card(monkeypatch, clock):
    return SimulatedCard(monkeypatch, clock)


@pytest.mark.slow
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


@pytest.mark.slow
def test_leaving_a_cuda_graph_rung_releases_its_pools(card, monkeypatch):
    def fails(graph, inputs, options):
        raise RuntimeError("cannot capture")

    guard = MemoryGuard(compile={"backend": fails, "options": {"triton.cudagraphs": True}}, fallback="eager")
    fit(Model(lambda model, _: model.global_step or card.fill(0.5, cached=True)), guard, steps=3)
    assert (guard.rung, card.reserved) == ("eager", 2 * MIB)


@pytest.mark.parametrize("counts_pools", [True, False])
def test_what_is_free_in_a_private_pool_is_not_room(card, monkeypatch, counts_pools):
    monkeypatch.delitem(sys.modules, "torch._inductor.cudagraph_trees", raising=False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", "as a recording by hand leaves it")
    card.counts_pools = counts_pools
    card.fill(0.5, cached=True)
    assert read().pooled == 0
    card.record_graph(2048)
    assert read().pooled == 2 * GIB


class Graphs:
    """A backend that leaks on the host. With CUDA graphs its activations lie in a pool, which a reset may free."""

    __name__ = "graphs"

    def __init__(self, card, activations_mib, *, can_be_freed=True):
        self._card, self._mib, self._can_be_freed = card, activations_mib, can_be_freed
        self.rung = {"backend": self, "options": {"triton.cudagraphs": True}}

    def __call__(self, graph, inputs, options):
        if options["triton.cudagraphs"] and not self._card.pool:
            self._card.record_graph(self._mib)
        return lambda *args: (options["triton.cudagraphs"] and leak_natively(0.5), graph(*args))[1]

    def reset(self):
        self._card.are_graphs_alive = not self._can_be_freed


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize(
    ("pool_mib", "can_be_freed", "rung", "told"),
    [
        (4096, True, "eager", "ended on 'eager'"),
        (4096, False, "graphs", "could not be freed"),
        (2048, False, "eager", "ended on 'eager'"),
        (5120, True, "graphs", "no room for eager"),
    ],
)
def test_a_step_down_from_cuda_graphs_to_eager_never_runs_out(card, pool_mib, can_be_freed, rung, told):
    resting, graphs = card.block(1024), Graphs(card, pool_mib, can_be_freed=can_be_freed)
    guard = MemoryGuard(compile=graphs.rung, fallback="eager", max_growth="12MiB")
    trainer = fit(Model(lambda *_: guard.rung == "eager" and card.block(pool_mib * 4 / 3)), guard, steps=80)
    assert (trainer.global_step, guard.rung) == (80, rung)
    assert any(told in each.message for each in guard.events)
    del resting


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize("by_hand", [False, True])
def test_cuda_graphs_that_keep_memory_are_dropped_and_the_backend_stays(card, by_hand):
    model, rung = Model(), Graphs(card, 512).rung
    if by_hand:
        model.net = torch.compile(model.net, **rung)
    fit(model, guard := MemoryGuard(compile=None if by_hand else rung, max_growth="12MiB"), steps=80)
    assert (guard.rungs, kinds(guard), card.pool) == ({"net": "graphs"}, ["growth", "fallback", "leak"], 0)
    assert "without CUDA graphs, where the job stays" in guard.events[-1].message


@pytest.mark.parametrize(
    ("given", "label"), [("max-autotune", "inductor:max-autotune-no-cudagraphs"), ("reduce-overhead", "inductor")]
)
def test_each_mode_with_cuda_graphs_has_its_like_without_them(given, label):
    rung = parse_rung(given).without_cuda_graphs()
    assert (rung.label, rung.uses_cuda_graphs, rung) == (label, False, parse_rung(label))


def test_xpu_and_mps_report_what_they_have(card, monkeypatch):
    kept = card.block(8)
    monkeypatch.setattr(torch.xpu, "memory_stats_as_nested_dict", torch.cuda.memory_stats_as_nested_dict)
    monkeypatch.setattr(torch.xpu, "mem_get_info", torch.cuda.mem_get_info)
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda device: 1.0, raising=False)
    for name, size in (("current_allocated", kept.nbytes), ("driver_allocated", GIB), ("recommended_max", 8 * GIB)):
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    for sensor in (read("xpu:0"), read("mps")):
        assert (sensor.allocated, sensor.peak, sensor.limit) == (8 * MIB, 8 * MIB, 8 * GIB)
