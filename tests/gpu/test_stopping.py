"""A job that fills the device is stopped before an allocation fails."""

from pathlib import Path

import lightning.pytorch as L
import pytest
import torch

from guardtrain import MemoryGuard, MemoryLimitReached, torch_internals
from tests.gpu.card import needs_cuda, needs_stand_in
from tests.launchers import ENV, free_port, seen_by
from tests.processes import run_python
from tests.training import MIB, Model, fit, kinds

pytestmark = needs_cuda


def test_a_leak_is_stopped_before_it_fills_the_card(card):
    model = Model(lambda model, _: model.kept.append(card.block(card.total / MIB / 200)))
    with pytest.raises(MemoryLimitReached, match=r"model\.kept") as caught:
        fit(model, MemoryGuard(), steps=1000, **card.options)
    assert len(model.kept) > 160
    assert torch.load(caught.value.checkpoint, map_location="cpu")["global_step"] == len(model.kept)


def test_a_leak_beside_a_graphs_pool_is_stopped_before_it_runs_out(card):
    def leaks(model, output):
        if not model.global_step:
            card.record_graph(card.total / MIB / 4)
        model.kept.append(card.block(card.total / MIB / 205))

    model, guard = Model(leaks), MemoryGuard()
    with pytest.raises(MemoryLimitReached, match=r"model\.kept"):
        fit(model, guard, steps=1000, **card.options)
    assert "oom" not in kinds(guard) and len(model.kept) > 115


def test_device_limit_bounds_the_peak_and_what_lies_outside_the_allocator(card):
    free, total = torch.cuda.mem_get_info(0)
    in_use = total - free - torch.cuda.memory_reserved(0) + torch.cuda.memory_allocated(0)
    model = Model(lambda model, output: (model.kept.append(card.block(2)), card.block(100)))
    with pytest.raises(MemoryLimitReached, match="device_limit"):
        fit(model, MemoryGuard(device_limit=in_use + 600 * MIB), steps=1000, **card.options)
    assert 100 < len(model.kept) <= 250


def test_a_validations_peak_past_device_limit_is_seen_at_the_next_step(card):
    free, total = torch.cuda.mem_get_info(0)
    in_use = total - free - torch.cuda.memory_reserved(0) + torch.cuda.memory_allocated(0)
    model, guard = Model(), MemoryGuard(device_limit=in_use + 600 * MIB)
    model.on_validation_start = lambda: model.global_step and card.block(800)
    with pytest.raises(MemoryLimitReached, match=r"after step 40: .*device_limit"):
        fit(model, guard, steps=100, epoch=40, validation=1, **card.options)


def keeping(card, mib, swing_mib=0):
    return Model(lambda model, _: (model.kept.append(card.block(mib)), card.block(swing_mib)))


def steps_of_pairs(card):
    """Two blocks of 7.1 MiB fit into a segment of 20 MiB."""
    return torch.cuda.mem_get_info()[0] / (10 * MIB)


@needs_stand_in
@pytest.mark.parametrize("user_records", [False, True])
def test_the_forecast_and_the_stop_count_the_allocators_rounding(card, user_records, monkeypatch):
    if user_records:
        monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: pytest.fail("this reads the user's history"))
    model, guard, expected = keeping(card, 7.1), MemoryGuard(), steps_of_pairs(card)
    torch.cuda.memory._record_memory_history("all" if user_records else None, max_entries=100_000)
    with pytest.raises(MemoryLimitReached, match="pieces that the allocator cannot use"):
        fit(model, guard, steps=1000, **card.options)
    assert torch_internals.is_recording_allocations() == user_records
    leak = next(event for event in guard.events if event.kind == "leak")
    assert leak.step + leak.diagnosis.steps_left == pytest.approx(expected, rel=0.05)
    assert 0.9 * expected < len(model.kept) <= expected and "oom" not in kinds(guard)


@needs_stand_in
def test_a_job_whose_last_step_just_fits_is_not_stopped(card):
    bare = keeping(card, 7.1)
    with pytest.raises(torch.OutOfMemoryError):
        fit(bare, steps=1000, **card.options)
    steps = len(bare.kept)
    del bare
    card.empty()
    assert fit(keeping(card, 7.1), MemoryGuard(), steps=steps, **card.options).global_step == steps


@needs_stand_in
@pytest.mark.parametrize("every", [1, 7])
def test_validation_runs_do_not_hide_the_end_of_the_room(card, every):
    model, guard = keeping(card, 7.1), MemoryGuard()
    with pytest.raises(MemoryLimitReached):
        fit(model, guard, steps=1000, validation=2, val_check_interval=every, **card.options)
    assert "oom" not in kinds(guard)


