"""The guard spares a step the calls of hooks that it does not use, and nobody else may notice."""

import lightning.pytorch as L
from lightning.pytorch.profilers import SimpleProfiler

from guardtrain import MemoryGuard
from tests.training import Model, fit


def test_lightning_calls_no_empty_hook_in_a_step_and_the_hooks_are_back_afterwards():
    guard, profiler = MemoryGuard(), SimpleProfiler()
    fit(Model(), guard, steps=5, profiler=profiler)
    each_step = {name for name, times in profiler.recorded_durations.items() if len(times) == 5}
    called = {name.rpartition(".")[2] for name in each_step if "MemoryGuard" in name}
    assert called == {"on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"}
    assert guard.on_after_backward(None, None) is None


def test_a_subclass_gets_its_calls():
    class Counting(MemoryGuard):
        calls = 0

        def on_after_backward(self, trainer, pl_module):
            super().on_after_backward(trainer, pl_module)
            self.calls += 1

    guard = Counting()
    fit(Model(), guard, steps=5)
    assert guard.calls == 5


def test_a_callback_can_pass_its_calls_on_to_a_guard():
    guard, passed_on = MemoryGuard(), []

    class Wrapper(L.Callback):
        def setup(self, *arguments, **options):
            guard.setup(*arguments, **options)

        def on_after_backward(self, *arguments):
            passed_on.append(guard.on_after_backward(*arguments))

        def teardown(self, *arguments, **options):
            guard.teardown(*arguments, **options)

    fit(Model(), Wrapper(), steps=5)
    assert len(passed_on) == 5
