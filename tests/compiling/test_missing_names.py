"""A torch that has moved its private names costs the compiling, and not the job."""

import json

import pytest

from guardtrain.common.faults import Faults, Feature
from guardtrain.compiling import compiled_model, ladder, user_compiled
from guardtrain.compiling.fallback import CompileOptions, Fallback
from guardtrain.compiling.rungs import EAGER, build_ladder
from tests.processes import run_python
from tests.training import Model

PROGRAM = """
import json
import sys

import torch
import torch._dynamo
import torch._inductor
import torch.utils._python_dispatch
import torch.utils.flop_counter  # Lightning imports it, and it uses one of these names

torch.compiler.list_backends()  # it imports modules of torch that use these names too
assert "guardtrain.torch_internals" not in sys.modules
del torch._C._current_graph_task_id, torch._C._current_autograd_node, torch._C._functions.AccumulateGrad
del torch._C._dynamo.eval_frame.get_eval_frame_callback
del torch._TorchCompileInductorWrapper, torch._inductor.list_mode_options
del torch._dynamo.eval_frame.skip_code, torch._dynamo.eval_frame.reset_code
del torch._dynamo.exc.SkipFrame, torch._dynamo.exc.exceptions_allowed_to_be_fallback
del torch._dynamo.utils.counters, torch._dynamo.convert_frame.ConvertFrame
del torch.autograd.graph._engine_run_backward, torch.utils._python_dispatch.TorchDispatchMode

from guardtrain import Guard, MemoryGuard, profile_lines, trace
from tests.training import Model, assert_same_weights, fit, make_batch

fit(plain := Model(), steps=20)
guards = [
    MemoryGuard(),
    MemoryGuard(compile="reduce-overhead"),
    MemoryGuard(compile={"options": {"fallback_random": True}}),
]
for guard in guards:
    fit(model := Model(), guard, steps=20)
    assert_same_weights(model, plain)
with Guard(model, compile="aot_eager") as guard:
    model.net(make_batch(0))
    guard.step()
guards.append(guard)
print(json.dumps([[guard.rung, [(event.kind, event.message) for event in guard.events]] for guard in guards]))
"""


@pytest.mark.long
def test_the_job_trains_in_eager_with_one_notice_on_compiling():
    output = run_python("-c", PROGRAM, env={"GUARDTRAIN_STRICT": "0"}).stdout
    results = json.loads(output.splitlines()[-1])
    assert len(results) == 4
    for rung, events in results:
        assert rung == "eager"
        assert {kind for kind, _ in events} == {"notice"}
        assert sum("compiling" in message for _, message in events) == 1


def test_once_compiling_is_off_dynamo_is_never_asked_and_steps_can_be_calm(monkeypatch):
    options = CompileOptions(build_ladder(True, None), compiles=True, intervenes=True, tries_smallest_cure=True)
    for module in (compiled_model, ladder, user_compiled):
        monkeypatch.setattr(module, "internals", None)
    faults = Faults()
    faults.off.add(Feature.COMPILING)
    events = []
    fallback = Fallback(Model(), options, faults, events.append, lambda: (0, 0), may_change=True)
    fallback.prepare()
    fallback.start(None, step=0)
    fallback.begin_batch()
    reading = fallback.read(step=1)
    assert not reading.is_compiled and not reading.can_change and fallback.is_settled
    assert (fallback.ladder.rung, fallback.ladder.labels, events) == (EAGER, (), [])
    fallback.ladder.remove()
