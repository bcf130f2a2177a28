"""A leak on the device is named and logged, and a healthy job is left alone."""

import ctypes
import random

import pytest
import torch

from guardtrain import MemoryGuard, torch_internals
from tests.gpu.card import assert_same_values, needs_cuda
from tests.processes import run_python
from tests.report.tab.support import lines_of, view_of
from tests.training import MIB, Model, curves, fit, kinds

pytestmark = needs_cuda


def leaks_on(card):
    return Model(lambda model, output: model.kept.append(card.block(2)))


def test_a_leak_is_named_and_logged(card):
    guard = MemoryGuard(dirpath="log")
    fit(leaks_on(card), guard, steps=120, **card.options)
    (top,) = guard.diagnoses
    assert (top.cause, top.device, top.holder) == ("retained_tensors", "cuda:0", "model.kept")
    assert top.bytes_per_step == pytest.approx(2 * MIB, rel=0.1)
    logged = curves("log")
    assert len(logged["memory/cuda/allocated_mib"]) == 120
    assert all(logged[f"memory/cuda/{name}_mib"][-1][1] > 100 for name in ("reserved", "peak", "other", "limit"))


def test_the_stack_has_the_holder_and_adds_up(card):
    fit(leaks_on(card), MemoryGuard(dirpath="log"), steps=120, **card.options)
    view, logged = view_of("log"), curves("log")
    layers = {name: layer[119] for name, layer in lines_of(view, "cuda stack").items()}
    in_all = sum(logged[f"memory/cuda/{name}_mib"][-1][1] for name in ("reserved", "other"))
    assert (layers["model.kept"], sum(layers.values())) == pytest.approx((240, in_all), rel=0.02)
    assert len(lines_of(view, "cuda")["allocated"]) == 120 and lines_of(view, "cuda")["limit"]


@pytest.mark.parametrize("user_records", [False, True])
def test_with_no_holder_the_history_gives_the_line_unless_it_is_the_users(card, user_records):
    def loses(model, output):
        lost = card.block(2)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))  # as a faulty extension does
        model.kept.append(id(lost))

    model, guard = Model(loses), MemoryGuard()
    torch.cuda.memory._record_memory_history("state" if user_records else None)
    fit(model, guard, steps=160, **card.options)
    assert torch_internals.is_recording_allocations() == user_records
    torch.cuda.memory._record_memory_history(None)
    for address in model.kept:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    (top,) = guard.diagnoses
    assert (top.cause, top.holder) == ("retained_tensors", None)
    assert (top.path is None) == user_records


def test_a_leak_outside_the_allocator_is_native(card):
    guard = MemoryGuard()
    fit(Model(lambda model, _: card.take_from_driver(2)), guard, steps=600, **card.options)
    assert [(each.cause, each.device) for each in guard.diagnoses] == [("native", "cuda:0")]
    assert guard.diagnoses[0].bytes_per_step == pytest.approx(2 * MIB, rel=0.3)


@pytest.mark.parametrize("is_bounded", [True, False])
def test_outside_the_allocator_kernels_for_each_shape_are_told_from_a_leak(card, is_bounded):
    def loads_a_kernel(model, output):
        if len(output) not in shapes or not is_bounded:
            card.take_from_driver(2)
        shapes.add(len(output))

    shapes, dice, model, guard = set(), random.Random(0), Model(loads_a_kernel), MemoryGuard()
    model.on_before_batch_transfer = lambda batch, _: batch.repeat(dice.randint(1, 200), 1)
    fit(model, guard, steps=400, **card.options)
    assert "enable_cudnn_sdp" in guard.events[0].message
    assert kinds(guard) == (["growth"] if is_bounded else ["growth", "leak"])


def test_a_cache_that_fills_the_card_is_healthy(card):
    guard = MemoryGuard()
    fit(
        Model(lambda model, _: card.fill(0.1 + model.global_step / 115, cached=True)),
        guard,
        steps=100,
        **card.options,
    )
    assert guard.events == []


def test_a_run_that_sits_flat_on_a_full_card_is_healthy(card):
    guard, ballast = MemoryGuard(), card.fill(0.98)
    fit(Model(), guard, steps=100, **card.options)
    assert guard.events == []
    del ballast


def test_a_diagnosis_leaves_the_weights_as_they_would_be(card):
    def run(*callbacks):
        model = Model(lambda model, output: model.kept.append(card.block(2)), dropout=0.1)
        fit(model, *callbacks, steps=120, precision="16-mixed", **card.options)
        return model

    guard = MemoryGuard()
    guarded = run(guard)
    assert guard.diagnoses[0].location
    assert_same_values(guarded, run())


LEAKING_JOB = """
import sys, torch
from guardtrain import MemoryGuard
from tests.training import Model, block, fit
guard, device = MemoryGuard(), sys.argv[1]
model = Model(lambda model, _: model.kept.append(block(2, device=device)))
model.configure_optimizers = lambda: torch.optim.SGD(model.parameters())  # Adam starts a context by itself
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
