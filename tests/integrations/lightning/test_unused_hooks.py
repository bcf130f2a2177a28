"""The guard spares a step the calls of hooks that it does not use, and nobody else may notice."""

import copy

import lightning.pytorch as L
import pytest
from lightning.pytorch.profilers import SimpleProfiler

from guardtrain import MemoryGuard
from tests.training import Model, fit


def calls_of_each_hook(guard, steps):
    profiler = SimpleProfiler()
    fit(Model(), guard, steps=steps, profiler=profiler)
    calls = {name: len(times) for name, times in profiler.recorded_durations.items() if "MemoryGuard" in name}
    return {name.rpartition(".")[2]: count for name, count in calls.items()}


def test_a_healthy_step_calls_two_hooks_and_the_others_are_back_afterwards():
    guard = MemoryGuard()
    calls = calls_of_each_hook(guard, 30)
    assert {name for name in calls if calls[name] == 30} == {"on_before_optimizer_step", "on_train_batch_end"}
    assert guard.on_after_backward(None, None) is None
    assert guard.on_train_batch_start(None, None, None, 0) is None


@pytest.mark.slow
def test_a_compiled_model_has_the_start_of_each_batch():
    assert calls_of_each_hook(MemoryGuard(compile="aot_eager"), 30)["on_train_batch_start"] == 30


def test_a_copy_that_is_made_in_mid_run_has_all_its_hooks():
    guard, copies = MemoryGuard(), []

    class Copying(L.Callback):
        def on_train_batch_end(self, *arguments):
            copies.append(copy.deepcopy(guard))

    fit(Model(), guard, Copying(), steps=30)
    assert all(callable(each.on_train_batch_start) and callable(each.on_after_backward) for each in copies)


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
