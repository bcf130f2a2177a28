"""CUDA graphs are simulated here: a backend whose gradients, like theirs, are void once it runs in a later batch."""

import pytest
import torch
from torch._inductor.cudagraph_trees import MarkStepBox
from torch.optim.optimizer import _global_optimizer_post_hooks

from guardtrain import MemoryGuard
from guardtrain.compiling.rungs import parse_rung
from tests.training import Model, assert_same_weights, fit, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


class Pool:
    def __init__(self, model):
        self.gradients, self.batch, self.copies = [], None, 0
        for parameter in model.parameters():
            parameter.register_hook(lambda _, parameter=parameter: self.will_receive(parameter))
            parameter.register_post_accumulate_grad_hook(self.has_received)
        self.is_new = {}
        self.rung = {"backend": self.compile, "options": {"triton.cudagraphs": True}}

    def will_receive(self, parameter):
        assert not hasattr(parameter.grad, "is_overwritten")
        self.is_new[parameter] = parameter.grad is None

    def has_received(self, parameter):
        if self.is_new[parameter]:
            self.gradients.append((parameter, parameter.grad))

    def compile(self, graph, inputs, options):
        def run(*args):
            if self.batch != MarkStepBox.mark_step_counter:
                self.batch = MarkStepBox.mark_step_counter
                for parameter, gradient in self.gradients:
                    self.copies += parameter.grad is not None and parameter.grad is not gradient
                    gradient.is_overwritten = True
                self.gradients.clear()
            return graph(*args)

        return run


class KeepsItsGradients(Model):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Model, {"accumulate_grad_batches": 3}),
        (Model, {"accumulate_grad_batches": 3, "validation": 3, "val_check_interval": 4}),
        (KeepsItsGradients, {}),
    ],
)
def test_gradients_that_outlive_a_batch_are_those_of_eager(kind, options):
    model, eager = kind(), kind()
    guard = MemoryGuard(compile=Pool(model).rung)
    fit(model, guard, steps=10, **options)
    fit(eager, steps=10, **options)
    assert guard.events == []
    assert_same_weights(model, eager)


def test_spent_gradients_are_not_copied_on_every_step():
    model = Model()
    pool = Pool(model)
    fit(model, MemoryGuard(compile=pool.rung), steps=20, epoch=5, validation=3)
    assert pool.copies == len(list(model.parameters()))


def test_a_gradient_that_there_is_no_room_to_copy_costs_one_notice(monkeypatch):
    model, eager, clone = Model(), Model(), torch.Tensor.clone

    def clone_on_a_full_card(tensor, **options):
        if any(each.grad is not None and each.grad.data_ptr() == tensor.data_ptr() for each in model.parameters()):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return clone(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "clone", clone_on_a_full_card)
    guard = MemoryGuard(compile=Pool(model).rung)
    fit(model, guard, steps=10)
    fit(eager, steps=10)
    assert kinds(guard) == ["notice"]
    assert "too little free memory" in guard.events[0].message
    assert_same_weights(model, eager)


def test_torch_finds_batches_by_itself_again_after_the_run(monkeypatch):
    monkeypatch.setattr(MarkStepBox, "mark_step_counter", 0)
    model, hooks = Model(), len(_global_optimizer_post_hooks)
    pool = Pool(model)
    fit(model, MemoryGuard(compile=pool.rung), steps=3)
    assert pool.batch != 0 == MarkStepBox.mark_step_counter
    assert len(_global_optimizer_post_hooks) == hooks


@pytest.mark.parametrize(
    ("given", "label"), [("max-autotune", "inductor:max-autotune-no-cudagraphs"), ("reduce-overhead", "inductor")]
)
def test_each_mode_with_cuda_graphs_has_its_like_without_them(given, label):
    rung = parse_rung(given).without_cuda_graphs()
    assert (rung.label, rung.uses_cuda_graphs, rung) == (label, False, parse_rung(label))
