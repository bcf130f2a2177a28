"""What is read of a device, and what reading it leaves alone."""

import ctypes

import pytest
import torch

from guardtrain import MemoryGuard
from guardtrain.sensing.device import open_device
from tests.engine.test_calm_steps import steps_read_in_full
from tests.gpu.card import needs_cuda, needs_stand_in
from tests.processes import run_python
from tests.training import MIB, Model, curves, fit

pytestmark = needs_cuda


def test_the_guard_never_synchronises(card):
    class Strict(Model):
        def on_before_optimizer_step(self, optimizer):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

    assert fit(Strict(), MemoryGuard(), steps=20, **card.options).global_step == 20


def test_the_users_peak_counter_is_left_alone(card):
    card.block(300)
    fit(Model(), MemoryGuard(), steps=20, **card.options)
    assert torch.cuda.memory_stats_as_nested_dict(0)["allocated_bytes"]["all"]["peak"] >= 300 * MIB


def read():
    sensor = open_device(torch.device("cuda", 0))
    sensor.read()
    sensor.close()
    return sensor


@needs_stand_in
def test_a_leak_is_followed_with_no_wait_for_the_card(card):
    def waits(*callbacks):
        before = card.driver.card_synchronisations()
        fit(Model(lambda model, _: model.kept.append(card.block(2))), *callbacks, steps=120, **card.options)
        return card.driver.card_synchronisations() - before

    assert waits(MemoryGuard()) == waits()


def test_the_device_is_read_on_every_step(card, monkeypatch):
    kept = []
    card.block(8)  # so that what follows is no new peak
    full = steps_read_in_full(monkeypatch, 700, lambda step: step == 600 and kept.append(card.block(0.5)))
    allocated = dict(curves("log")["memory/cuda/allocated_mib"])
    assert allocated[600] - allocated[599] == 0.5 and len(full) < 200


def test_the_limit_heeds_the_users_memory_fraction(card):
    kept = card.block(2)
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert read().limit == card.total / 2 + read().other
    del kept


@needs_stand_in
@pytest.mark.parametrize("bindings", ["current", "old", "broken"])
def test_nvml_tells_another_process_from_this_one_and_is_never_needed(card, monkeypatch, bindings):
    import pynvml

    def by_uuid(uuid, usual=pynvml.nvmlDeviceGetHandleByUUID):
        if bindings == "broken" or (bindings == "old" and not isinstance(uuid, bytes)):
            raise TypeError("bytes or integer address expected instead of str instance")
        return usual(uuid)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    kept = card.block(2)
    card.driver.card_set_others(ctypes.c_size_t(1024 * MIB))
    others_as_ours = 1024 * MIB if bindings == "broken" else 0
    assert (read().other, read().limit) == (520 * MIB + others_as_ours, card.total - 1024 * MIB + others_as_ours)
    del kept


def test_what_is_free_in_a_private_pool_is_not_room_and_the_users_history_is_not_read(card, monkeypatch):
    card.fill(0.5, cached=True)
    assert read().pooled == 0
    card.record_graph(2048)
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: pytest.fail("this reads the user's history"))
    assert read().pooled == pytest.approx(2048 * MIB, rel=0.01)


UNIFIED_JOB = """
import ctypes, sys, torch, psutil
if sys.argv[1] == "without":
    sys.modules["pynvml"] = None
usual = psutil.virtual_memory()
psutil.virtual_memory = lambda: usual._replace(available=7 * 2**30 - torch.cuda.memory_reserved())
from guardtrain import MemoryGuard
from tests.training import Model, block, fit, kinds

def reads_files(model, output):
    ctypes.CDLL("libcuda.so.1").card_set_file_cache(ctypes.c_size_t(30 * 2**20 * model.global_step))
    model.kept.append(block(float(sys.argv[2]), device="cuda"))
    block(1024, device="cuda")

fit(Model(reads_files), guard := MemoryGuard(), steps=400, accelerator="cuda")
print(sorted(set(kinds(guard))), [each.holder for each in guard.diagnoses])
"""


@needs_stand_in
@pytest.mark.parametrize(
    ("nvml", "mib", "told"), [("without", 0, "[] []"), ("with", 2, "['growth', 'leak'] ['model.kept']")]
)
def test_on_unified_memory_the_file_cache_takes_no_room(nvml, mib, told):
    assert run_python("-c", UNIFIED_JOB, nvml, mib, env={"CARD_IS_INTEGRATED": "1"}).stdout.strip() == told


PARTS_JOB = """
import torch
from guardtrain import MemoryGuard
from tests.compiling.test_parts import Backend, Distilled, compile_by_hand
from tests.training import block, fit, kinds
kept, model, guard = [], Distilled(), MemoryGuard(max_growth="32MiB")
compile_by_hand(model, Backend("encoder", leak=lambda mib: kept.append(block(mib, device="cuda"))))
fit(model, guard, steps=120, accelerator="cuda")
print(*guard.rungs.values(), *kinds(guard))
"""


def test_under_cuda_malloc_async_the_part_that_leaks_is_found_too():
    done = run_python("-c", PARTS_JOB, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert done.stdout.split() == ["user", "aot_eager", "user", "growth", "fallback", "leak"]
