import copy
import gc
import pickle
import runpy
import sys
import threading
import warnings
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from guardtrain import profile_lines, trace
from guardtrain.patching.lookup import MissingNames

ROOT = Path(__file__).parents[2]
Block = runpy.run_path(str(ROOT / "examples/trace_block.py"))["Block"]
FORWARD = {"norm": 408, "fc.0": 512, "fc.1": 512, "fc.2": 1024, "fc.3": 2048, "fc.4": 400}
BACKWARD = {"fc.4": 103_424, "fc.3": 1024, "fc.2": 131_584, "fc.1": 512, "fc.0": 51_200}
PARAMETER_BYTES = 71_168 * 4


def by_module(traced, phase):
    totals = Counter()
    for each in traced.allocations:
        if each.phase == phase and each.module:
            totals[each.module] += each.nbytes
    return totals


def train_step(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)) for _ in range(4))
        self.reentrant = reentrant

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def test_the_reference_figures_are_exact():
    model, inputs = Block(), torch.randn(1, 100)
    with trace(model) as traced:
        train_step(model, optimizer := torch.optim.Adam(model.parameters()), inputs)
    assert by_module(traced, "forward") == FORWARD
    assert by_module(traced, "backward") == BACKWARD
    moments = [each for each in traced.allocations if each.role == "optimizer_state" and each.shape]
    assert sum(each.nbytes for each in moments) == 569_344
    assert {(each.phase, each.alive) for each in moments} == {("optimizer", True)}
    assert {each.module for each in moments} == {"fc.0", "fc.2", "fc.4"}
    peak = traced.peak()
    assert (peak.parameters, peak.gradients) == (PARAMETER_BYTES, PARAMETER_BYTES)
    assert peak.optimizer_state == 569_344 + 4 * len(optimizer.state)


def test_an_allocation_tells_what_it_is_and_where_it_was_made():
    model, inputs = nn.Sequential(nn.Linear(4, 6)), torch.randn(3, 4)
    with trace(model) as traced:
        output, line = model(inputs), sys._getframe().f_lineno
        output.sum().backward()
    made = traced.allocations[0]
    assert (made.module, made.op, made.nbytes, made.shape) == ("0", "aten.addmm", 72, (3, 6))
    assert (made.dtype, made.device, made.role) == (torch.float32, torch.device("cpu"), "activations")
    assert made.location.startswith(f"test_tracing.py:{line} in ")
    assert {each.location for each in traced.allocations if each.phase == "backward"} == {made.location}
    assert "alive=True" in repr(made)
    del output
    assert not made.alive


def test_views_and_in_place_results_are_not_allocations():
    with trace(nn.Identity()) as traced:
        tensor = torch.zeros(4, 4)
        tensor.view(16).relu_().t().unbind()
        torch.add(tensor, 1, out=tensor)
    assert [(each.phase, each.nbytes) for each in traced.allocations] == [("other", 64)]


def test_a_resized_storage_counts_at_its_new_size():
    with trace(nn.Identity()) as traced:
        tensor = torch.empty(0)
        torch.ones(10, out=tensor)
        tensor.resize_(100)
    assert [(each.nbytes, each.alive) for each in traced.allocations] == [(40, False), (400, True)]
    assert traced.peak().total == 400


def test_reused_addresses_hide_nothing():
    with trace(nn.Identity()) as traced:
        addresses = {torch.empty(256).data_ptr() for _ in range(1000)}
    assert len(addresses) < 1000 == len(traced.allocations)
    assert traced.peak().total == 1024


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = model[0].weight
    with trace(model) as traced:
        model(torch.randn(2, 8)).sum().backward()
    assert traced.peak().parameters == 256
    assert [each.nbytes for each in traced.allocations if each.alive] == [256]


def test_optimizer_state_from_before_counts_towards_a_peak_in_backward():
    model, inputs = Block(), torch.randn(2048, 100)
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer, inputs)
    with trace(model) as traced:
        train_step(model, optimizer, inputs)
    assert traced.peak().optimizer_state == 569_356
    assert traced.peak().activations > 2048 * 256 * 4
    assert traced.peak("cpu") == traced.peak()
    assert traced.peak("cuda").total == 0


def test_a_closure_is_not_the_optimizer():
    model, inputs = Block(), torch.randn(1, 100)
    with trace(model) as traced:
        torch.optim.SGD(model.parameters(), momentum=0.9).step(lambda: model(inputs).sum().backward())
    assert by_module(traced, "backward") == BACKWARD
    assert sum(each.nbytes for each in traced.allocations if each.phase == "optimizer") == PARAMETER_BYTES


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_lowers_the_peak_and_recomputes_in_backward(reentrant):
    traces = []
    for model in (Checkpointed(None), Checkpointed(reentrant)):
        with trace(model) as traced:
            model(torch.randn(512, 8, requires_grad=True)).sum().backward()
        traces.append(traced)
    plain, saved = traces
    assert saved.peak().total < plain.peak().total - 2 * 512 * 256 * 4
    recomputed = [each for each in saved.allocations if (each.phase, each.op) == ("backward", "aten.tanh")]
    assert [(each.module, each.role) for each in recomputed] == [(f"blocks.{n}.1", "activations") for n in (3, 2, 1, 0)]
    derivatives = [each.module for each in saved.allocations if each.op == "aten.tanh_backward"]
    assert derivatives == [each.module for each in recomputed]


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_on_a_thread_of_its_own_as_on_an_accelerator(reentrant):
    model, traces = Checkpointed(reentrant), []

    def backward(loss):
        with traces[0]._recorder:  # torch hands its own threads the dispatch mode
            loss.backward()

    def forward():  # a new thread too, so that both number their nodes from 0
        with trace(model) as traced:
            traces.append(traced)
            run(backward, model(torch.randn(2, 8, requires_grad=True)).sum())

    def run(function, *args):
        thread = threading.Thread(target=function, args=args)
        thread.start()
        thread.join()

    run(forward)
    modules = [each.module for each in traces[0].allocations if each.op in ("aten.tanh_backward", "aten.mm")]
    assert modules == [f"blocks.{block}.{layer}" for block in (3, 2, 1, 0) for layer in (2, 2, 1, 0, 0)]


