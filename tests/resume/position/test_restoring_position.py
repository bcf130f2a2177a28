"""A resumed fit trains on what an uninterrupted one would have, and draws the same random numbers."""

import pickle
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, Subset, WeightedRandomSampler

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.resume.refusals import JobRefused
from tests.engine.test_out_of_memory import FailsIn
from tests.jobs.resumable import Resumable
from tests.resume.position.jobs import Job, Samples, Stream, restarted, start, tight_guard
from tests.resume.support import new_process
from tests.training import MIB, assert_same_weights, block, kinds, of_this_process, used_now

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("as_the_first_fit"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when"),
]


def shuffled(length=12, **options):
    return lambda: DataLoader(Samples(length), batch_size=2, shuffle=True, **options)


class OwnOrder(Sampler):
    def __init__(self):
        self.generator, self.epoch = np.random.default_rng(5), 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.generator.permutation(12), self.epoch).tolist())


class Noise(IterableDataset):
    """Draws from the generator that dropout draws from."""

    def __iter__(self):
        return (torch.randn(2) for _ in range(12))


class Doubled(Resumable):
    def __iter__(self):
        return (each[:2, :2] for each in super().__iter__())


def sampled(sampler, **options):
    return lambda: DataLoader(Samples(12), batch_size=2, sampler=sampler(), **options)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
DATA = {
    "shuffled": (shuffled(), {}),
    "accumulated": (shuffled(22), {"accumulate_grad_batches": 2, "val_check_interval": 3}),
    "plateau": (shuffled(), {"plateau": True, "val_check_interval": 4}),
    "by steps": (shuffled(), {"max_steps": 16, "limit_val_batches": 0}),
    "limited": (shuffled(40), {"limit_train_batches": 6, "check_val_every_n_epoch": 2}),
    "own generator": (lambda: shuffled(generator=torch.Generator().manual_seed(3))(), {}),
    "weighted": (sampled(lambda: WeightedRandomSampler(range(1, 13), 12)), {}),
    "own sampler": (sampled(OwnOrder), {}),
    "distributed": (sampled(lambda: DistributedSampler(range(12), 1, 0), num_workers=1), {}),
    "workers": (shuffled(num_workers=2), {}),
    "persistent": (shuffled(num_workers=2, persistent_workers=True), {"validation": PERSISTENT}),
    "cycled": (lambda: [shuffled()(), shuffled(4)()], {}),
    "padded": (lambda: CombinedLoader([shuffled()(), shuffled(4)()], "max_size"), {}),
    "stateful": (lambda: Doubled(6), {}),
    "stream": (lambda: DataLoader(Stream(12), batch_size=2), {}),
    "stream in workers": (lambda: DataLoader(Stream(12), batch_size=2, num_workers=2), {}),
    "persistent stream": (lambda: DataLoader(Stream(12), batch_size=2, **PERSISTENT), {}),
    "noise": (lambda: DataLoader(Noise(), batch_size=2), {}),
    "list": (lambda: Listed(), {}),
}


class Listed:
    """No DataLoader at all."""

    def __len__(self):
        return 6

    def __iter__(self):
        return (torch.ones(2, 2) * at for at in random.sample(range(6), 6))


@pytest.mark.long
@pytest.mark.parametrize("name", DATA)
def test_a_job_that_is_stopped_again_and_again_ends_as_if_it_never_was(name):
    data, options = DATA[name]
    whole = start(data, **options)
    model, guards = restarted(data, {2, 5, 8, 10}, **options)
    assert model.trail == whole.trail
    assert_same_weights(model, whole)
    assert len(guards) == 5 and all(kinds(each)[0] == "resume" for each in guards[1:])
    assert not any("notice" in kinds(guard) for guard in guards)


def test_loaders_that_are_made_anew_at_random_for_each_epoch(monkeypatch):
    monkeypatch.setattr(Job, "train_dataloader", lambda self: sampled(lambda: random.sample(range(12), 12))())
    whole = start(lambda: None, reload_dataloaders_every_n_epochs=1)
    assert restarted(lambda: None, {5, 8}, reload_dataloaders_every_n_epochs=1)[0].trail == whole.trail


