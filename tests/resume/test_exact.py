"""A fit that is stopped again and again ends as an uninterrupted one does, or it is refused."""

import contextlib
import itertools
import shutil
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.engine.session import Session
from guardtrain.resume import records
from guardtrain.resume.refusals import JobRefused
from tests.resume.position.jobs import Job, Samples, restarted, seed, start, tight_guard
from tests.resume.position.test_restoring_position import PERSISTENT, InPlace, sampled, shuffled
from tests.resume.support import QUIET, Run, new_process
from tests.training import MIB, assert_same_weights, block, kinds, make_trainer, of_this_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("as_the_first_fit"),
    QUIET,
    pytest.mark.filterwarnings("ignore:Your `Iterable"),
]

STOPS = (2, 5, 8, 10, 14)


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[0])


class KeepsItsOwn(L.Callback):
    """It has an average of the weights, sums that each epoch begins, and a metric."""

    def on_fit_start(self, trainer, module):
        nn.init.normal_(module.net[2].weight)
        self.average = [weight.detach().clone() for weight in module.parameters()]
        self.mean = torchmetrics.MeanMetric()

    def on_train_epoch_start(self, trainer, module):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])
        module.log("loss", outputs["loss"], on_epoch=True, batch_size=1)
        self.mean.update(outputs["loss"])
        for average, weight in zip(self.average, module.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)

    def on_train_epoch_end(self, trainer, module):
        module.trail.append((torch.stack(self.losses).sum().item(), self.mean.compute().item()))
        module.trail.append(trainer.callback_metrics["loss_epoch"].item())

    def on_train_end(self, trainer, module):
        module.trail.append([average.tolist() for average in self.average])


class AsksToStop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 2


CALLBACKS = {
    "its own state": (KeepsItsOwn, {}),
    "its own state, and no validation": (KeepsItsOwn, {"limit_val_batches": 0}),
    "unfreezing": (Unfreezes, {}),
    "a search for the rate": (lambda: callbacks.LearningRateFinder(1e-4, 0.1, 15), {}),
    "weight averaging": (lambda: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=1, device=None), {}),
    "pruning": (lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2), {}),
    "a schedule of accumulation": (lambda: callbacks.GradientAccumulationScheduler({1: 2}), {}),
    "a pending stop": (AsksToStop, {"min_epochs": 2}),
}


def until_done(train):
    """Return the model after as many starts as it takes, and how many those were."""
    for starts in range(1, 2 + len(STOPS)):
        try:
            return train(tight_guard(resume=True), stops=STOPS), starts
        except MemoryLimitReached:
            new_process()
    raise AssertionError("it makes no progress")


@pytest.mark.long
@pytest.mark.parametrize("name", CALLBACKS)
def test_with_a_callback_that_has_state(name, monkeypatch):
    monkeypatch.setattr(Job, "lr", 0.01, raising=False)
    make, options = CALLBACKS[name]

    def train(*guard, stops=()):
        return start(shuffled(), make(), *guard, stops=stops, **options)

    whole = train()
    if name == "a search for the rate":  # whose own steps are not to be stopped in
        monkeypatch.setattr(Job, "on_train_start", lambda self: setattr(self.own, "jump", 0))
    model, starts = until_done(train)
    assert starts > 3
    assert model.trail == whole.trail
    assert_same_weights(model, whole)


class Counted:
    """A stream with a state and no length, of which Lightning fetches one batch ahead."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < 18:
            self.given += 1
            yield torch.full((2, 2), float(self.given))

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class NotesItsRestore(Counted):
    """As litdata's loader does, it clears that note only when it is read past its last batch."""

    is_restored = False

    def __len__(self):
        return 6

    def __iter__(self):
        self.given = self.given if self.is_restored else 0
        while self.given < 6:
            self.given += 1
            yield torch.full((2, 2), float(self.given))
        self.is_restored = False

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.is_restored = True


class SkipsAhead(Counted):
    """Its state is not all that it needs, since the order within it is drawn anew."""

    def __init__(self):
        self.inner = shuffled()()
        self.given = self.to_skip = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.given, self.to_skip = self.to_skip, 0
        for batch in itertools.islice(self.inner, self.given, None):
            self.given += 1
            yield batch

    def load_state_dict(self, state):
        self.to_skip = state["given"]


