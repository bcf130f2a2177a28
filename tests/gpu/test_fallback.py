"""Stepping down on a device, and above all from CUDA graphs."""

from pathlib import Path

import pytest
import torch
from torch import nn

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from tests.compiling.test_parts import Backend, Distilled, compile_by_hand
from tests.gpu.card import assert_same_values, needs_cuda
from tests.training import MIB, Model, fit, kinds, leak_natively, leaking_backend, make_batch

pytestmark = needs_cuda


def test_growth_in_compiled_code_falls_back(card):
    kept = []
    backend = leaking_backend(leak=lambda: kept.append(card.block(2)))
    guard = MemoryGuard(compile={"backend": backend}, fallback=["aot_eager", "eager"], max_growth="64MiB")
    fit(Model(), guard, steps=160, **card.options)
    assert (guard.rung, guard.diagnoses[0].cause, guard.diagnoses[0].device) == ("aot_eager", "compile", "cuda:0")


@pytest.mark.parametrize("max_growth", ["32MiB", "256MiB", "2%"])
def test_the_first_step_down_comes_before_a_quarter_more_than_max_growth(card, max_growth):
    kept, mib = [], card.total / MIB / 50 if "%" in max_growth else int(max_growth.removesuffix("MiB"))
    backend = leaking_backend(leak=lambda: kept.append(card.block(mib / 128)))
    guard = MemoryGuard(compile={"backend": backend}, fallback="eager", max_growth=max_growth)
    fit(Model(), guard, steps=160, **card.options)
    assert 110 <= next(each.step for each in guard.events if each.kind == "fallback") < 159


def test_only_the_part_that_leaks_steps_down(card):
    kept, model, guard = [], Distilled(), MemoryGuard(max_growth="32MiB")
    compile_by_hand(model, Backend("encoder", leak=lambda mib: kept.append(card.block(mib))))
    fit(model, guard, steps=120, **card.options)
    assert guard.rungs == {"teacher": "user", "encoder": "aot_eager", "decoder": "user"}
    assert kinds(guard) == ["growth", "fallback", "leak"]


def test_a_card_with_no_room_for_eager_stays_compiled_and_is_stopped(card):
    kept, ballast = [], card.fill(0.95)
    backend = leaking_backend(leak=lambda: kept.append(card.block(card.total / MIB / 4000)))
    model, guard = Model(), MemoryGuard(compile={"backend": backend}, fallback="eager", max_growth="32MiB")
    with pytest.raises(MemoryLimitReached, match="cuda:0 memory") as caught:
        fit(model, guard, steps=1000, **card.options)
    assert "fallback" not in kinds(guard) and "checkpoint" in kinds(guard)
    assert any("will not fall back to eager" in event.message for event in guard.events)
    assert len(kept) == model.batches_run
    assert Path(caught.value.checkpoint).exists()
    del ballast


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_each_mode_trains_as_eager_does(card, mode):
    model, eager, guard = Model(), Model(), MemoryGuard(compile=mode)
    fit(model, guard, steps=20, **card.options)
    fit(eager, steps=20, **card.options)
    assert guard.events == []
    assert_same_values(model, eager, 1e-4)


