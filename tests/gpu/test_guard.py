"""The device checks on real hardware. They need a card that nothing else is using."""

import gc

import pytest
import torch

from guardtrain import MemoryGuard
from tests.device_checks import DeviceChecks
from tests.training import MIB, Model, assert_same_weights, fit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class RealCard:
    def __init__(self):
        self.options = {"accelerator": "cuda"}
        fit(Model(), steps=1, **self.options)  # starts the context, and cuBLAS
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.total = torch.cuda.mem_get_info()[1]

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


@pytest.fixture
def card():
    return RealCard()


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
