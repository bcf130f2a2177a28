"""A failed allocation is explained, the finished steps are saved, and the error goes on."""

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from guardtrain import Guard, MemoryGuard, latest_checkpoint
from guardtrain.integrations.lightning.internals.saving import is_tuning
from tests.jobs.resumable import Resumable, Traced
from tests.training import MIB, Model, assert_same_weights, batches, block, fit, kinds, make_trainer, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def run_out(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)  # refused at once, so no memory is touched


def fail(model, *callbacks, guard=None, **options):
    guard = guard or MemoryGuard()
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
        fit(model, *callbacks, guard, **options)
    assert type(caught.value) is RuntimeError and guard.events[-1].kind == "oom"
    return guard.events[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leaks", "room", "verdict"),
    [(False, 400, "one oversized batch"), (True, 150, "a step filled it"), (True, 5000, "a step had taken")],
)
def test_the_card_names_a_standing_leak_and_blames_the_batch_only_without_one(leaks, room, verdict):
    def each_step(model, output):
        if leaks or not model.kept:
            model.kept.append(block(1 if leaks else 64))
        if model.global_step == 90:
            run_out()

    guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + room * MIB, on_limit="warn")
    event = fail(Model(each_step), guard=guard)
    for words in (verdict, "steps ago", "parameters", "gradients", "optimizer state", "the rest", "model.kept"):
        assert words in event.message
    assert ("batch size" in event.message, event.diagnosis is None) == (not leaks, not leaks)
    assert (event.checkpoint, latest_checkpoint(".")) == (None, None)


class FailsIn(L.Callback):
    """In a hook, once so many steps have finished and so many batches of the next."""

    def __init__(self, hook, steps, batches=0):
        calls = []

        def hook_function(trainer, *_):
            if trainer.global_step == steps and (calls.append(None) or len(calls) > batches):
                run_out()

        setattr(self, hook, hook_function)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 9}])
@pytest.mark.parametrize(
    ("hook", "steps", "batches_more"),
    [
        ("on_train_batch_start", 3, 0),
        ("on_before_backward", 4, 0),
        ("on_after_backward", 4, 1),
        ("on_before_backward", 5, 1),
        ("on_train_batch_end", 4, 0),
        ("on_train_batch_end", 4, 1),
        ("on_validation_batch_start", 3, 1),
        ("on_validation_epoch_end", 3, 0),
        ("on_train_epoch_end", 3, 0),
        ("on_train_epoch_start", 3, 0),
    ],
)
def test_the_finished_steps_are_saved_and_a_resume_carries_on_from_them(hook, steps, batches_more, length):
    def train(model, *callbacks, ckpt_path=None):
        same_batch = [next(iter(batches(1)))] * 6  # so that it does not matter that the data restarts
        trainer = make_trainer(*callbacks, num_sanity_val_steps=0, accumulate_grad_batches=2, **length)
        trainer.fit(model, torch.utils.data.DataLoader(same_batch, batch_size=None), batches(2), ckpt_path=ckpt_path)
        return model

    whole, guard = train(Traced([])), MemoryGuard()
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        train(Traced([]), FailsIn(hook, steps, batches_more), guard)
    (event,) = guard.events
    assert event.checkpoint == latest_checkpoint("guardtrain") and event.checkpoint in event.message
    assert torch.load(event.checkpoint)["global_step"] == steps
    resumed = train(Traced([]), ckpt_path=event.checkpoint)
    assert [each for each in resumed.trail if type(each) is tuple] == [
        each for each in whole.trail if type(each) is tuple and each[2] >= steps
    ]
    assert_same_weights(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 11}])
@pytest.mark.parametrize("failing", [5, 7])
def test_a_stateful_loader_loses_the_failed_batch_and_keeps_its_epochs(failing, length):
    guard = MemoryGuard()
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        make_trainer(FailsIn("on_before_backward", failing), guard, **length).fit(Traced([]), Resumable(4), batches(1))
    trainer = make_trainer(num_sanity_val_steps=0, **length)
    trainer.fit(resumed := Traced([]), Resumable(4), batches(1), ckpt_path=guard.events[-1].checkpoint)
    steps = [each for each in resumed.trail if type(each) is tuple]
    assert steps == [(*divmod(at, 4), at - 1) for at in range(failing + 1, 12)]
    assert resumed.trail.count("validated") == 1 + (failing == 5)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 3


@pytest.mark.slow
def test_the_card_blames_a_validation_run_that_kept_growing():
    model = Model()
    model.validation_step = lambda *_: run_out() if len(model.kept) == 80 else model.kept.append(block(1))
    message = fail(model, steps=5, validation=100).message
    assert "the validation run had kept" in message and "batch size" not in message and "model.kept" in message


def test_nothing_is_saved_once_the_optimizer_has_begun(monkeypatch):
    model = Model(lambda model, _: model.global_step == 3 and monkeypatch.setattr(torch.Tensor, "addcdiv_", run_out))
    event = fail(model)
    assert (event.checkpoint, latest_checkpoint(".")) == (None, None) and "only a part of the weights" in event.message


def test_nor_if_it_may_run_within_backward():
    model = Model()
    model.net[0].weight.register_post_accumulate_grad_hook(lambda _: run_out() if model.global_step == 3 else None)
    assert fail(model).checkpoint is None


def test_nor_before_the_first_step():
    assert "no step has finished" in fail(Model(run_out)).message and latest_checkpoint(".") is None


class Tunable(Model):
    lr, batch_size, validation_step = 1e-3, 2, None

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=self.batch_size)


def test_the_tuners_search_for_a_batch_size_is_left_alone():
    model = Tunable(lambda model, output: len(output) > 4 and run_out())
    assert Tuner(make_trainer(guard := MemoryGuard(), max_epochs=1)).scale_batch_size(model) <= 4
    assert (guard.events, latest_checkpoint(".")) == ([], None)


def test_a_search_is_known_for_one_from_within():
    """A spawned rank reports its failures by itself, in a search too."""
    model = Tunable(lambda model, _: model.kept.append(is_tuning(None)))
    tuner = Tuner(trainer := make_trainer(max_epochs=1))
    tuner.scale_batch_size(model, max_trials=1)
    searched = len(model.kept)
    tuner.lr_find(model, num_training=3)
    assert 0 < searched < len(model.kept) and all(model.kept)
    trainer.fit(model)
    assert not model.kept[-1]


@pytest.mark.parametrize("in_optimizer", [False, True])
def test_a_plain_loop_is_saved_unless_its_optimizer_failed(in_optimizer):
    model = torch.nn.Linear(1, 1)
    guard = Guard(model, save=lambda path: torch.save(model.state_dict(), path))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"), guard:
        guard.step()
        torch.optim.SGD(model.parameters()).step(run_out) if in_optimizer else run_out()
    assert kinds(guard) == ["oom"]
    assert guard.events[0].checkpoint == latest_checkpoint("guardtrain")
    assert (guard.events[0].checkpoint is None) == in_optimizer
