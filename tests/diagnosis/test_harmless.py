"""A diagnosis changes no weight, compiles no graph, and leaves the user's own tools working."""

import bdb
import contextlib
import cProfile
import functools
import inspect
import pstats
import sys

import coverage
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from guardtrain import Guard, MemoryGuard, torch_internals
from tests.installed import need_module
from tests.training import (
    Model,
    assert_same_weights,
    block,
    diagnose,
    fit,
    keep_a_block,
    leak_natively,
    line_of,
    make_batch,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]

# Several take another path, or another derivative, when a dispatch mode is on.
OPERATORS = [
    *(torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.abs, F.gelu, F.silu, F.softplus, F.logsigmoid, F.mish),
    *(functools.partial(each, dim=1) for each in (torch.cumsum, torch.cumprod, torch.logcumsumexp, torch.logsumexp)),
    *(functools.partial(each, dim=1) for each in (torch.prod, torch.std, torch.amax, F.softmax, F.log_softmax)),
    *(torch.prod, torch.median, torch.trace, torch.linalg.norm, F.normalize),
    lambda x: x.sort(1).values * torch.arange(8),
    lambda x: x.topk(3).values,
    lambda x: x @ x.T,
    lambda x: x[None].expand(3, -1, -1) @ x,
    lambda x: torch.einsum("ij,kj->ik", x, x),
    lambda x: x.masked_select(x > 0),
    lambda x: x[torch.randint(8, (20,))],
    lambda x: x.index_put((torch.tensor([1, 1]),), x[:2], accumulate=True),
    lambda x: F.dropout(x, 0.5),
    lambda x: x * torch.rand_like(x),
    lambda x: F.layer_norm(x, (8,)),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.conv1d(x[None], x[..., None]),
    lambda x: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    lambda x: F.cross_entropy(x, torch.arange(8)),
    lambda x: torch.cdist(x.float(), x.float().flip(1)),
    lambda x: torch.fft.rfft(x.float()).abs(),
    lambda x: torch.linalg.svdvals(x.float()),
    lambda x: torch.linalg.eigvalsh(x.float() + x.float().T),
    lambda x: torch.linalg.matrix_exp(x.float() / 8),
    lambda x: torch.linalg.det(x.float()),
]


def every_operator(x):
    return sum(operator(x[:, :8]).float().square().mean().log1p() for operator in OPERATORS)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return every_operator(F.linear(x, torch.eye(16)))


def under_checkpointing(x):
    return checkpoint(every_operator, x, use_reentrant=False) + checkpoint(every_operator, x, use_reentrant=True)


def under_torch_func(x):
    smooth = lambda row: F.dropout(row, 0.2).tanh().cumsum(0).softmax(0).square().sum()  # noqa: E731
    per_sample = torch.func.vmap(torch.func.grad(smooth), randomness="different")(x)
    return (
        per_sample.sum() + torch.func.jacrev(torch.sin)(x[0]).sum() + torch.func.grad(every_operator)(x.detach()).sum()
    )


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        scale = self.function(x)
        return x * (1 + 0.01 * scale.tanh() + 1e-4 * scale.clamp(-100, 100))


def keep_and_leak(model, output):
    """It takes the watch on lines to place the first, and memray the second."""
    model.kept.append(block(0.5))
    leak_natively(0.5)


@pytest.mark.long
@pytest.mark.parametrize("function", [every_operator, under_autocast, under_checkpointing, under_torch_func])
def test_a_diagnosed_run_is_bit_identical(function):
    def train(each_step, *callbacks):
        model = Model(each_step, dropout=0.5)
        model.net.append(Scaled(function))
        fit(model, *callbacks, steps=70)
        return model

    guard = MemoryGuard(max_growth="8MiB")
    assert_same_weights(train(keep_and_leak, guard), train(None))
    assert {each.cause for each in guard.diagnoses} == {"retained_tensors", "native"}


