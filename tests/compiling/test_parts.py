"""With no `fallback` list, only as much steps down as a cure needs."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from guardtrain import Guard, MemoryGuard
from guardtrain.checkpoint.state import read_state
from guardtrain.cli import main
from guardtrain.compiling import step_times
from guardtrain.policy.observations import StepTime
from tests.training import Model, assert_same_weights, block, fit, kinds, leak_natively, make_batch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("as_the_first_fit"),
    pytest.mark.filterwarnings("ignore:.*boxed"),
]
OPERATORS = {"teacher": "sin", "encoder": "tanh", "decoder": "atan"}


class Block(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.linear, self.operator, self.stage = nn.Linear(16, 16), getattr(torch, operator), "0"

    def forward(self, batch):
        return self.operator(self.linear(batch)) + len(self.stage)  # text, which no torch makes dynamic


class Distilled(Model):
    def __init__(self, each_step=None):
        super().__init__(each_step)
        del self.net
        for name, operator in OPERATORS.items():
            self.add_module(name, Block(operator))

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self.teacher(batch)
        output = self.decoder(self.encoder(batch))
        if self.each_step:
            self.each_step(self, output)
        return (output - target).square().mean()


class Backend:
    """Tells the parts apart by their operators. Those that are named leak 0.5 MiB a step between them."""

    __name__ = "fast"

    def __init__(self, *leaky, leak=leak_natively, in_backward=False, mib_a_graph=0):
        self.graphs, self.calls = Counter(), Counter()
        self._leaky, self._leak, self._in_backward, self._mib_a_graph = leaky, leak, in_backward, mib_a_graph

    def __call__(self, graph, inputs):
        part = next(name for name, operator in OPERATORS.items() if f"torch.{operator}(" in graph.code)
        self.graphs[part] += 1
        leak_natively(self._mib_a_graph)

        def watched(graph, _):
            def run(*args):
                self.calls[part] += 1
                if part in self._leaky:
                    self._leak(0.5 / len(self._leaky))
                return graph(*args)

            return run

        if self._in_backward:
            return aot_autograd(fw_compiler=lambda forward, _: forward.forward, bw_compiler=watched)(graph, inputs)
        return watched(graph, inputs)


def guarded(backend, **options):
    return MemoryGuard(compile={"backend": backend}, **{"max_growth": "12MiB", **options})


def compile_by_hand(model, backend, **options):
    model.teacher = torch.compile(model.teacher, backend=backend, **options)
    model.encoder.compile(backend=backend, **options)
    model.decoder = torch.compile(model.decoder, backend=backend, **options)
    return model


def rungs(top, **lower):
    return dict.fromkeys(OPERATORS, top) | lower


@pytest.mark.long
@pytest.mark.parametrize(
    ("leaky", "in_backward"), [(["encoder"], False), (["decoder"], True), (["decoder", "teacher"], False)]
)
def test_the_parts_that_leak_are_measured_and_step_down_at_once_and_alone(leaky, in_backward):
    model, eager, backend = Distilled(), Distilled(), Backend(*leaky, in_backward=in_backward)
    fit(model, guard := guarded(backend), steps=110)
    fit(eager, steps=110)
    assert guard.rungs == rungs("fast", **dict.fromkeys(leaky, "inductor"))
    assert (guard.rung, kinds(guard)) == ("inductor", ["growth", "fallback", "leak"])
    assert f"in model.{leaky[0]}" in guard.events[-1].message
    sound = "encoder" if "decoder" in leaky else "decoder"
    assert (backend.graphs[sound], backend.calls[sound]) == (1, 110)
    assert_same_weights(model, eager, 1e-4)


def test_a_part_whose_leak_cannot_be_measured_is_found_by_trying_each_in_turn():
    kept, backend = [], Backend()

    def keeps_outputs(graph, inputs):  # a reading cannot tell who keeps those
        run = backend(graph, inputs)

        def run_and_keep(*args):
            first, *others = run(*args)
            storage = torch.cat([first.flatten(), block(0.5)])
            if "torch.tanh(" in graph.code:
                kept.append(storage.detach())
            return storage[: first.numel()].view_as(first), *others

        return run_and_keep

    model = compile_by_hand(Distilled(), keeps_outputs)
    fit(model, guard := MemoryGuard(max_growth="12MiB"), steps=220)
    assert guard.rungs == rungs("user", encoder="aot_eager")
    assert kinds(guard) == ["growth", "fallback", "restore", "restore", "restore", "leak"]


@pytest.mark.long
@pytest.mark.parametrize("leaky", ["encoder", "decoder"])
def test_a_part_that_the_user_compiled_steps_down_alone_and_is_left_as_it_was(leaky):
    backend = Backend(leaky)
    model = compile_by_hand(Distilled(), backend)
    attributes = {name: dict(vars(getattr(model, name))) for name in OPERATORS}
    fit(model, guard := MemoryGuard(max_growth="12MiB"), steps=110)
    assert guard.rungs == rungs("user", **{leaky: "aot_eager"})
    assert backend.calls["teacher"] == 110 > backend.calls[leaky]
    for name, before in attributes.items():
        assert vars(getattr(model, name)).get("_compiled_call_impl") is before.get("_compiled_call_impl")


def test_a_late_compilation_on_the_new_rung_is_not_taken_for_a_leak():
    def dear_to_compile(graph, inputs):
        leak_natively(12)
        return graph.forward

    def validate_once_on_trial(model, output):
        if guard.rung != "fast" and guard.events[-1].step + 6 == model.global_step:
            with torch.no_grad():
                model.encoder(output)

    guard = guarded(Backend("encoder"), fallback=[{"backend": dear_to_compile}, "eager"])
    fit(Distilled(validate_once_on_trial), guard, steps=110)
    assert (guard.rung, kinds(guard)) == ("dear_to_compile", ["growth", "fallback", "leak"])


def test_a_list_is_followed_for_the_whole_model():
    fit(Distilled(), guard := guarded(Backend("decoder"), fallback=["aot_eager", "eager"]), steps=110)
    assert (guard.rungs, kinds(guard)) == (rungs("aot_eager"), ["growth", "fallback", "leak"])


def test_only_the_part_that_fails_to_compile_steps_down():
    def backend(graph, inputs):
        if "atan" in graph.code:
            raise NotImplementedError("this backend knows no such operator")
        return graph.forward

    fit(Distilled(), guard := guarded(backend), steps=3)
    assert guard.rungs == rungs("backend", decoder="inductor")
    assert "goes on in 'inductor' for model.decoder" in guard.events[0].message


def test_a_plain_loop_has_rungs_too():
    model = Distilled()
    with Guard(model, compile="aot_eager") as guard:
        model.training_step(make_batch(0), 0)
        guard.step()
    assert guard.rungs == rungs("aot_eager")


def test_a_resumed_job_starts_with_each_part_where_it_was():
    trainer = fit(compile_by_hand(Distilled(), Backend("decoder")), MemoryGuard(max_growth="12MiB"), steps=80)
    trainer.save_checkpoint("saved.ckpt")
    backend, guard = Backend("decoder"), MemoryGuard()
    fit(compile_by_hand(Distilled(), backend), guard, steps=83, ckpt_path="saved.ckpt")
    assert (guard.rungs, set(backend.calls)) == (rungs("user", decoder="aot_eager"), {"teacher", "encoder"})
    assert "starting on 'aot_eager' for model.decoder" in guard.events[0].message


@pytest.mark.parametrize("index", [None, "1", -1, 2, 9])
def test_a_malformed_arrangement_in_a_checkpoint_is_refused(index):
    def state(index):
        whole = {"index": 0, "lacks_cuda_graphs": False, "is_dynamic": False}
        arrangement = {"whole": whole, "parts": {"decoder": {**whole, "index": index}}}
        return {
            "format": 1,
            "verdict": {"ladder": ["user", "aot_eager", "eager"], "rung": 1, "arrangement": arrangement},
        }

    assert read_state(state(1)).compile_state == state(1)["verdict"]
    with pytest.raises(ValueError, match="malformed verdict"):
        read_state(state(index))


@pytest.mark.long
def test_a_cure_tells_its_cost_and_leaves_a_text_for_an_upstream_issue(capsys):
    guard = MemoryGuard(max_growth="12MiB", dirpath="log")
    fit(compile_by_hand(Distilled(), Backend("decoder")), guard, steps=80)
    main(["report", "log"])
    for card in (guard.events[-1].message, capsys.readouterr().out):
        assert re.search(
            r"a step took [\d.,]+ m?s before, and takes [\d.,]+ m?s now \(not counting compilation\)", card
        )
        assert "your torch.compile can be used again in model.decoder" in card
    text = Path(re.search(r"Report: +(.+)", guard.events[-1].message)[1]).read_text()
    assert f"torch {torch.__version__}" in text and "decoder (Block)" in text
    before, after = re.findall(r"(your [\w. ]+|'\w+')[^:\n]*: ([\d.]+) (\w+) a step", text)
    assert before[0] == "your torch.compile settings"
    assert (float(before[1]), before[2]) == (pytest.approx(0.5, abs=0.1), "MiB")
    assert after[0] == "'aot_eager'" and after[2] != "MiB"


def test_the_time_of_a_step_leaves_out_compiling_and_diagnosing(monkeypatch):
    clock = {"now": 0.0, "compiling": 0.0}
    monkeypatch.setattr(step_times, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(step_times.internals, "seconds_compiling", lambda: clock["compiling"])
    times, medians = step_times.StepTimes(), []
    for seconds, compiling, is_diagnosed in [(9, 0, True), (23, 20, False), (2, 0, False), (25, 20, False)]:
        clock["now"] += seconds
        clock["compiling"] += compiling
        times.end_step(is_diagnosed)
        medians.append(times.typical())
    assert medians == [None, StepTime(3, is_upper_bound=True), StepTime(2), StepTime(2)]


class Lengthening(Distilled):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch.repeat(2 + self.global_step, 1)


@pytest.fixture
def raised_recompile_limit():
    with torch._dynamo.config.patch(cache_size_limit=256):
        yield


@pytest.mark.long
@pytest.mark.usefixtures("raised_recompile_limit")
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_storm_of_shapes_ends_on_the_same_backend_with_dynamic_shapes(by_hand):
    model, backend = Lengthening(), Backend(mib_a_graph=0.5)
    if by_hand:
        compile_by_hand(model, backend, dynamic=False)
    guard = MemoryGuard(compile=None if by_hand else {"backend": backend, "dynamic": False}, max_growth="16MiB")
    fit(model, guard, steps=80)
    assert (guard.rungs, kinds(guard)) == (rungs("user" if by_hand else "fast"), ["growth", "fallback", "leak"])
    assert "with dynamic shapes, where the job stays" in guard.events[-1].message
    assert set(backend.calls.values()) == {80} and max(backend.graphs.values()) <= guard.events[1].step + 3
    assert not torch._dynamo.callback_handler.start_callbacks


@pytest.mark.long
@pytest.mark.usefixtures("raised_recompile_limit")
@pytest.mark.parametrize("by_hand", [False, True])
def test_only_the_part_that_recompiles_on_a_counter_steps_down_and_the_value_is_named(by_hand):
    model, backend = (
        Distilled(lambda *_: setattr(counting, "stage", str(int(counting.stage) + 1))),
        Backend(mib_a_graph=1),
    )
    counting = model.decoder
    if by_hand:
        compile_by_hand(model, backend)
    fit(model, guard := MemoryGuard(compile=None if by_hand else {"backend": backend}, max_growth="16MiB"), steps=80)
    assert guard.rungs == rungs("user" if by_hand else "fast", decoder="eager")
    assert re.search(r"recompiling in model\.decoder: the Python value \w+\.stage", guard.events[-1].message)
    assert (backend.graphs["encoder"], backend.calls["encoder"]) == (1, 80)