def test_loaders_that_a_scheduler_has_asked_for_early(monkeypatch):
    usual = Job.configure_optimizers
    monkeypatch.setattr(
        Job, "configure_optimizers", lambda self: self.trainer.estimated_stepping_batches and usual(self)
    )
    assert restarted(shuffled(), {2, 8})[0].trail == start(shuffled()).trail


def test_a_schedule_of_accumulation_holds_in_the_resumed_epoch():
    def train(*callbacks, **options):
        return start(shuffled(), GradientAccumulationScheduler({1: 2}), *callbacks, **options)

    with pytest.raises(MemoryLimitReached) as stop:
        train(tight_guard(), stops={6})
    assert_same_weights(train(MemoryGuard(), ckpt_path=stop.value.checkpoint), train())


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("plateau", {"every_n_train_steps": 2}),
        ("plateau", {"save_on_train_epoch_end": False}),
        ("plateau", {"save_on_train_epoch_end": True}),
        ("accumulated", {"save_on_train_epoch_end": False}),
        ("by steps", {"save_on_train_epoch_end": True}),
        ("stream", {"every_n_train_steps": 3}),
    ],
)
def test_with_resume_each_of_the_users_checkpoints_carries_on_too(name, when):
    data, options = DATA[name]
    saver = ModelCheckpoint("mine", save_top_k=-1, **when)
    whole = start(data, saver, MemoryGuard(resume=True), enable_checkpointing=True, **options)
    paths = sorted(Path("mine").iterdir())
    assert len(paths) >= 3
    for path in paths[:5]:
        model = start(data, MemoryGuard(resume=True), ckpt_path=path, **options)
        assert model.trail == whole.trail[len(whole.trail) - len(model.trail) :], path
        assert_same_weights(model, whole)


