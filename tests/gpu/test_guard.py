"""The device checks on real hardware. They need a card that nothing else is using."""

import contextlib
import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.device_checks import DeviceChecks
from tests.engine.test_out_of_memory import FailsIn
from tests.processes import run_python
from tests.resume.position import jobs
from tests.training import MIB, Model, assert_same_weights, fit, kinds, leak_natively

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class RealCard:
    def __init__(self):
        self.options = {"accelerator": "cuda"}
        fit(Model(), steps=1, **self.options)  # starts the context, and cuBLAS
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.total = torch.cuda.mem_get_info()[1]
        self._driver, self._taken, self._graphs = ctypes.CDLL("libcuda.so.1"), [], []

    def block(self, mib):
        return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")

    def fill(self, share, cached=False):
        missing = torch.cuda.mem_get_info()[0] - (1 - share) * self.total
        if not cached:
            return self.block(missing / MIB)
        # A block for another stream cannot reuse the cache, so each call adds to `reserved`.
        with torch.cuda.stream(torch.cuda.Stream()):
            self.block(max(1, missing / MIB))
        return None

    def record_graph(self, mib):
        self._graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(self._graphs[-1]):
            self.block(mib).zero_()

    def take_from_driver(self, mib):
        self._taken.append(ctypes.c_uint64())
        assert self._driver.cuMemAlloc_v2(ctypes.byref(self._taken[-1]), ctypes.c_size_t(mib * MIB)) == 0

    def close(self):
        self._graphs.clear()
        for address in self._taken:
            self._driver.cuMemFree_v2(address)


@pytest.fixture
def card():
    with contextlib.closing(RealCard()) as card:
        yield card


class TestOnHardware(DeviceChecks):
    pass


def test_the_guard_never_synchronises(card):
    class Strict(Model):
        def on_before_optimizer_step(self, optimizer):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

    assert fit(Strict(), MemoryGuard(), steps=20, **card.options).global_step == 20


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_each_mode_trains_as_eager_does(card, mode):
    model, eager, guard = Model(), Model(), MemoryGuard(compile=mode)
    fit(model, guard, steps=20, **card.options)
    fit(eager, steps=20, **card.options)
    assert guard.events == []
    assert_same_weights(model, eager, 1e-4)


@pytest.mark.usefixtures("as_the_first_fit")
def test_a_leak_is_stopped_before_it_fills_the_card(card):
    model = Model(lambda model, _: model.kept.append(card.block(card.total / MIB / 200)))
    with pytest.raises(MemoryLimitReached, match=r"model\.kept") as caught:
        fit(model, MemoryGuard(), steps=1000, **card.options)
    assert len(model.kept) > 160
    assert torch.load(caught.value.checkpoint, map_location="cpu")["global_step"] == len(model.kept)


@pytest.mark.usefixtures("as_the_first_fit")
def test_fragmentation_is_told_from_an_oversized_batch(card):
    def splinter(model, output):
        if model.global_step == 5:
            eighth = card.total / MIB / 8
            whole = [card.block(eighth) for _ in range(7)]
            del whole
            pieces = [card.block(eighth / 2.1) for _ in range(14)]
            del pieces[::2]
            card.block(2 * eighth)

    guard = MemoryGuard()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(splinter), guard, **card.options)
    assert "ran out: fragmentation" in guard.events[0].message


@pytest.mark.usefixtures("as_the_first_fit")
def test_leaving_cuda_graphs_frees_their_pools(card):
    def pooled(model, output):
        segments = torch.cuda.memory_snapshot()
        model.kept.append(sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) != (0, 0)))
        if guard.rung != "inductor":
            leak_natively(1)

    model, guard = Model(pooled), MemoryGuard(compile="reduce-overhead", max_growth="48MiB")
    fit(model, guard, steps=250, **card.options)
    assert guard.rung == "inductor"
    assert model.kept[10] > 0 == model.kept[-1]


