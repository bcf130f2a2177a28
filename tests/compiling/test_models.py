"""The usual shapes of LightningModule really get compiled, and stay ordinary modules."""

import copy
import pickle

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from guardtrain import AutoCompile, MemoryGuard, torch_internals
from tests.training import Model, assert_same_weights, batches, fit, kinds, make_batch, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


class Counting:
    """A backend that runs graphs as they are, and counts them and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


class Shaped(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        output = self.compute(batch)
        self.error(output, batch)
        self.log_dict({"error": self.error, "step": float(self.global_step)})
        return F.mse_loss(output, batch)

    def compute(self, batch):
        return self.net(batch)


class OwnForward(Shaped):
    def forward(self, batch):
        return self.net(batch).relu()

    def compute(self, batch):
        return self(batch)


class Listed(Shaped):
    def __init__(self):
        super().__init__()
        self.net = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))

    def compute(self, batch):
        for layer in self.net:
            batch = layer(batch)
        return batch


class Keyed(Shaped):
    def __init__(self):
        super().__init__()
        self.net = nn.ModuleDict({"first": nn.Linear(16, 4), "second": nn.Linear(4, 16)})

    def compute(self, batch):
        return self.net["second"](self.net["first"](batch))


class CallsForward(Shaped):
    def compute(self, batch):
        return self.net.forward(batch)


class Checkpointed(Shaped):
    def compute(self, batch):
        return checkpoint(self.net, batch, use_reentrant=False)


class Manual(Shaped):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.optimizers().zero_grad()
        self.manual_backward(loss, retain_graph=True)
        self.manual_backward(loss)
        self.optimizers().step()


class BuiltLate(Shaped):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        torch.manual_seed(0)
        self.net = nn.Linear(16, 16)


@pytest.mark.parametrize(
    ("shape", "graphs"),
    [
        (Shaped, 1),
        (OwnForward, 1),
        (Listed, 10),
        (Keyed, 2),
        (CallsForward, 2),
        (Checkpointed, 1),
        (Manual, 1),
        (BuiltLate, 1),
    ],
)
def test_each_part_is_compiled_once_and_runs_compiled(shape, graphs):
    backend, model, eager = Counting(), shape(), shape()
    guard = MemoryGuard(compile={"backend": backend})
    fit(model, guard, steps=10)
    fit(eager, steps=10)
    assert (backend.graphs, guard.rung, guard.events) == (graphs, "Counting", [])
    assert backend.calls >= 10 * graphs
    assert_same_weights(model, eager)


@pytest.mark.parametrize(
    ("rung", "label"),
    [
        ("reduce-overhead", "inductor:reduce-overhead"),
        ({"dynamic": True, "fullgraph": True, "options": {"fallback_random": True}}, "inductor"),
        ("aot_eager", "aot_eager"),
    ],
)
def test_real_backends_train_as_eager_does(rung, label):
    model, eager, callback = Manual(), Manual(), AutoCompile(compile=rung)
    fit(model, callback, steps=10)
    fit(eager, steps=10)
    assert (callback.rung, callback.events) == (label, [])
    assert_same_weights(model, eager, 1e-5)


class CountsAfterABreak(nn.Module):
    """As a Temporal Fusion Transformer builds its mask. The backend refuses that graph, and dynamo breaks it again."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, batch):
        batch, length = self.first(batch), torch.full((2,), len(batch)).max()
        torch._dynamo.graph_break()
        return self.second(batch + torch.arange(length)[:, None])


def test_what_torch_compile_trains_with_graph_breaks_is_no_failure():
    def train(guard, wrap):
        model, before = Model(), torch_internals.graphs_compiled()
        model.net = wrap(CountsAfterABreak())
        fit(model, *guard, steps=3)
        torch.compiler.reset()
        return model, torch_internals.graphs_compiled() - before

    model, graphs = train([guard := MemoryGuard(compile="aot_eager")], lambda net: net)
    by_hand, graphs_by_hand = train([], lambda net: torch.compile(net, backend="aot_eager"))
    assert (guard.rungs, guard.events, graphs) == ({"net": "aot_eager"}, [], graphs_by_hand)
    assert_same_weights(model.net, by_hand.net._orig_mod)


def test_the_model_summary_does_not_leave_the_model_eager():
    backend, model = Counting(), OwnForward()
    model.example_input_array = make_batch(0)
    fit(model, MemoryGuard(compile={"backend": backend}), steps=5, validation=2, enable_model_summary=True)
    assert backend.calls >= 5


def test_it_says_so_if_nothing_was_compiled():
    class Bare(Shaped):
        def compute(self, batch):
            return batch * self.net[3].bias

    guard = MemoryGuard(compile="aot_eager")
    fit(Bare(), guard, steps=10)
    assert kinds(guard) == ["notice"]
    assert "nothing was compiled" in guard.events[0].message


def test_keys_pickles_and_copies_are_those_of_the_plain_model():
    class Copy(L.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            model.error.reset()  # its last value has a graph, which nobody can copy
            self.keys, self.copies = list(model.state_dict()), [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]

    model, witness, attributes = OwnForward(), Copy(), set(vars(OwnForward()))
    fit(model, MemoryGuard(compile="aot_eager"), witness, steps=2)
    assert witness.keys == list(OwnForward().state_dict())
    assert set(vars(model)) - {"_hparams"} == attributes
    for twin in witness.copies:
        torch.testing.assert_close(twin(make_batch(0)), model(make_batch(0)))
        for parameter in twin.parameters():
            nn.init.zeros_(parameter)
        assert not twin(make_batch(0)).any()


def whole(backend):
    return torch.compile(Model(), backend=backend)


def child(backend):
    model = Model()
    model.net = torch.compile(model.net, backend=backend)
    return model


def step_method(backend):
    model = Model()
    model.training_step = torch.compile(model.training_step, backend=backend)
    return model


def in_place(backend):
    model = OwnForward()
    model.compile(backend=backend)
    return model


@pytest.mark.parametrize("compile_by_hand", [whole, child, step_method, in_place])
def test_a_model_that_the_user_compiled_is_guarded_and_not_compiled_twice(compile_by_hand):
    backend, guard = Counting(), MemoryGuard()
    trainer = fit(compile_by_hand(backend), guard, steps=4, validation=1)
    assert (guard.rung, guard.events, trainer.global_step) == ("user", [], 4)
    assert backend.calls >= 4
    with pytest.raises(ValueError, match="compiled already"):
        fit(compile_by_hand(backend), MemoryGuard(compile=True), steps=1)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_are_compiled_too(stage):
    backend = Counting()
    getattr(make_trainer(AutoCompile(compile={"backend": backend})), stage)(Model(), batches(3))
    assert backend.calls == 3