@pytest.mark.long
@pytest.mark.parametrize("step", [2, 6])
def test_a_metric_of_the_epoch_counts_the_batches_from_before_the_resume(step, monkeypatch):
    def step_and_log(self, batch, batch_idx, usual=Job.training_step):
        self.log("mean", loss := usual(self, batch, batch_idx), on_step=True, on_epoch=True)
        self.log("most", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def note(self):
        self.trail.append([self.trainer.callback_metrics[each].item() for each in ("mean", "mean_epoch", "most")])

    monkeypatch.setattr(Job, "training_step", step_and_log)
    monkeypatch.setattr(Job, "on_train_epoch_end", note)
    saver = ModelCheckpoint("mine", "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = start(shuffled(), saver, MemoryGuard(resume=True), enable_checkpointing=True)
    model = start(shuffled(), MemoryGuard(resume=True), ckpt_path=f"mine/step={step}.ckpt")
    assert model.trail == whole.trail[step + 1 :]


def test_the_best_model_is_remembered_though_a_restart_has_a_new_logger_version():
    def train(stops):
        saver, options = ModelCheckpoint(monitor="score"), {"logger": CSVLogger("logs"), "enable_checkpointing": True}
        start(shuffled(), saver, tight_guard(resume="job"), stops=stops, **options)
        return Path(saver.best_model_path)

    with pytest.raises(MemoryLimitReached):
        train({8})
    new_process()
    assert train(()).parts[-3:] == ("version_0", "checkpoints", "epoch=0-step=6.ckpt")


def test_without_resume_the_users_checkpoints_have_no_position():
    start(shuffled(), ModelCheckpoint("mine"), MemoryGuard(), enable_checkpointing=True)
    state = torch.load(latest_checkpoint("mine"))["callbacks"]["MemoryGuard"]
    assert set(state) == {"format", "job", "attempt", "saved", "verdict"}


def fail_once(name, hook):
    """Have an allocation fail there, and return a function that starts the job again."""
    data, options = DATA[name]
    failure = FailsIn(hook, *((3, 1) if name == "accumulated" else (6 if "validation" in hook else 4,)))
    own = of_this_process(fail=getattr(failure, hook))  # so that its count of calls is none of the job's state
    setattr(failure, hook, lambda *arguments, **options: own.fail(*arguments, **options))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        start(data, failure, MemoryGuard(resume=True), **options)
    return lambda *callbacks: start(data, *callbacks, **options)


@pytest.mark.parametrize("name", ["accumulated", "noise", "workers"])
def test_a_validation_that_failed_is_run_again_as_it_was(name):
    train = fail_once(name, "on_validation_batch_end")
    guard = MemoryGuard(resume=True)
    model, whole = train(guard), train()
    assert_same_weights(model, whole)
    assert model.trail == whole.trail
    assert kinds(guard) == ["resume"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["accumulated", "stream", "workers"])
def test_a_step_that_failed_is_run_again_as_it_was_if_steps_change_only_the_weights(name, monkeypatch):
    monkeypatch.setattr(Job, "trail", property(lambda self: [], lambda self, trail: None), raising=False)
    monkeypatch.setattr(Samples, "loaded", Job.trail, raising=False)
    train = fail_once(name, "on_before_backward")
    guard = MemoryGuard(resume=True)
    assert_same_weights(train(guard), train())
    assert kinds(guard) == ["resume"]


def test_a_step_that_failed_is_refused_if_it_may_have_changed_more():
    train = fail_once("shuffled", "on_before_backward")
    with pytest.raises(JobRefused, match=r"in mid-step, when that step may have changed model\.trail"):
        train(MemoryGuard(resume=True))


def stopped(data, at=8, **options):
    with pytest.raises(MemoryLimitReached) as stop:
        start(data, tight_guard(), stops={at}, **options)
    return stop.value.checkpoint


def numbers(model, epoch):
    return [int(row[0]) for each in model.trail if each[0] == epoch for row in each[2]]


def test_what_was_seen_is_not_loaded_again_and_the_state_is_small_and_plain():
    path, samples = stopped(shuffled(100_000), limit_train_batches=20), Samples(100_000)
    data = lambda: DataLoader(samples, batch_size=2, shuffle=True)  # noqa: E731
    model = start(data, guard := MemoryGuard(), ckpt_path=path, limit_train_batches=20, max_epochs=1)
    assert samples.loaded == numbers(model, 0) and len(samples.loaded) == 22 and guard.events == []
    state = torch.load(path, weights_only=True)["callbacks"]["MemoryGuard"]
    assert state["format"] == state["position"]["format"] == 1 and len(pickle.dumps(state)) < 50_000


def test_without_resume_new_workers_give_the_same_samples_and_repeat_no_random_number():
    data = shuffled(num_workers=1)
    whole, model = start(data), start(data, MemoryGuard(), ckpt_path=stopped(data))
    drawn = [row[1] for each in whole.trail if each[0] == 1 for row in each[2]]
    assert numbers(model, 1) == numbers(whole, 1)[6:] and numbers(model, 2) == numbers(whole, 2)
    assert not set(drawn) & {row[1] for each in model.trail if each[0] == 1 for row in each[2]}


def test_another_length_begins_the_epoch_again_and_says_so():
    model = start(shuffled(20), guard := MemoryGuard(), ckpt_path=stopped(shuffled()))
    assert sorted(numbers(model, 1)) == list(range(20))
    assert "the dataset's length (12, now 20), the number of batches (6, now 10), so this" in guard.events[0].message
    assert model.trail[-1] == ("validated", 9 + 10 + 9)


def test_another_world_size_does_too():
    checkpoint = torch.load(path := stopped(shuffled()))
    checkpoint["callbacks"]["MemoryGuard"]["position"]["ranks"] *= 2
    torch.save(checkpoint, path)
    model = start(shuffled(), guard := MemoryGuard(), ckpt_path=path)
    assert sorted(numbers(model, 1)) == list(range(12)) and "world size of 2, not 1" in guard.events[0].message


class InPlace(Sampler):
    def __init__(self):
        self.order = list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class InBuckets(InPlace):
    def __iter__(self):
        return (first + at for first in (0, 4, 8) for at in torch.randperm(4).tolist())


@pytest.mark.parametrize("sampler", [InPlace, InBuckets])
def test_an_order_that_cannot_be_replayed_is_told_of(sampler):
    start(sampled(sampler), guard := MemoryGuard(), ckpt_path=stopped(sampled(sampler)))
    assert kinds(guard) == ["notice"] and "yields other batches" in guard.events[0].message


def test_another_split_is_told_of():
    def split(*indices):
        return lambda: DataLoader(Subset(Samples(20), indices))

    start(split(0, 1, 2), guard := MemoryGuard(), ckpt_path=stopped(split(3, 4, 5), 2))
    assert kinds(guard) == ["notice"] and "Seed the script before it splits" in guard.events[0].message


def test_the_datas_own_error_on_the_way_forward_goes_through():
    class Fails(Stream):
        def __iter__(self):
            yield from islice(super().__iter__(), 4)
            raise ConnectionError

    path = stopped(DATA["stream"][0], 3)
    with pytest.raises(ConnectionError):
        start(lambda: DataLoader(Fails(12), batch_size=2), MemoryGuard(), ckpt_path=path)


def test_loaders_that_a_callback_puts_in_are_used_and_so_is_one_with_a_sampler_property(monkeypatch):
    class WithProperty(DataLoader):
        batch_sampler = property(lambda self: [[7, 8]], lambda self, value: None)

    combined = CombinedLoader([shuffled(2)()])
    monkeypatch.setattr(Job, "on_train_epoch_end", lambda _: setattr(combined, "flattened", [WithProperty(Samples(9))]))
    assert numbers(start(lambda: combined, MemoryGuard()), 1) == [7, 8]


class PicklesTheTrainer(Samples):
    """As a spawned worker's `collate_fn` does, if it is a data module's method."""

    trainer = None

    def __iter__(self):
        pickle.loads(pickle.dumps(PicklesTheTrainer.trainer))
        return iter(range(self.length))


def test_the_trainer_can_be_pickled_as_workers_start(monkeypatch):
    monkeypatch.setattr(
        Job, "setup", lambda self, stage: monkeypatch.setattr(PicklesTheTrainer, "trainer", self.trainer)
    )
    model = start(sampled(lambda: PicklesTheTrainer(4)), MemoryGuard(resume=True, on_oom="skip"))
    assert numbers(model, 2) == [0, 1, 2, 3]


@pytest.mark.parametrize("position", [{"format": 2}, {"format": 1, "ranks": [{}]}, "text"])
def test_a_position_that_cannot_be_read_is_set_aside(position):
    checkpoint = torch.load(path := stopped(shuffled()))
    checkpoint["callbacks"]["MemoryGuard"]["position"] = position
    torch.save(checkpoint, path)
    assert len(numbers(start(shuffled(), guard := MemoryGuard(), ckpt_path=path), 1)) == 6
    assert kinds(guard) == ["notice"] and "starts again from its first batch" in guard.events[0].message


class Remembers(IterableDataset):
    def __init__(self, mib):
        self.mib = mib

    def __iter__(self):
        kept = []
        for number in range(100):
            kept.append(block(self.mib))
            yield torch.tensor([number, 0.0])


@pytest.mark.parametrize("length", [{"max_steps": 63}, {"max_epochs": 1}])
def test_a_stream_that_leaks_is_not_read_forward_into_the_limit(length):
    path = stopped(lambda: DataLoader(Remembers(0)), 59, **length)
    limit, data = used_now() + 80 * MIB, lambda: DataLoader(Remembers(2))
    guard = MemoryGuard(host_limit=limit, resume=True)
    if "max_steps" in length:
        assert numbers(start(data, guard, ckpt_path=path, **length), 0) == [0, 1, 2]
    else:
        with pytest.raises(MemoryLimitReached, match="this epoch would never end"):
            start(data, guard, ckpt_path=path, **length)
    assert "Reading up to the checkpoint's batch would not fit" in guard.events[0].message


def test_a_callback_can_read_and_pickle_the_loader_in_mid_fit(monkeypatch):
    seen, combined = [], CombinedLoader([shuffled()()])
    monkeypatch.setattr(Job, "on_train_epoch_end", lambda self: seen.append(next(iter(self.trainer.train_dataloader))))
    start(shuffled(**PERSISTENT), MemoryGuard(resume=True))
    assert [each.shape for each in seen] == [(2, 2)] * 3
    monkeypatch.setattr(Job, "on_train_epoch_end", lambda self: seen.append(pickle.dumps(combined)))
    start(lambda: combined, MemoryGuard(resume=True))
    assert b"guardtrain" not in seen[-1]


def test_a_leak_in_a_streams_iterator_is_still_named():
    guard = MemoryGuard(max_growth="12MiB")
    start(lambda: DataLoader(Remembers(0.5)), guard, max_epochs=1)
    assert guard.diagnoses[0].holder == "Remembers.__iter__.kept"
