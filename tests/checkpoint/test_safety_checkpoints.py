"""Checkpoints after which the job goes on, and stops within a validation run, through a real Trainer."""

import errno
import shutil
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

from guardtrain import Guard, MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.checkpoint import streaming
from guardtrain.engine.observe.observer import Observer
from guardtrain.policy.actions import Checkpoint
from guardtrain.policy.controller import Controller
from tests.jobs.resumable import Resumable, Traced
from tests.training import MIB, Model, assert_same_weights, batches, block, fit, kinds, make_trainer, used_now

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit", "after_a_first_step")]


@pytest.fixture
def after_a_first_step():
    fit(Model(), steps=1)  # loads what that would, so that the room is the job's


def leaky(**options):
    return Model(lambda model, output: model.kept.append(block(1)), **options)


def guard_with(room, **options):
    return MemoryGuard(spill=False, host_limit=used_now() + room * MIB, dirpath="saved", **options)


def saved_files():
    return sorted(str(path.absolute()) for path in Path("saved").glob("*.ckpt*"))


def test_a_job_near_its_limit_is_saved_trains_the_same_and_leaves_nothing_when_it_finishes(caplog):
    def check(event):
        if event.kind == "checkpoint":
            found.append((latest_checkpoint("saved") == event.checkpoint, len(saved_files())))

    found, options = [], {"steps": 70, "epoch": 30, "validation": 2, "accumulate_grad_batches": 2}
    fit(model := leaky(dropout=0.5), guard := guard_with(160, on_event=check), **options)
    fit(bare := Model(dropout=0.5), **options)
    assert len(found) > 2 and found == [(True, 1)] + [(True, 2)] * (len(found) - 1)
    assert 1 <= caplog.text.count("saved a checkpoint") <= 2 < len(found)
    assert (saved_files(), guard.state_dict()["saved"]) == ([], [])
    assert_same_weights(model, bare)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_fit_that_fails_in_its_last_hooks_keeps_them(hook):
    model = leaky()
    setattr(model, hook, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(model, guard_with(120), steps=100)
    assert torch.load(latest_checkpoint("saved"))["global_step"] >= 80


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_steps": 8}])
@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 4, "accumulate_grad_batches": 2}, {"limit_val_batches": 0}]
)
def test_from_wherever_it_is_saved_a_resume_runs_every_later_step_and_hook_once(length, options, monkeypatch):
    def train(*callbacks, ckpt_path=None):
        model, loader = Traced(trail := []), Resumable(4 * options.get("accumulate_grad_batches", 1))
        trails.append(trail)
        trainer = make_trainer(*callbacks, num_sanity_val_steps=0, **length, **options)
        trainer.fit(model, loader, batches(2), ckpt_path=ckpt_path)
        return model

    def always_ask(controller, seen):
        return (Checkpoint("host", seen.readings["host"], True),) * (seen.moment == "step")

    def keep(event):
        copies.append((shutil.copy(event.checkpoint, f"{len(copies)}.ckpt"), len(trails[-1])))

    trails, copies = [], []
    whole = train()
    monkeypatch.setattr(Controller, "decide", always_ask)
    assert_same_weights(train(MemoryGuard(on_event=keep)), whole)
    assert trails[1] == trails[0] and len(copies) >= 6
    for path, done in copies[:7]:
        assert_same_weights(train(ckpt_path=path), whole)
        assert trails[-1] == trails[0][done:]


def test_a_stream_is_saved_between_its_last_step_and_the_end_that_may_join_what_it_gathered(monkeypatch):
    monkeypatch.setattr("guardtrain.policy.checkpoint.safety.SAVE_TIME_SHARE", 0)
    model = leaky()
    model.on_train_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        make_trainer(guard_with(150), max_epochs=2).fit(model, (each for each in batches(100)))
    assert torch.load(latest_checkpoint("saved"))["global_step"] == 100


def test_none_is_made_while_the_users_own_are_as_new_and_those_are_found():
    guard, saver = guard_with(130), ModelCheckpoint("mine", every_n_train_steps=4)
    fit(leaky(), guard, saver, steps=110, enable_checkpointing=True)
    assert "checkpoint" not in kinds(guard)
    assert latest_checkpoint("saved") == saver.best_model_path


def test_weights_only_checkpoints_of_the_users_do_not_count():
    guard, saver = guard_with(130), ModelCheckpoint("mine", every_n_train_steps=4, save_weights_only=True)
    fit(leaky(), guard, saver, steps=110, enable_checkpointing=True)
    assert "checkpoint" in kinds(guard)