def test_autocast_shows_the_casts_and_the_halved_output():
    model, inputs = nn.Sequential(nn.Linear(8, 16, bias=False)), torch.randn(4, 8)
    with trace(model) as traced, torch.autocast("cpu", torch.bfloat16):
        model(inputs)
    assert sorted(each.nbytes for each in traced.allocations) == [4 * 8 * 2, 4 * 16 * 2, 8 * 16 * 2]
    assert {(each.module, each.dtype) for each in traced.allocations} == {("0", torch.bfloat16)}


def test_lazy_modules_sparse_gradients_and_inference_mode():
    model = nn.Sequential(nn.Embedding(100, 4, sparse=True), nn.LazyLinear(2, bias=False))
    with trace(model) as traced:
        model(torch.tensor([1, 2])).sum().backward()
        with torch.inference_mode():
            model(torch.tensor([1, 2]))
    assert traced.peak().parameters == (400 + 8) * 4
    assert by_module(traced, "forward")["0"] == 2 * (2 * 4 * 4)
    assert 0 < traced.peak().gradients < 400 * 4


def test_a_higher_order_operator_counts_as_one():
    inputs = torch.ones(256)
    with trace(nn.Identity()) as traced:
        torch.cond(inputs.sum() > 0, lambda x: x.sin().sin(), lambda x: x.cos(), (inputs,))
    assert (traced.allocations[-1].op, traced.allocations[-1].nbytes) == ("cond", 1024)


@pytest.mark.slow
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_model_is_traced_in_eager_and_compiled_afterwards(is_warm):
    torch.compiler.reset()
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(graph) or graph(*args)

    model, inputs = Block(), torch.randn(1, 100)
    compiled = torch.compile(model, backend=backend)
    if is_warm:
        compiled(inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with trace(model) as traced:
            compiled(inputs)
    assert by_module(traced, "forward") == FORWARD
    assert len(calls) == is_warm
    compiled(inputs)
    assert len(calls) == is_warm + 1
    assert len(set(calls)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_traces_may_end_in_either_order(order):
    torch.compiler.reset()
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    traces = [trace(nn.Identity()).__enter__() for _ in order]
    traces[order[0]].__exit__()
    assert is_compiled(torch.zeros(())) == 0
    traces[order[1]].__exit__()
    assert is_compiled(torch.zeros(())) == 1
    assert not traces[order[0]].allocations
    assert traces[order[1]].allocations


@pytest.mark.slow
def test_a_stance_that_began_inside_a_trace_outlives_it():
    torch.compiler.reset()
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with trace(nn.Identity()):
        stance = torch.compiler.set_stance("force_eager")
    assert is_compiled(torch.zeros(())) == 0
    stance.__exit__(None, None, None)
    assert is_compiled(torch.zeros(())) == 1


def test_tracing_changes_no_result_and_leaves_nothing_behind():
    model, inputs = Block(), torch.randn(2, 100)
    twin, filters = copy.deepcopy(model), list(warnings.filters)
    torch.manual_seed(0)
    twin(inputs).sum().backward()
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="normalized_shape"), trace(model) as traced:
        model(inputs).sum().backward()
        pickle.dumps(model.fc)
        model(torch.zeros(3))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True))
    count = len(traced.allocations)
    model(inputs)
    assert len(traced.allocations) == count
    assert warnings.filters == filters
    assert not nn.modules.module._global_forward_hooks
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert not any(each.alive for each in traced.allocations if each.role == "gradients")


def test_tables_group_by_module_op_and_line():
    model = nn.ModuleDict({"a\x1b[2J": nn.Linear(100, 300, bias=False)})
    inputs = torch.randn(1, 100)
    with trace(model) as traced:
        model["a\x1b[2J"](inputs)
    assert traced.table().splitlines()[1].split() == ["a\\x1b[2J", "1,200", "0", "0", "0", "0", "1"]
    assert traced.table(by="op").splitlines()[1].startswith("aten.mm")
    assert traced.table(by="line").splitlines()[1].startswith("test_tracing.py:")
    assert traced.summary().splitlines()[-1].split() == ["total", "121,200", "120,000"]


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module, not a str"):
        trace("model")
    with trace(nn.Identity()) as traced, pytest.raises(RuntimeError, match="running already"):
        traced.__enter__()
    with pytest.raises(ValueError, match=r"by='layer'.*'module', 'op' or 'line'"):
        traced.table(by="layer")


def test_a_missing_private_name_is_raised_before_anything_is_changed(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_dispatch_stack_at")
    filters = list(warnings.filters)
    with pytest.raises(MissingNames, match=r"has no torch\._C\._get_dispatch_stack_at"), trace(nn.Identity()):
        pytest.fail("the block ran")
    with pytest.raises(MissingNames):
        profile_lines(lambda: pytest.fail("the function ran"))()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not nn.modules.module._global_forward_hooks
    assert warnings.filters == filters


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "resnet"])
def test_the_peak_agrees_with_memtracker(name):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/tracing.py"))
    job = benchmark["Job"](*benchmark["MODELS"][name]())
    assert job.under_trace() == pytest.approx(job.under_memtracker(), rel=0.02)


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/trace_block.py"), run_name="__main__")
    assert "131,584" in capsys.readouterr().out