@pytest.mark.long
@pytest.mark.parametrize("is_plain_loop", [False, True])
@pytest.mark.traced
def test_inductor_with_dropout_is_bit_identical_and_compiles_no_new_graph(is_plain_loop):
    def train(*, is_guarded):
        torch.compiler.reset()
        model, graphs = Model(dropout=0.5), torch_internals.graphs_compiled()
        model.net = torch.compile(model.net)
        model.each_step = keep_and_leak if is_guarded else None
        options = {"max_growth": "8MiB", "fallback": []}
        if is_plain_loop:
            guard = loop(model, Guard(model, **options) if is_guarded else None)
        else:
            fit(model, *[guard := MemoryGuard(**options)] * is_guarded, steps=120)
        return model, torch_internals.graphs_compiled() - graphs, guard

    bare, bare_graphs, _ = train(is_guarded=False)
    model, graphs, guard = train(is_guarded=True)
    assert_same_weights(model, bare)
    assert graphs == bare_graphs == 1
    assert line_of(keep_and_leak, 2) in [each.location for each in guard.diagnoses]


def loop(model, guard):
    optimizer = model.configure_optimizers()
    with guard or contextlib.nullcontext():
        for step in range(120):
            optimizer.zero_grad()
            output = model.net(make_batch(step))
            output.square().mean().backward()
            optimizer.step()
            if guard:
                model.each_step(model, output)
                guard.step()
    return guard


def test_no_operator_is_intercepted():
    modes = set()

    def each_step(model, output):
        keep_and_leak(model, output)
        modes.add(torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack())

    assert (len(diagnose(each_step).diagnoses), modes) == (2, {0})


def keeps_and_runs_a_line_once_watched(model, output):
    getattr(model.kept, "app" + "end")(block(0.5))
    if sys.gettrace() is not model.tracer:
        model.was_watched = True


@pytest.mark.traced
def test_coverage_sees_the_lines_that_run_while_they_are_watched_and_after():
    measurement, model = coverage.Coverage(data_file=None, include=__file__), Model(keeps_and_runs_a_line_once_watched)
    with measurement.collect():
        model.tracer = sys.gettrace()
        guard = diagnose(model)
        last_line = sys._getframe().f_lineno
        is_restored = sys.gettrace() is model.tracer
        (lambda: None)()
    first = inspect.getsourcelines(model.each_step)[1]
    assert is_restored and {first + 1, first + 3, last_line + 2} <= set(measurement.get_data().lines(__file__))
    assert guard.diagnoses[0].location == line_of(model.each_step)


@pytest.mark.traced
def test_a_debugger_stops_at_its_breakpoint_on_every_step():
    class Debugger(bdb.Bdb):
        stops = 0

        def user_line(self, frame):
            self.stops += frame.f_code is keep_a_block.__code__
            self.set_continue()

    debugger, code = Debugger(), keep_a_block.__code__
    debugger.set_break(code.co_filename, code.co_firstlineno + 1)
    try:
        guard = debugger.runcall(diagnose, keep_a_block, steps=70)
    finally:
        debugger.clear_all_breaks()
    assert (debugger.stops, guard.diagnoses[0].location) == (70, line_of(keep_a_block))


@pytest.mark.long
def test_the_users_profiler_counts_every_call():
    with cProfile.Profile() as profile:
        guard = diagnose(keep_and_leak)
    assert pstats.Stats(profile).get_stats_profile().func_profiles["keep_and_leak"].ncalls == "130"
    assert len(guard.diagnoses) == 2


@pytest.mark.long
def test_the_users_memray_records_every_step():
    memray = need_module("memray")

    def each_step(model, output):
        model.kept.append(bytearray(b"x") * 500_001)
        leak_natively(0.5)

    with memray.Tracker("users.bin"):
        guard = diagnose(each_step)
    sizes = (each.size for each in memray.FileReader("users.bin").get_allocation_records())
    assert sum(500_001 <= size < 500_100 for size in sizes) == 130  # Pythons differ in a bytearray's header
    assert {each.cause for each in guard.diagnoses} == {"python_objects", "native"}