class CountsInItsWorker(Samples):
    def __init__(self):
        super().__init__(12)
        self.calls = 0

    def __getitem__(self, number):
        self.calls += 1
        return torch.tensor([number, self.calls], dtype=torch.float32)


class InBatches:
    """A batch sampler with no length, which counts its epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from torch.arange(12).roll(self.epoch).view(6, 2).tolist()


class SizedNoise(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        for _ in range(12):
            sample = torch.randn(2)
            yield sample


class Pool(IterableDataset):
    """What is in its pool depends on numbers that dropout has drawn too."""

    def __iter__(self):
        pool = []
        for number in range(60):
            pool.append(torch.tensor([number, 0.0]))
            if len(pool) > 20:
                yield pool.pop(torch.randint(len(pool), ()))


DATA = {
    "a pool that draws as dropout does": lambda: DataLoader(Pool(), batch_size=2),
    "a sampler that shuffles in place": sampled(InPlace),
    "a sampler with no length": lambda: DataLoader(Samples(12), batch_sampler=InBatches()),
    "the same, with a worker": lambda: DataLoader(Samples(12), batch_sampler=InBatches(), num_workers=1),
    "a stateful stream": Counted,
    "a loader whose state lacks a global generator": SkipsAhead,
    "a loader that notes its restore": NotesItsRestore,
    "a counter in a worker": lambda: DataLoader(CountsInItsWorker(), 2, num_workers=1, persistent_workers=True),
    "a stream with a length that draws as dropout does": lambda: DataLoader(SizedNoise(), batch_size=2),
}


@pytest.mark.long
@pytest.mark.parametrize("name", DATA)
def test_with_data_that_has_state(name):
    model, guards = restarted(DATA[name], STOPS)
    assert len(guards) == 6
    assert model.trail == start(DATA[name]).trail


@pytest.mark.long
@pytest.mark.parametrize("sanity_batches", [0, 2])
def test_with_persistent_workers_that_augment_the_validation_data(sanity_batches, monkeypatch):
    monkeypatch.setattr(Job, "validation_step", lambda self, batch, batch_idx: self.trail.append(batch.tolist()))
    options = {"validation": PERSISTENT, "num_sanity_val_steps": sanity_batches}
    assert restarted(shuffled(), STOPS, **options)[0].trail == start(shuffled(), **options).trail


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_with_a_scripted_layer_whose_buffers_python_does_not_hold(monkeypatch):
    usual = Job.__init__

    def build(self, *arguments, **options):
        usual(self, *arguments, **options)
        self.net.insert(1, torch.jit.script(nn.BatchNorm1d(8)))

    monkeypatch.setattr(Job, "__init__", build)
    assert_same_weights(restarted(shuffled(), STOPS)[0], start(shuffled()))


def test_a_fit_whose_best_model_has_been_deleted_is_refused():
    def train(guard):
        saver = callbacks.ModelCheckpoint("best", monitor="score")
        start(shuffled(), saver, guard, stops={8}, enable_checkpointing=True)

    with pytest.raises(MemoryLimitReached):
        train(tight_guard(resume=True))
    shutil.rmtree("best")
    with pytest.raises(JobRefused, match=r"its best model, .* is missing"):
        train(MemoryGuard(resume=True))


def test_a_loader_whose_state_is_enough_is_not_read_forward(monkeypatch):
    own = of_this_process(made=0)
    usual = torch.full

    def count(size, *arguments, **options):
        own.made += size == (2, 2)
        return usual(size, *arguments, **options)

    monkeypatch.setattr(torch, "full", count)
    restarted(NotesItsRestore, STOPS)
    assert own.made == 18


class Shuffled(IterableDataset):
    """The order of each shard depends on numbers that dropout has drawn too, and a loop is iterating over it."""

    def __iter__(self):
        for _ in range(3):
            for number in torch.randperm(10).tolist():
                yield torch.tensor([number, 0.0])


def test_a_stream_that_cannot_be_replayed_is_refused_and_the_checkpoint_is_kept():
    with pytest.raises(JobRefused, match="the loader yields other batches"):
        restarted(lambda: DataLoader(Shuffled(), batch_size=2), {7})
    assert "state_dict" in torch.load(latest_checkpoint("guardtrain"), weights_only=True)


def test_data_that_was_built_differently_is_refused_by_its_name():
    def with_a_row(row):
        rows = torch.zeros(5_000, 2)
        rows[1_234] = row  # which no sample of it would show
        return lambda: DataLoader(TensorDataset(rows), batch_size=2, collate_fn=lambda rows: rows[0][0][None])

    with pytest.raises(MemoryLimitReached):
        start(with_a_row(1), tight_guard(resume="job"), stops={2})
    new_process()
    with pytest.raises(JobRefused, match=r"has built train_dataloader\.dataset\.tensors\[0\] differently") as refusal:
        start(with_a_row(2), MemoryGuard(resume="job"))
    (checkpoint,) = Path.cwd().rglob("*.ckpt")
    assert str(refusal.value).endswith(f"as ckpt_path. The checkpoint's path is {checkpoint}.")


class Cycles(L.Callback):
    def __init__(self):
        self.unlabelled = (number for number in itertools.count())

    def on_train_batch_start(self, *_):
        next(self.unlabelled)


def test_what_cannot_be_saved_is_told_at_the_first_save_and_at_the_stop_and_refused():
    guard = tight_guard(resume=True)
    saver = callbacks.ModelCheckpoint()
    with pytest.raises(MemoryLimitReached, match=r"Cycles\.unlabelled \(a generator\) is partly consumed"):
        start(shuffled(), Cycles(), saver, guard, stops={8}, enable_checkpointing=True)
    assert kinds(guard) == ["notice", "stop"]
    new_process()
    with pytest.raises(JobRefused, match=r"Cycles\.unlabelled"):
        start(shuffled(), Cycles(), MemoryGuard(resume=True), stops={8})


def test_a_step_that_fetches_its_own_batches_is_refused_in_mid_epoch(monkeypatch):
    usual = Job.training_step
    monkeypatch.setattr(Job, "training_step", lambda self, dataloader_iter: usual(self, *next(dataloader_iter)[:2]))
    with pytest.warns(UserWarning, match="dataloader_iter"), pytest.raises(JobRefused, match="fetches its own batches"):
        restarted(shuffled(), {2})


class Crashes(L.Callback):
    def __init__(self, batch):
        self.own = of_this_process(batch=batch)

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.own.batch:
            raise ZeroDivisionError


@pytest.mark.parametrize(
    "when", [{"every_n_train_steps": 2}, {"save_on_train_epoch_end": False}, {"save_on_train_epoch_end": True}]
)
def test_the_users_checkpoint_has_the_hooks_that_came_after_it_and_the_pending_gradients(when, monkeypatch):
    def decay(self, *_):
        self.net[0].weight.data *= 0.9

    for hook in ("on_train_batch_end", "on_validation_end"):
        monkeypatch.setattr(Job, hook, decay)

    def train(*others):
        options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "enable_checkpointing": True}
        return start(shuffled(22), callbacks.ModelCheckpoint("mine", **when), *others, **options)

    with pytest.raises(ZeroDivisionError):
        train(Crashes(15), MemoryGuard(resume=True))
    new_process()
    guard = MemoryGuard(resume=True)
    model, whole = train(Crashes(None), guard), train()
    assert "mine" in guard.events[0].checkpoint
    assert model.trail == whole.trail
    assert_same_weights(model, whole)


def test_an_interval_that_is_a_time_goes_on_across_restarts(monkeypatch):
    clock = of_this_process(now=time.monotonic())
    usual = Job.training_step

    def take_a_minute(self, batch, batch_idx):
        clock.now += 60
        return usual(self, batch, batch_idx)

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(Job, "training_step", take_a_minute)
    options = {"val_check_interval": timedelta(minutes=4, seconds=30)}
    model, _ = restarted(shuffled(), STOPS, **options)
    assert [row for row in model.trail if row[0] == "validated"] == [("validated", step) for step in (4, 9, 14)]


def test_a_finished_fit_is_restored_and_is_not_trained_again(monkeypatch):
    monkeypatch.setattr(Job, "train_dataloader", lambda self: shuffled()())

    def script(stops=(), guard=tuple):
        first = start(lambda: None, KeepsItsOwn(), *guard(), reload_dataloaders_every_n_epochs=1)
        return first, start(shuffled(14), *guard(), stops=stops)

    whole = script()
    run = Run(monkeypatch)
    guards = []

    def guard():
        guards.append(tight_guard())
        return guards[-1:]

    with pytest.raises(MemoryLimitReached):
        script({4}, guard)
    assert [fit.is_restorable for fit in run.supervision.fits_of(0)] == [True, False]
    assert len(list(Path().rglob("*.ckpt"))) == 1  # the end of the first is not among what a script would find
    run.next_attempt()
    for model, expected in zip(script({4}, guard), whole, strict=True):
        assert model.trail == expected.trail
        assert_same_weights(model, expected)
    assert "had finished at step 18" in guards[2].events[0].message


class Keeps(L.Callback):
    """Leaks 1 MiB a step, and may read all of it at the end."""

    def __init__(self, reads):
        self.kept = []
        self.reads = reads

    def on_train_batch_end(self, *_):
        self.kept.append(block(1))

    def on_train_end(self, trainer, module):
        module.trail.append(torch.cat(self.kept).sum().item() if self.reads else len(self.kept))


@pytest.mark.parametrize("reads", [False, True])
def test_a_leak_is_left_behind_and_a_read_of_it_is_refused_even_if_it_is_caught(reads, monkeypatch):
    monkeypatch.setattr(Session, "rooms", lambda self: {"cpu": 16 * MIB})  # SIMULATED, as the jump to the limit is
    run = Run(monkeypatch)
    with pytest.raises(MemoryLimitReached):
        start(shuffled(), Keeps(reads), tight_guard(), stops={14})
    assert max(path.stat().st_size for path in Path().rglob("*.rank0")) < MIB
    run.next_attempt()
    with contextlib.suppress(JobRefused):
        assert start(shuffled(), Keeps(reads), MemoryGuard(), stops={14}).trail[-1] == 18
    (fit,) = run.supervision.fits_of(1)
    assert ("Keeps.kept is read" in str(fit.refusal)) == reads


SCALE = 1.0


def test_an_experiment_that_differs_only_in_a_global_is_refused_unless_it_has_the_name(monkeypatch):
    usual = Job.training_step
    monkeypatch.setattr(Job, "training_step", lambda self, batch, batch_idx: SCALE * usual(self, batch, batch_idx))
    with pytest.raises(MemoryLimitReached):
        start(shuffled(), tight_guard(resume=True), stops={2})
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    with pytest.raises(JobRefused, match=r"has built tests\.resume\.test_exact\.SCALE differently"):
        start(shuffled(), MemoryGuard(resume=True), stops={2})
    (record,) = records.records_in("guardtrain")
    new_process()
    guard = MemoryGuard(resume=record.job)
    start(shuffled(), guard)
    assert "SCALE" in guard.events[0].message


def test_a_damaged_state_file_gives_way_to_the_checkpoint_before():
    for _ in range(2):
        with pytest.raises(MemoryLimitReached):
            start(shuffled(), tight_guard(resume="job"), stops=STOPS)
    new_process()
    newest = max(Path().rglob("*.rank0"))
    newest.write_bytes(newest.read_bytes()[:-20])
    guard = MemoryGuard(resume="job")
    assert start(shuffled(), guard).trail == start(shuffled()).trail
    assert kinds(guard) == ["notice", "resume"]
    assert "at step 3" in guard.events[1].message


class Counts(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trainer.seen = getattr(trainer, "seen", 0) + 1
        module.trail.append(trainer.seen)


def test_with_a_callback_that_is_added_in_mid_fit_and_keeps_its_count_on_the_trainer(monkeypatch):
    monkeypatch.setattr(Job, "on_train_epoch_end", lambda self: self.trainer.callbacks.append(Counts()))
    assert restarted(shuffled(), STOPS)[0].trail == start(shuffled()).trail


@pytest.mark.parametrize("resume", [True, "job"])
def test_a_script_may_try_again_with_the_same_model(resume):
    def train(model, *others):
        saver = callbacks.ModelCheckpoint("mine", every_n_train_steps=4)
        trainer = make_trainer(saver, *others, max_epochs=3, enable_checkpointing=True)
        trainer.fit(model, shuffled()(), DataLoader(Samples(2)))
        return model

    seed()
    model = Job([])
    with pytest.raises(ZeroDivisionError):
        train(model, Crashes(10), MemoryGuard(resume=resume))
    train(model, Crashes(None), MemoryGuard(resume=resume))
    seed()
    whole = train(Job([]))
    assert model.trail == whole.trail
    assert_same_weights(model, whole)