def test_a_full_disk_costs_one_notice_and_the_stop_falls_back_on_the_last_good_checkpoint(monkeypatch):
    def fill_the_disk(event):
        if event.kind == "checkpoint":
            monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener.write", write)

    def write(file, data):
        if file.path.endswith(".ckpt"):
            failures.append(file.path)
            raise OSError(errno.ENOSPC, "No space left on device")
        return file.f.write(data)

    guard, failures = guard_with(200, on_event=fill_the_disk), []
    with pytest.raises(MemoryLimitReached, match=r"steps old. There is no newer one, .*No space left") as caught:
        fit(leaky(), guard, steps=1000)
    assert len(set(failures)) > 2 and [kinds(guard).count(each) for each in ("checkpoint", "notice")] == [1, 1]
    assert saved_files() == [caught.value.checkpoint] == [latest_checkpoint("saved")]


def test_none_goes_to_a_folder_in_memory_that_it_would_fill(monkeypatch):
    monkeypatch.setattr(streaming, "is_in_memory", lambda folder: True)
    limit, model = used_now() + 200 * MIB, leaky()
    monkeypatch.setattr("guardtrain.sensing.resources.host.KERNEL_SHARE", 0)
    monkeypatch.setattr("guardtrain.sensing.limits._machine_room", lambda used: limit - used)
    model.register_buffer("table", block(20))
    with pytest.raises(MemoryLimitReached, match="A checkpoint needs"):
        fit(model, guard := MemoryGuard(spill=False), steps=1000)
    assert "checkpoint" not in kinds(guard) and guard.events[-1].checkpoint


def test_a_tmpfs_is_told_from_a_disk_and_a_bucket():
    assert [streaming.is_in_memory(each) for each in ("/dev/shm/new", "/proc/a", "s3://b")] == [
        True,
        False,
        False,
    ]


def test_a_plain_loop_is_saved_through_its_own_function():
    model, kept, paths = torch.nn.Linear(1, 1), [], []
    options = {"host_limit": used_now() + 130 * MIB, "dirpath": "saved", "total_steps": 115}
    with Guard(model, save=lambda path: (paths.append(path), torch.save({}, path)), **options) as guard:
        for _ in range(115):
            kept.append(block(1))
            guard.step()
        assert latest_checkpoint("saved") == paths[-1] and saved_files() == paths[-2:]
    assert [event.checkpoint for event in guard.events if event.kind == "checkpoint"] == paths
    assert saved_files() == []


def test_a_flat_validation_run_needs_no_look(monkeypatch):
    observe, moments = Observer.observe, []
    monkeypatch.setattr(Observer, "observe", lambda *args: (moments.append(args[1]), observe(*args))[1])
    fit(Model(), guard := guard_with(100), steps=20, epoch=10, validation=100)
    assert "validation_batch" not in moments and guard.events == []


class FillsInValidation(Traced):
    def validation_step(self, batch, batch_idx):
        if self.global_step:
            self.kept.append(block(1))


def stop_in_validation(*callbacks, **options):
    model, guard = FillsInValidation([]), guard_with(100)
    with pytest.raises(MemoryLimitReached, match=r"(?s)1\.0\d MiB a validation batch.*model\.kept") as caught:
        make_trainer(*callbacks, guard, max_epochs=2, **options).fit(model, Resumable(6), batches(500))
    assert 80 < len(model.kept) < 100
    return model, caught.value


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3, "accumulate_grad_batches": 2}])
def test_growth_in_a_validation_run_is_stopped_there_and_a_resume_validates_again(options):
    model, stop = stop_in_validation(**options)
    trainer = make_trainer(max_epochs=2, **options)
    trainer.fit(resumed := Traced([]), Resumable(6), batches(3), ckpt_path=stop.checkpoint)
    assert len(saved_files()) == 1
    if options:  # the gradient of the third batch was lost
        assert resumed.trail[:4] == [
            (0, 3, 1),
            (0, 4, 2),
            (0, 5, 2),
            "validated",
        ] and "their gradients are lost" in str(stop)
    else:
        make_trainer(max_epochs=2, num_sanity_val_steps=0).fit(whole := Traced([]), Resumable(6), batches(3))
        assert model.trail[1:] + resumed.trail == whole.trail
        assert_same_weights(resumed, whole)


def test_lightnings_averaged_weights_are_not_saved_as_the_trained_ones():
    _, stop = stop_in_validation(WeightAveraging())
    make_trainer(max_epochs=1, limit_val_batches=0).fit(bare := Traced([]), Resumable(6))
    torch.testing.assert_close(torch.load(stop.checkpoint)["current_model_state"], bare.state_dict(), rtol=0, atol=0)


def test_nothing_is_saved_while_another_callback_has_swapped_the_weights():
    class Swaps(L.Callback):
        def on_validation_start(self, trainer, model):
            for each in model.parameters():
                each.data.neg_()

        on_validation_end = on_validation_start

    _, stop = stop_in_validation(Swaps())
    assert (stop.checkpoint, saved_files()) == (None, []) and "other weights are swapped in" in str(stop)
