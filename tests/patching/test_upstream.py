"""How the private names of torch and Lightning behave. test_table.py checks that they exist."""

import inspect
import sys
import time
import traceback

import psutil
import pytest
import torch
from lightning.pytorch import strategies

from guardtrain import torch_internals
from guardtrain.integrations.lightning.internals import loops as lightning_internals
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.torch_internals import ddp as ddp_internals
from tests.training import Model, batches, fit


@pytest.fixture(scope="module")
def trainer():
    return fit(Model(), steps=1)


def test_lightning_still_keeps_its_state_under_the_names_that_are_saved(trainer):
    owners = [*lightning_state.roots(trainer, None).values(), strategies.DDPStrategy()]
    for class_name, names in lightning_state.STATE_OF.items():
        alike = [owner for owner in owners if lightning_internals.is_a(owner, class_name)]
        for name in names:
            assert any(hasattr(owner, name) for owner in alike), f"{class_name}.{name} has moved: mend STATE_OF"


def test_a_process_group_still_counts_its_collectives(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        before = ddp_internals.collectives_so_far()
        tensor = torch.ones(1)
        torch.distributed.all_reduce(tensor)
        # Gloo's thread needs the GIL to let go of the tensor, and the group's destructor joins it with the GIL held.
        while tensor._use_count() > 1:
            time.sleep(0.001)
        assert ddp_internals.collectives_so_far() == before + 1, (
            "torch no longer counts them: mend torch_internals/ddp.py"
        )
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_dynamo_still_counts_graphs_and_tells_why_it_recompiled_or_failed(as_the_first_fit):
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    graphs, began = torch_internals.graphs_compiled(), time.time()
    compiled(torch.ones(2)), compiled(torch.ones(3))
    assert torch_internals.is_compiled(compiled)
    assert not torch_internals.is_compiled(torch.compiler.disable(lambda: None))
    assert torch_internals.graphs_compiled() == graphs + 2
    assert "size mismatch" in str(torch_internals.guard_failures())
    with torch_internals.compile_errors_survivable(backward_too=True, has_intervened=lambda: False):
        torch.compile(lambda x: x * 2, backend=lambda graph, inputs: 1 / 0)(torch.ones(1))
    assert "division by zero" in torch_internals.compiler_fault_since(began)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*get_eval_frame_callback")
def test_dynamo_still_times_its_work_and_lists_the_backends_in_use(as_the_first_fit):
    torch.compile(lambda x: x, mode="reduce-overhead")
    assert torch_internals.backends_in_use() == [("inductor", None, {"triton.cudagraphs": True})]
    before, seen = torch_internals.seconds_compiling(), []

    def function(x):
        x = x.sin()
        seen.append(torch_internals.is_in_compiled_region())  # between two graphs
        return x.cos()

    output = torch.compile(function, backend="aot_eager")(torch.ones(1, requires_grad=True))
    assert torch_internals.seconds_compiling() > before and torch_internals.is_compiled_backward(output.grad_fn)
    assert (seen, torch_internals.is_in_compiled_region()) == ([True], False)


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="some builds of torch 2.6 do not count them")
def test_storages_still_count_their_users():
    tensor = torch.ones(4)
    assert torch_internals.storage_users(tensor, tensor.untyped_storage()) == 1
    rows = list(tensor.view(2, 2))
    assert torch_internals.storage_users(rows[0], tensor.untyped_storage()) == 2


@pytest.mark.slow
def test_dataloader_workers_can_still_be_told_from_other_children():
    iterator = iter(batches(4, num_workers=1))
    next(iterator)
    (worker,) = (psutil.Process(child.pid) for child in iterator._workers)
    assert worker.pid in torch_internals.dataloader_workers()
    assert sys.platform != "linux" or worker.name() == torch_internals.DATALOADER_WORKER_NAME


def test_a_worker_still_has_its_variables():
    assert set(torch_internals.WORKER_VARIABLES) <= set(
        getattr(torch.utils.data._utils.worker, torch_internals.WORKER_LOOP).__code__.co_varnames
    ), "torch has moved them: mend torch_internals/"


@pytest.mark.slow
@pytest.mark.parametrize("is_backward", [False, True])
def test_compiled_code_still_runs_within_the_frames_that_are_known_for_it(is_backward, as_the_first_fit):
    stacks = []

    def backend(graph, inputs):
        return lambda *args: (stacks.append(traceback.extract_stack()), graph(*args))[1]

    output = torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1, requires_grad=True))
    output.register_hook(lambda grad: stacks.append(traceback.extract_stack()))
    output.backward()
    assert any(torch_internals.may_run_compiled(each.filename, each.name) for each in stacks[is_backward])
    assert not any(torch_internals.may_run_compiled(each.filename, each.name) for each in traceback.extract_stack())


@pytest.mark.parametrize("name", ["FSDPStrategy", "ModelParallelStrategy"])
def test_a_sharded_strategy_still_takes_rank_0s_path_for_a_local_one(name):
    for method in ("save_checkpoint", "load_checkpoint"):
        source = inspect.getsource(getattr(getattr(strategies, name), method))
        assert "Path(self.broadcast(" in source, f"{name} may take URLs now: mend saves_to_paths_only"