class Wide(Model):
    """Its activations take about that share of the card."""

    def __init__(self, each_step, card, share):
        super().__init__(each_step)
        width = 2**14
        self.net = nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))
        self.rows = int(share * card.total / (3 * 4 * width))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch.repeat(self.rows // len(batch), 1)


@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize("share", [0.3, 0.45, 0.6])
def test_a_step_down_from_cuda_graphs_to_eager_never_runs_out(card, share):
    guard = MemoryGuard(compile="reduce-overhead", fallback="eager", max_growth="48MiB")
    model = Wide(lambda *_: guard.rung == "eager" or leak_natively(1), card, share)
    assert fit(model, guard, steps=120, **card.options).global_step == 120
    assert guard.rung == "eager" or (share > 0.3 and any("no room for eager" in each.message for each in guard.events))


@pytest.mark.usefixtures("as_the_first_fit")
def test_cuda_graphs_that_multiply_end_on_the_same_mode_without_them(card):
    class Lengthening(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.repeat(2000 + 200 * self.global_step, 1)

    guard = MemoryGuard(compile={"mode": "max-autotune", "dynamic": True}, max_growth="48MiB")
    fit(Lengthening(), guard, steps=300, **card.options)
    assert guard.rungs == {"net": "inductor:max-autotune-no-cudagraphs"}


@pytest.mark.parametrize("compile", [None, "default", "reduce-overhead"])
def test_accumulated_gradients_are_those_of_eager(card, compile):
    model, eager = Model(), Model()
    fit(model, MemoryGuard(compile=compile), steps=10, accumulate_grad_batches=3, **card.options)
    fit(eager, steps=10, accumulate_grad_batches=3, **card.options)
    assert_same_weights(model, eager, 1e-4 if compile else 0.0)


@pytest.mark.usefixtures("as_the_first_fit")
def test_overwritten_gradients_hinder_neither_diagnosis_nor_stop(card):
    model = Model(lambda model, _: model.kept.append(card.block(card.total / MIB / 200)))
    guard = MemoryGuard(compile="reduce-overhead", fallback=[])
    with pytest.raises(MemoryLimitReached, match=r"model\.kept"):
        fit(model, guard, steps=1000, validation=2, val_check_interval=1, **card.options)


@pytest.mark.usefixtures("as_the_first_fit")
def test_a_diagnosis_leaves_the_weights_as_they_would_be(card):
    def run(*callbacks):
        model = Model(lambda model, output: model.kept.append(card.block(2)), dropout=0.1)
        fit(model, *callbacks, steps=120, precision="16-mixed", **card.options)
        return model

    guard = MemoryGuard()
    assert_same_weights(run(guard), run())
    assert guard.diagnoses[0].location


LEAKING_JOB = """
import sys, torch
from guardtrain import MemoryGuard
from tests.training import Model, block, fit
guard, device = MemoryGuard(), sys.argv[1]
model = Model(lambda model, _: model.kept.append(block(2, device=device)))
fit(model, guard, steps=120, accelerator=device, strategy=sys.argv[2])
print(guard.diagnoses[0].device, guard.diagnoses[0].holder, torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.parametrize(
    ("allocator", "strategy"), [("backend:cudaMallocAsync", "auto"), ("expandable_segments:True", "auto"), ("", "ddp")]
)
def test_other_allocators_and_nccl(allocator, strategy):
    done = run_python("-c", LEAKING_JOB, "cuda", strategy, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert done.stdout.split()[-3:] == ["cuda:0", "model.kept", "True"]


def test_a_run_on_the_cpu_starts_no_context():
    assert run_python("-c", LEAKING_JOB, "cpu", "auto").stdout.split()[-3:] == ["cpu", "model.kept", "False"]


def test_a_resume_restores_the_devices_generator_and_a_batch_is_skipped():
    data = lambda: DataLoader(jobs.Samples(12), 2, shuffle=True, num_workers=1, pin_memory=True)  # noqa: E731
    whole = jobs.start(data, accelerator="cuda")
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        jobs.start(data, FailsIn("on_before_backward", 8), MemoryGuard(resume=True), accelerator="cuda")
    assert_same_weights(jobs.start(data, MemoryGuard(resume=True), accelerator="cuda"), whole)
    model = Model(lambda model, _: model.batches_run == 3 and torch.empty(2**50, device="cuda"))
    fit(model, guard := MemoryGuard(on_oom="skip"), steps=5, accelerator="cuda")
    assert kinds(guard) == ["skip"]
