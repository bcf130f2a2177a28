import ctypes
import gc

import lightning.pytorch as L
import pytest
import torch
from torch import nn

from guardtrain import AutoCompile, MemoryGuard
from tests.processes import run_forked
from tests.training import (
    MIB,
    Model,
    assert_same_weights,
    block,
    curves,
    fit,
    keep_a_block,
    kinds,
    leak_natively,
    leaking_backend,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
LADDER = {"fallback": ["aot_eager", "eager"], "max_growth": "12MiB"}


def test_leaking_inductor_ends_flat_on_aot_eager_with_eagers_weights(tmp_path):
    model, eager = Model(), Model()
    guard = MemoryGuard(compile={"backend": leaking_backend("inductor")}, dirpath=tmp_path, **LADDER)
    fit(model, guard, steps=300)
    fit(eager, steps=300)
    used = [value for _, value in curves(tmp_path)["memory/host/used_mib"]]
    assert (guard.rung, kinds(guard)) == ("aot_eager", ["growth", "fallback", "leak"])
    assert guard.diagnoses[0].cause == "compile"
    assert guard.diagnoses[0].bytes_per_step == pytest.approx(0.5 * MIB, rel=0.25)
    assert used[-1] - used[-100] < 3
    assert curves(tmp_path)["compile/rung"][-1][1] == 1
    assert_same_weights(model, eager, 1e-4)


def test_a_backend_that_keeps_python_objects_is_still_to_blame():
    kept = []
    guard = MemoryGuard(compile={"backend": leaking_backend(leak=lambda: kept.append(block(0.5)))}, **LADDER)
    fit(Model(), guard, steps=200)
    assert (guard.rung, guard.diagnoses[0].cause) == ("aot_eager", "compile")


@pytest.mark.long
@pytest.mark.parametrize(("max_growth", "mib"), [("32MiB", 32), ("256MiB", 256), ("0.5%", 48)])
def test_the_first_step_down_comes_before_a_quarter_more_than_max_growth(max_growth, mib):
    backend = leaking_backend(leak=lambda: leak_natively(mib / 100))
    guard = MemoryGuard(compile={"backend": backend}, fallback="eager", max_growth=max_growth, host_limit=9600 * MIB)
    fit(Model(), guard, steps=125)
    assert 75 <= next(each.step for each in guard.events if each.kind == "fallback") < 124


def test_the_users_own_compilation_falls_back_and_is_left_as_it_was():
    model, guard = Model(), MemoryGuard(max_growth="12MiB")
    calls = []
    model.net = torch.compile(model.net, backend=leaking_backend(leak=lambda: calls.append(leak_natively(0.5))))
    fit(model, guard, steps=200)
    assert (guard.rung, guard.diagnoses[0].cause) == ("aot_eager", "compile")
    before = len(calls)
    model.net(torch.randn(8, 16))
    assert len(calls) == before + 1


@torch.library.custom_op("guardtrain_tests::leaks", mutates_args=())
def leaky_operator(batch: torch.Tensor) -> torch.Tensor:
    leak_natively(0.5)
    return batch.clone()


leaky_operator.register_fake(torch.empty_like)


def with_leaky_operator():
    """It leaks within the graph, and in eager too."""
    model = Model()
    model.net.register_forward_pre_hook(lambda _, inputs: leaky_operator(*inputs))
    return model


def test_the_rung_is_restored_if_eager_grows_too():
    guard = MemoryGuard(compile="aot_eager", max_growth="12MiB")
    fit(with_leaky_operator(), guard, steps=250)
    assert [kind for kind in kinds(guard) if kind not in ("growth", "leak")] == ["fallback", "restore"]
    assert (guard.rung, guard.diagnoses[0].cause) == ("aot_eager", "native")


def test_a_rung_that_ends_part_of_the_growth_is_kept_and_the_rest_is_diagnosed():
    guard = MemoryGuard(compile={"backend": leaking_backend(leak=lambda: leak_natively(0.6))}, **LADDER)
    fit(Model(lambda model, output: leak_natively(0.42)), guard, steps=300)
    rates = {diagnosis.cause: diagnosis.bytes_per_step / MIB for diagnosis in guard.diagnoses}
    assert guard.rung == "aot_eager"
    assert rates == pytest.approx({"compile": 0.6, "native": 0.42}, rel=0.25)


def test_a_holder_that_grows_outside_compiled_code_clears_compilation_without_a_fallback():
    calls = []
    guard = MemoryGuard(compile={"backend": leaking_backend(leak=lambda: calls.append(0))}, **LADDER)
    fit(Model(keep_a_block), guard, steps=120)
    assert kinds(guard) == ["growth", "leak"]
    assert len(calls) == 120


def test_with_an_empty_fallback_compiled_code_always_runs_compiled():
    calls = []
    backend = leaking_backend(leak=lambda: calls.append(leak_natively(0.5)))
    guard = MemoryGuard(compile={"backend": backend}, fallback=[], max_growth="12MiB")
    fit(Model(keep_a_block), guard, steps=120)
    assert len(calls) == 120
    assert "fallback" not in kinds(guard)
    assert "model.kept" in [diagnosis.holder for diagnosis in guard.diagnoses]


class NormThenBreak(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.norm, self.rest = nn.BatchNorm1d(16), rest

    def forward(self, batch):
        batch = self.norm(batch)
        torch._dynamo.graph_break()
        return self.rest(batch)


def with_batch_norm(rest=None):
    model = Model()
    model.net = NormThenBreak(rest or model.net)
    return model


def raises(graph, inputs):
    raise NotImplementedError("this backend knows no such operator")


def raises_in_backward(graph, inputs):
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=lambda forward, _: forward.forward, bw_compiler=raises)(graph, inputs)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("callback", [MemoryGuard, AutoCompile])
@pytest.mark.parametrize(
    "rung", [{"backend": raises}, {"backend": raises_in_backward}, {"backend": "eager", "fullgraph": True}]
)
def test_a_rung_that_fails_to_compile_is_left_without_running_a_batch_twice(callback, rung):
    if rung["backend"] is raises_in_backward and not hasattr(
        torch._functorch.config, "force_non_lazy_backward_lowering"
    ):
        pytest.skip("this torch compiles backward lazily, whatever is asked")
    model, eager = with_batch_norm(), with_batch_norm()
    guard = callback(compile=rung, fallback=["aot_eager", "eager"])
    fit(model, guard, steps=4, accumulate_grad_batches=2)
    fit(eager, steps=4, accumulate_grad_batches=2)
    assert (guard.rung, kinds(guard), model.batches_run) == ("aot_eager", ["fallback"], 8)
    assert_same_weights(model, eager, 1e-6)


@pytest.mark.long
def test_without_a_cpp_compiler_inductor_gives_way(tmp_path):
    program = """
from guardtrain import MemoryGuard
from tests.training import Model, fit
import torch._inductor.config
torch._inductor.config.cpp.cxx = ("no-such-compiler",)
guard = MemoryGuard(compile=True)
fit(Model(), guard, steps=3)
print(guard.rung, guard.events[0].message)
"""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    assert run_forked("-c", program, env=env).stdout.startswith("aot_eager 'inductor' failed to compile")


def test_a_failure_of_the_users_own_compilation_steps_down_too():
    model, guard = Model(), MemoryGuard()
    model.net = torch.compile(model.net, backend=raises)
    fit(model, guard, steps=3)
    assert (guard.rung, kinds(guard), model.batches_run) == ("aot_eager", ["fallback"], 3)


def test_with_an_empty_fallback_a_compile_error_surfaces():
    with pytest.raises(Exception, match="no such operator"):
        fit(Model(), MemoryGuard(compile={"backend": raises}, fallback=[]), steps=1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_users_own_bug_surfaces_as_their_error(fullgraph):
    guard = MemoryGuard(compile={"backend": "aot_eager", "fullgraph": fullgraph})
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes") as caught:
        fit(with_batch_norm(nn.Linear(7, 16)), guard, steps=1)
    assert type(caught.value) is RuntimeError
    assert not guard.events


def test_the_users_own_bug_is_not_buried_under_dynamos_traceback():
    program = """
from guardtrain import MemoryGuard
from tests.training import Model, fit, nn
model = Model()
model.net = nn.Linear(7, 16)
fit(model, MemoryGuard(compile="aot_eager"), steps=1)
"""
    errors = run_forked("-c", program, check=False).stderr
    assert "WON'T CONVERT" not in errors and "a frame failed to compile" in errors
    assert "mat1 and mat2 shapes cannot be multiplied" in errors.splitlines()[-1]
    assert "RuntimeError" in "".join(errors.splitlines()[-2:])  # pretty-errors gives the type a line of its own


def test_a_resumed_job_keeps_its_compile_state_unless_the_ladder_changed():
    calls = []
    backend = leaking_backend(leak=lambda: calls.append(leak_natively(0.5)))
    fit(Model(), MemoryGuard(compile={"backend": backend}, **LADDER), steps=150).save_checkpoint("saved.ckpt")
    calls.clear()
    same = MemoryGuard(compile={"backend": backend}, **LADDER)
    fit(Model(), same, steps=155, ckpt_path="saved.ckpt")
    assert (same.rung, calls) == ("aot_eager", [])
    changed = MemoryGuard(compile={"backend": backend}, fallback="eager")
    fit(Model(), changed, steps=155, ckpt_path="saved.ckpt")
    assert changed.rung == "leaky"
    assert "is not applied, since the fallback list changed" in changed.events[0].message


def test_a_trial_that_is_under_way_is_not_saved():
    class SaveInTrial(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            if guard.rung == "eager":
                compile_states.append(guard.state_dict()["verdict"])

    compile_states, guard = [], MemoryGuard(compile="aot_eager", max_growth="12MiB")
    fit(with_leaky_operator(), guard, SaveInTrial(), steps=200)
    assert compile_states and not any(compile_states)


class Growing(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch.repeat(1 + self.global_step, 1)


def keeps_each_graph(graph, inputs):
    """A backend that is quick to compile, and whose graphs each cost the same, whatever the heap has free."""
    leak_natively(1)
    return graph.forward


STORM = {"compile": {"backend": keeps_each_graph, "dynamic": False}, "fallback": "eager"}


@pytest.mark.long
def test_garbage_does_not_clear_a_storm_of_recompiles():
    def make_garbage(model, output):
        cycle = [block(2)]
        cycle.append(cycle)

    guard = MemoryGuard(**STORM, max_growth="16MiB")
    gc.disable()
    try:
        with torch._dynamo.config.patch(cache_size_limit=256):
            fit(Growing(lambda model, output: guard.rung == "eager" and make_garbage(model, output)), guard, steps=100)
    finally:
        gc.enable()
    assert (guard.rung, kinds(guard)[-2:], guard.diagnoses[0].cause) == ("eager", ["leak", "release"], "compile")


@pytest.mark.long
def test_the_rate_of_a_storm_leaves_out_what_is_never_touched():
    def keeps_padded_graph(graph, inputs):
        padding.append(libc.malloc(3 * MIB))
        leak_natively(2)
        return graph.forward

    padding, libc = [], ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    guard = MemoryGuard(compile={"backend": keeps_padded_graph, "dynamic": False}, fallback="eager", max_growth="32MiB")
    with torch._dynamo.config.patch(cache_size_limit=256):
        fit(Growing(), guard, steps=100)
    for address in padding:
        libc.free(ctypes.c_void_p(address))
    assert 1.5 * MIB < guard.events[0].diagnosis.bytes_per_step < 3.5 * MIB  # each graph asks for over 5 MiB


def test_a_storm_of_recompiles_is_explained_in_plain_words():
    guard = MemoryGuard(**STORM, max_growth="16MiB")
    with torch._dynamo.config.patch(cache_size_limit=256):
        fit(Growing(), guard, steps=100)
    value = "input in Sequential.forward()"
    assert (guard.rung, guard.diagnoses[0].cause, guard.diagnoses[0].holder) == ("eager", "compile", value)
    assert f"the shape of {value} keeps changing" in guard.diagnoses[0].advice
