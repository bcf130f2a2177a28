"""A growth is placed inside compiled code or outside it by measuring, before any trial."""

import gc

import pytest
import torch
from torch import nn
from torch.ao.quantization.observer import RecordingObserver

from guardtrain import MemoryGuard, torch_internals
from guardtrain.diagnosis.probes import allocations
from tests.compiling.test_fallback import Growing, keeps_each_graph
from tests.training import MIB, Model, assert_same_weights, block, fit, kinds, leak_natively, leaking_backend

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


@pytest.fixture(autouse=True)
def without_memray(monkeypatch):
    """Its stacks would tell some of this too."""
    monkeypatch.setattr(allocations, "has_memray", lambda: False)


class LeaksBetweenGraphs(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.first, self.rest = nn.Linear(16, 16), rest
        self.leak = torch.compiler.disable(leak_natively)  # torch 2.6 would recompile for a new one in each step

    def forward(self, batch):
        batch = self.first(batch)
        self.leak(0.5)
        return self.rest(batch)


@pytest.mark.long
@pytest.mark.parametrize("where", ["in the step", "between two graphs"])
def test_growth_outside_compiled_code_gets_no_trial_and_changes_no_weight(where):
    def run(*callbacks):
        model = Model(lambda *_: where == "in the step" and leak_natively(0.5), dropout=0.1)
        model.net = torch.compile(model.net if where == "in the step" else LeaksBetweenGraphs(model.net), **rung)
        fit(model, *callbacks, steps=130)
        return model

    calls, guard = [], MemoryGuard(max_growth="12MiB")
    rung = {"backend": leaking_backend("aot_eager", leak=lambda: calls.append(None))}
    guarded, graphs, guarded_calls = run(guard), torch_internals.graphs_compiled(), len(calls)
    assert (kinds(guard), guard.diagnoses[0].cause) == (["growth", "leak"], "native")
    assert guarded_calls == (130 if where == "in the step" else 260) and graphs
    assert not any(hasattr(scope[name], "observed_graph") for scope, name in torch_internals.graphs_in_sight())
    assert_same_weights(guarded, run())


@pytest.mark.long
@pytest.mark.parametrize(("inside", "every", "outside"), [(1, 1, 0), (3, 3, 0), (0.5, 1, 0.5)])
def test_growth_inside_is_named_with_its_rate_at_default_options_and_with_no_trial(inside, every, outside):
    model, guard = Model(lambda *_: outside and leak_natively(outside)), MemoryGuard(host_limit="16GiB")
    backend = leaking_backend(leak=lambda: model.batches_run % every or leak_natively(inside))
    model.net = torch.compile(model.net, backend=backend)
    fit(model, guard, steps=170)
    rates = {"compile": inside / every, "native": outside} if outside else {"compile": inside / every}
    assert {each.cause: each.bytes_per_step / MIB for each in guard.diagnoses} == pytest.approx(rates, rel=0.25)
    assert (guard.rung, "fallback" in kinds(guard)) == ("user", False)


def test_growth_inside_is_measured_under_a_malloc_that_gives_no_account(monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.heap.allocator_name", lambda: "preloaded")
    model, guard = Model(), MemoryGuard(max_growth="24MiB")
    model.net = torch.compile(model.net, backend=leaking_backend(leak=lambda: leak_natively(1)))
    fit(model, guard, steps=120)
    assert (guard.diagnoses[0].cause, guard.rung) == ("compile", "aot_eager")


def test_growth_inside_is_not_lost_beside_a_larger_holder():
    model, guard = Model(lambda model, _: model.kept.append(block(1))), MemoryGuard(host_limit="16GiB")
    model.net = torch.compile(model.net, backend=leaking_backend(leak=lambda: leak_natively(0.5)))
    fit(model, guard, steps=110)
    rates = {each.cause: each.bytes_per_step / MIB for each in guard.diagnoses}
    assert rates == pytest.approx({"retained_tensors": 1, "compile": 0.5}, rel=0.25)


@pytest.mark.long
@pytest.mark.parametrize("by_backend", [True, False])
def test_a_list_on_the_model_is_blamed_on_compiled_code_only_if_a_graph_fills_it(by_backend):
    class Keeps(nn.Linear):
        def forward(self, batch):
            if not by_backend:
                self.kept.append(torch.ones(MIB // 8))
            return super().forward(batch)

    model, guard = Model(), MemoryGuard(max_growth="12MiB")
    net = Keeps(16, 16)
    net.kept = []
    model.net = torch.compile(net, backend=leaking_backend(leak=lambda: by_backend and net.kept.append(block(0.5))))
    fit(model, guard, steps=90)
    expected = ("compile", "aot_eager") if by_backend else ("retained_tensors", "user")
    assert (guard.diagnoses[0].cause, guard.rung) == expected and ("fallback" in kinds(guard)) == by_backend


def test_a_librarys_object_that_compiled_code_fills_gets_the_advice_on_compiling():
    model, guard = Model(), MemoryGuard(host_limit="16GiB")
    model.recorder = RecordingObserver()
    model.net = torch.compile(model.net, backend=leaking_backend(leak=lambda: model.recorder(block(1))))
    fit(model, guard, steps=130)
    (top,) = guard.diagnoses
    assert top.cause == "compile" and "recorder" in top.holder and top.advice.startswith("use another backend")


OUTPUTS = []


class KeepsItsOutputs(nn.Linear):
    def forward(self, batch):
        output = super().forward(batch)
        OUTPUTS.append(output.detach().repeat(1024, 1))
        return output


@pytest.mark.long
def test_outputs_that_the_users_compiled_function_keeps_get_no_trial():
    model, guard = Model(), MemoryGuard(max_growth="12MiB")
    model.net = torch.compile(KeepsItsOutputs(16, 16), backend="aot_eager")
    fit(model, guard, steps=90)
    OUTPUTS.clear()
    assert (kinds(guard), guard.diagnoses[0].cause) == (["growth", "leak"], "retained_tensors")


def test_a_gain_on_shapes_that_have_come_before_is_no_cache_of_kernels():
    model, guard = Model(), MemoryGuard(host_limit="16GiB")
    model.on_before_batch_transfer = lambda batch, _: batch.repeat(1 + model.global_step % 7, 1)
    model.net = torch.compile(model.net, backend=leaking_backend(leak=lambda: leak_natively(1)), dynamic=True)
    fit(model, guard, steps=150)
    assert (kinds(guard), guard.diagnoses[0].cause) == (["growth", "leak"], "compile")


@pytest.fixture
def many_recompiles():
    with torch._dynamo.config.patch(cache_size_limit=256):
        yield


@pytest.mark.long
@pytest.mark.usefixtures("many_recompiles")
def test_what_compilations_keep_is_named_before_any_trial():
    guard = MemoryGuard(compile={"backend": keeps_each_graph, "dynamic": False}, fallback=[], max_growth="16MiB")
    fit(Growing(), guard, steps=40)
    (top,) = guard.diagnoses
    assert (top.cause, "the shape of input in Sequential.forward() keeps changing" in top.advice) == ("compile", True)
    assert 1 <= top.bytes_per_step / MIB < 2


@pytest.mark.long
@pytest.mark.usefixtures("many_recompiles")
@pytest.mark.parametrize("cause", ["reference_cycles", "native"])
def test_recompiles_that_keep_little_are_not_blamed_for_what_grows_beside_them(cause):
    def grows(model, output):
        if cause == "native":
            leak_natively(4)
        else:
            cycle = [block(4)]
            cycle.append(cycle)
            model.kept[:] = [cycle]  # so that it gets old before it dies

    guard = MemoryGuard(compile={"backend": "eager", "dynamic": False}, max_growth="300MiB")
    gc.disable()
    try:
        fit(Growing(grows), guard, steps=42)
    finally:
        gc.enable()
    assert (guard.diagnoses[0].cause, "fallback" in kinds(guard)) == (cause, False)


@pytest.mark.long
@pytest.mark.usefixtures("many_recompiles")
def test_dynamic_shapes_outlast_a_later_step_down_and_a_reset():
    def leaks_later():
        if model.global_step > 40:
            leak_natively(1)

    def backend(graph, inputs):
        return leaking_backend(leak=leaks_later)(keeps_each_graph(graph, inputs).__self__, inputs)

    def counts_graphs(model, output):
        graphs.append(torch_internals.graphs_compiled())
        if model.global_step == 130:
            torch.compiler.reset()

    graphs, guard = [], MemoryGuard(max_growth="16MiB")
    model = Growing(counts_graphs)
    model.net = torch.compile(model.net, backend=backend, dynamic=False)
    fit(model, guard, steps=150)
    assert "ended on 'aot_eager' with dynamic shapes" in guard.events[-1].message
    assert graphs[130] - graphs[45] <= 3 and graphs[-1] == graphs[-10]