@pytest.fixture
def graphs_leak(monkeypatch):
    """Each run of a CUDA graph leaks on the host."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    usual = CUDAGraphTreeManager.run
    monkeypatch.setattr(CUDAGraphTreeManager, "run", lambda *args, **named: leak_natively(0.5) or usual(*args, **named))


@pytest.mark.parametrize("in_graphs", [True, False])
def test_growth_outside_the_allocator_is_blamed_on_cuda_graphs_only_if_they_make_it(card, monkeypatch, in_graphs):
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def run(*args, usual=CUDAGraphTreeManager.run, **named):
        if in_graphs:
            card.take_from_driver(2)
        return usual(*args, **named)

    monkeypatch.setattr(CUDAGraphTreeManager, "run", run)
    model = Model(lambda *_: in_graphs or card.take_from_driver(2))
    fit(model, guard := MemoryGuard(compile="reduce-overhead", max_growth="96MiB"), steps=400, **card.options)
    expected = ("compile", "inductor") if in_graphs else ("native", "inductor:reduce-overhead")
    assert (guard.diagnoses[0].cause, guard.rung) == expected
    assert ("fallback" in kinds(guard)) == in_graphs


def pooled_bytes():
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) != (0, 0))


class ReadsItsOutputs(Model):
    """Memory that has gone back to the stand-in card cannot be copied from."""

    logits = None

    def training_step(self, batch, batch_idx):
        self.logits = self.net(batch)
        return {"loss": self.logits.square().mean(), "logits": self.logits}

    def on_train_batch_start(self, batch, batch_idx):
        if self.logits is not None:
            self.logits.cpu()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        outputs["logits"].cpu()
        self.kept.append(pooled_bytes())


@pytest.mark.usefixtures("graphs_leak")
@pytest.mark.parametrize("by_hand", [False, True])
def test_leaving_cuda_graphs_frees_their_pools_but_no_output_that_a_hook_reads(card, by_hand):
    model, guard = ReadsItsOutputs(), MemoryGuard(compile=None if by_hand else "reduce-overhead", max_growth="24MiB")
    if by_hand:
        model.net = torch.compile(model.net, mode="reduce-overhead")
    fit(model, guard, steps=120, **card.options)
    assert (guard.rungs, kinds(guard)) == ({"net": "inductor"}, ["growth", "fallback", "leak"])
    assert model.kept[10] > 0 == model.kept[-1]


@pytest.mark.usefixtures("graphs_leak")
def test_a_plain_loop_can_read_its_output_after_the_step_that_leaves_cuda_graphs(card):
    model = Model().net.cuda()
    compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.SGD(model.parameters())
    with Guard(compiled, max_growth="24MiB") as guard:
        for step in range(120):
            output = compiled(make_batch(step).cuda())
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            output.detach().copy_(torch.full(output.shape, float(step)))  # copies are real on the stand-in too
            guard.step()
            assert output.cpu().unique().tolist() == [step]
    assert (guard.rung, pooled_bytes()) == ("inductor", 0)


class Wide(Model):
    """Its activations take about that share of the card."""

    def __init__(self, each_step, card, share):
        super().__init__(each_step)
        width = 2**14
        self.net = nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))
        self.rows = int(share * card.total / (3 * 4 * width))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch.repeat(self.rows // len(batch), 1)


@pytest.mark.usefixtures("graphs_leak")
@pytest.mark.parametrize("share", [0.3, 0.45, 0.6])
def test_a_step_down_from_cuda_graphs_to_eager_never_runs_out(card, share):
    guard = MemoryGuard(compile="reduce-overhead", fallback="eager", max_growth="48MiB")
    model = Wide(None, card, share)
    assert fit(model, guard, steps=120, **card.options).global_step == 120
    assert guard.rung == "eager" or (
        share > 0.3 and any("will not fall back to eager" in each.message for each in guard.events)
    )


def test_cuda_graphs_that_multiply_end_on_the_same_mode_without_them(card):
    # Autotuning leaves free blocks of the L2 cache's size in the pool, and smaller activations would only fill those.
    first = 2000 + torch.cuda.get_device_properties(0).L2_cache_size // 1024  # a batch has 1 KiB of activations

    class Lengthening(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.repeat(first + 200 * self.global_step, 1)

    guard = MemoryGuard(compile={"mode": "max-autotune", "dynamic": True}, max_growth="48MiB")
    fit(Lengthening(), guard, steps=300, **card.options)
    assert guard.rungs == {"net": "inductor:max-autotune-no-cudagraphs"}


@pytest.mark.parametrize("compile", [None, "default", "reduce-overhead"])
def test_accumulated_gradients_are_those_of_eager(card, compile):
    model, eager = Model(), Model()
    fit(model, MemoryGuard(compile=compile), steps=10, accumulate_grad_batches=3, **card.options)
    fit(eager, steps=10, accumulate_grad_batches=3, **card.options)
    assert_same_values(model, eager, 1e-4 if compile else 0.0)


def test_overwritten_gradients_hinder_neither_diagnosis_nor_stop(card):
    model = Model(lambda model, _: model.kept.append(card.block(card.total / MIB / 200)))
    guard = MemoryGuard(compile="reduce-overhead", fallback=[])
    with pytest.raises(MemoryLimitReached, match=r"model\.kept"):
        fit(model, guard, steps=1000, validation=2, val_check_interval=1, **card.options)


@pytest.mark.usefixtures("graphs_leak")
def test_a_job_whose_pools_cannot_be_freed_keeps_its_rung(card):
    card.record_graph(card.total / MIB * 0.45)  # it is the user's own, and no reset frees it
    guard = MemoryGuard(compile="reduce-overhead", fallback="default", max_growth="24MiB")
    assert fit(Model(), guard, steps=80, **card.options).global_step == 80
    assert guard.rung == "inductor:reduce-overhead"
    assert any("could not be freed" in each.message for each in guard.events)