@needs_stand_in
def test_a_short_last_step_is_not_counted_as_a_whole_one(card):
    bare = keeping(card, 7.1)
    with pytest.raises(torch.OutOfMemoryError):
        fit(bare, steps=1000, accumulate_grad_batches=16, **card.options)
    batches = len(bare.kept)
    del bare
    card.empty()
    model = keeping(card, 7.1)
    fit(model, MemoryGuard(), steps=-1, epoch=batches, max_epochs=1, accumulate_grad_batches=16, **card.options)
    assert batches % 16 and len(model.kept) == batches


def test_a_leak_beside_outputs_that_each_epoch_clears_is_stopped(card):
    mib, outputs = card.total / MIB, []
    model = Model(lambda model, _: (model.kept.append(card.block(mib / 700)), outputs.append(card.block(mib / 270))))
    model.on_train_epoch_end = outputs.clear
    with pytest.raises(MemoryLimitReached):
        fit(model, guard := MemoryGuard(), steps=2000, epoch=60, **card.options)
    assert "oom" not in kinds(guard)


def test_a_leak_is_stopped_before_a_validation_run_that_needs_more_than_a_step(card):
    model, guard = keeping(card, 7.1 * card.total / (8192 * MIB)), MemoryGuard()  # any card is full within the run
    model.validation_step = lambda *_: [card.block(card.total / MIB / 16) for _ in range(4)] and None
    with pytest.raises(MemoryLimitReached):
        fit(model, guard, steps=2000, epoch=40, validation=2, **card.options)
    assert "oom" not in kinds(guard)


class ResetsThePeak(L.Callback):
    def __init__(self, reset):
        self.reset, self.peaks = reset, []

    def on_train_batch_end(self, *_):
        self.peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        self.reset()


# torch 2.6 has only the first.
RESETS = [getattr(module, "reset_peak_memory_stats", None) for module in (torch.cuda, torch.accelerator)]


@pytest.mark.parametrize("reset", list(filter(None, RESETS)))
@pytest.mark.parametrize("limit", [None, "75%"])
def test_a_reset_of_the_peak_counter_hides_no_swing(card, reset, limit):
    mib, resets, usual = card.total / MIB, ResetsThePeak(reset), torch._C._cuda_resetPeakMemoryStats
    model, guard = keeping(card, mib / 200, swing_mib=0.35 * mib), MemoryGuard(device_limit=limit)
    with pytest.raises(MemoryLimitReached):
        fit(model, resets, guard, steps=400, **card.options)
    assert "oom" not in kinds(guard) and len(model.kept) < (80 if limit else 130)
    assert resets.peaks[-1] == pytest.approx(0.35 * card.total, rel=0.01)
    assert torch._C._cuda_resetPeakMemoryStats is usual


def test_a_recording_that_the_user_begins_is_left_running(card):
    def records_once_the_guard_does(model, output):
        model.kept.append(card.block(8))
        if torch_internals.is_recording_allocations() and not begun:
            begun.append(model.global_step)
            torch.cuda.memory._record_memory_history()

    begun = []
    fit(Model(records_once_the_guard_does), MemoryGuard(), steps=40, **card.options)
    (history,) = torch.cuda.memory._snapshot()["device_traces"]
    assert sum(entry["action"] == "alloc" and entry["size"] == 8 * MIB for entry in history) == 39 - begun[0]


TWO_CARDS = """
import json, torch
from lightning.pytorch.strategies import DDPStrategy
from guardtrain import MemoryGuard, MemoryLimitReached
from tests.training import Model, fit

def leaks_on_the_second(model, output):
    if model.global_rank == 1:
        model.kept.append(torch.empty(int(7.1 * 2**20), dtype=torch.uint8, device=model.device))

model, guard = Model(leaks_on_the_second), MemoryGuard()
try:
    fit(model, guard, steps=1000, accelerator="cuda", devices=2, strategy=DDPStrategy(process_group_backend="gloo"))
except MemoryLimitReached as error:
    seen = [model.batches_run, str(error), torch.load(error.checkpoint, map_location="cpu")["global_step"]]
    json.dump(seen, open(f"rank{model.global_rank}.json", "w"))
"""


@needs_stand_in
def test_two_cards_under_gloo_stop_together_for_a_leak_on_one():
    Path("job.py").write_text(TWO_CARDS)
    run_python("job.py", env={**ENV, "MASTER_PORT": str(free_port()), "CARDS": "2", "CARD_MIB": "2048"})
    (steps, message, saved), (others_steps, others_message, _) = seen_by(0), seen_by(1)
    assert 135 < steps == others_steps == saved <= 150
    assert all("on rank 1 cuda:1 memory" in text and "model.kept" in text for text in (message, others_message))
