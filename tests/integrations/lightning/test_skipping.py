"""on_oom="skip", with allocations that really fail."""

import weakref
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from guardtrain import MemoryGuard
from tests.engine.test_out_of_memory import FailsIn
from tests.jobs.skipping_ranks import FAILURES, run_out
from tests.launchers import no_launcher, seen_by
from tests.training import Model, assert_same_weights, block, fit, kinds

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def failing(phase, *numbers):
    def each_step(model, output):
        if model.batches_run - 1 in numbers:
            model.kept.append(weakref.ref(large := block(1)))
            hook = model.net[0].weight.register_hook(lambda _: (hook.remove(), large, run_out()))
            if phase == "forward":
                hook.remove()
                run_out()

    return Model(each_step)


class LeavesOut(Model):
    def __init__(self, *numbers):
        super().__init__()
        self.numbers = numbers

    def training_step(self, batch, batch_idx):
        return None if batch_idx in self.numbers else super().training_step(batch, batch_idx)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`training_step` returned")
@pytest.mark.parametrize(
    ("phase", "accumulation", "number", "left_out", "words"),
    [
        ("forward", 1, 4, [4], "dropped for this step"),
        ("backward", 1, 4, [4], "dropped for this step"),
        ("forward", 3, 3, [3], "steps without this batch, so"),
        ("forward", 3, 5, [5], "steps without this batch, so"),
        ("backward", 3, 4, [3, 4], "without this batch and the 1 before it"),
        ("backward", 3, 5, [3, 4, 5], "dropped for this step"),
    ],
)
def test_the_batch_is_dropped_and_no_part_of_its_gradient_is_used(phase, accumulation, number, left_out, words):
    model, guard, expected = failing(phase, number), MemoryGuard(on_oom="skip"), LeavesOut(*left_out)
    fit(
        model,
        guard,
        steps=6,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=9e9,
        gradient_clip_algorithm="value",
    )
    fit(expected, steps=6, accumulate_grad_batches=accumulation)
    assert_same_weights(model, expected)
    (event,) = guard.events
    assert (event.kind, event.step, model.kept[0]()) == ("skip", number // accumulation, None)
    assert all(each in event.message for each in (f"batch {number} of epoch 0", "[8, 16]", f"in {phase}", words))


@pytest.mark.parametrize(("phase", "number", "steps"), [("forward", 3, 4), ("backward", 3, 3), ("backward", 2, 4)])
def test_a_gradient_scaler_steps_if_and_only_if_there_is_a_gradient(phase, number, steps):
    scaled = MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu", init_scale=4))
    trainer = fit(
        failing(phase, number), MemoryGuard(on_oom="skip"), steps=4, accumulate_grad_batches=2, plugins=scaled
    )
    assert {int(each["step"]) for each in trainer.optimizers[0].state.values()} == {steps}


@pytest.mark.filterwarnings("ignore:`training_step` returned")
def test_a_gradient_scaler_does_not_step_for_a_batch_that_returned_nothing():
    model = LeavesOut(2)
    model.each_step = lambda model, _: model.batches_run == 3 and run_out()
    scaled = MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu", init_scale=4))
    trainer = fit(model, guard := MemoryGuard(on_oom="skip"), steps=4, accumulate_grad_batches=2, plugins=scaled)
    assert kinds(guard) == ["skip"] and {int(each["step"]) for each in trainer.optimizers[0].state.values()} == {3}


def test_a_healthy_run_is_as_without_it_and_another_error_goes_through():
    fit(model := Model(dropout=0.5), MemoryGuard(on_oom="skip"), steps=5)
    fit(plain := Model(dropout=0.5), steps=5)
    assert_same_weights(model, plain)
    with pytest.raises(ZeroDivisionError):
        fit(Model(lambda *_: 1 / 0), guard := MemoryGuard(on_oom="skip"))
    assert guard.events == []


class ByHand(Model):
    def __init__(self):
        super().__init__(lambda model, _: model.batches_run == 3 and run_out())
        self.automatic_optimization = False


class WithLbfgs(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "callbacks", "skips", "why"),
    [
        (lambda: failing("forward", *range(3, 99)), [], 4, "keep failing: 5 of the last 8"),
        (lambda: failing("forward", *range(3, 99, 2)), [], 20, "keep failing: 21 of the last 44"),
        (Model, [FailsIn("on_train_batch_start", 2)], 0, "outside a training batch"),
        (ByHand, [], 0, "manual optimization"),
        (lambda: WithLbfgs(run_out), [], 0, "LBFGS runs a batch several times"),
    ],
)
def test_otherwise_it_raises_and_says_why(make, callbacks, skips, why):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        fit(make(), guard := MemoryGuard(on_oom="skip"), *callbacks)
    assert kinds(guard) == ["skip"] * skips + ["notice", "oom"] and why in guard.events[-2].message


def test_a_failure_within_the_update_is_not_skipped(monkeypatch):
    model = Model(lambda model, _: model.global_step == 3 and monkeypatch.setattr(torch.Tensor, "addcdiv_", run_out))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        fit(model, guard := MemoryGuard(on_oom="skip"))
    assert kinds(guard) == ["notice", "oom"] and guard.events[-1].checkpoint is None


@pytest.mark.long
def test_one_of_two_ranks_fails_and_both_end_with_the_same_weights():
    no_launcher("skipping_ranks.py", "")
    first, second = seen_by(0), seen_by(1)
    for name in ("plain", "accumulated", "unused"):
        assert first[name]["sums"] == second[name]["sums"] and len(first[name]["sums"]) == 12
        assert [rank for rank, _ in first[name]["skips"]] == [1] * len(FAILURES)
    unchanged = [at for at, pair in enumerate(pairwise(first["plain"]["sums"]), start=1) if pair[0] == pair[1]]
    assert unchanged == [at for at, phase in FAILURES.items() if phase == "backward"]
    assert [kind for kind, _ in second["syncs"]] == ["notice", "oom"] and "sync_dist=True" in second["syncs"][0][1]
