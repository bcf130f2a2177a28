"""With resume=True a fit carries on its own interrupted self, and no other fit."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset, TensorDataset

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from guardtrain.callbacks import fit_identity
from guardtrain.resume import records
from guardtrain.supervisor import protocol
from tests.runtime.test_out_of_memory import Tunable
from tests.training import Model, batches, fit, kinds, make_batch, make_trainer

pytestmark = [
    pytest.mark.usefixtures("as_the_first_fit"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when", "ignore:.*last.*is set"),
]


def interrupt(model=None, **options):
    """After one step."""
    with pytest.raises(MemoryLimitReached) as stop:
        fit(model or Model(), MemoryGuard(host_limit="2MiB", resume=True), steps=9, **options)
    return stop.value.checkpoint


def steps_run(model=None, *callbacks, resume=True, **options):
    model, guard = model or Model(), MemoryGuard(resume=resume)
    fit(model, guard, *callbacks, steps=9, **options)
    assert kinds(guard) in ([], ["resume"])
    return model.batches_run


def new_process():
    fit_identity._over.clear()


def crash_at(step):
    return Model(lambda model, _: 1 / (model.global_step - step))


def test_it_carries_on_and_once_it_has_finished_starts_anew():
    interrupt()
    path = interrupt()
    fit(model := Model(), guard := MemoryGuard(resume=True), steps=9)
    assert (model.batches_run, [(each.kind, each.step, each.checkpoint) for each in guard.events]) == (
        7,
        [("resume", 2, path)],
    )
    new_process()
    assert steps_run() == 9 and not list(Path("guardtrain").glob("*.fit*"))


def test_a_fit_that_was_stopped_without_the_option_is_found_and_one_without_it_finds_none():
    for resume, steps in ((True, 8), (False, 9)):
        with pytest.raises(MemoryLimitReached):
            fit(Model(), MemoryGuard(host_limit="2MiB"), steps=9)
        assert steps_run(resume=resume) == steps


def test_the_users_newer_checkpoint_counts_though_the_guard_has_saved_none():
    for folder, step in (("version_0", 3), ("version_1", 7)):
        saver = ModelCheckpoint(folder, every_n_train_steps=2)
        with pytest.raises(ZeroDivisionError):
            fit(crash_at(step), MemoryGuard(resume=True), saver, steps=9, enable_checkpointing=True)
    fit(Model(), steps=8).save_checkpoint("version_1/another_fits.ckpt")
    assert steps_run() == 3


def test_a_checkpoint_that_is_cut_short_gives_way_to_the_one_before():
    interrupt()
    path = Path(interrupt())
    path.write_bytes(path.read_bytes()[:-50])
    assert steps_run() == 8


def test_an_explicit_path_wins_except_on_a_restart_of_the_same_run(monkeypatch, tmp_path):
    fit(Model(), steps=3).save_checkpoint("given.ckpt")
    monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("first", str(tmp_path)).as_variable())
    steps = []
    for _ in range(2):
        steps.append(torch.load(interrupt(ckpt_path="given.ckpt"))["global_step"])
        new_process()
    monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("second", str(tmp_path)).as_variable())
    assert (steps, steps_run(ckpt_path="given.ckpt")) == ([4, 5], 6)


def test_the_limit_of_run_wins_over_the_scripts_own(monkeypatch, tmp_path):
    monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("run", str(tmp_path), host_limit="3MiB").as_variable())
    with pytest.raises(MemoryLimitReached, match=r"(?s)3.00 MiB host_limit.*the next attempt"):
        fit(Model(), MemoryGuard(host_limit="900GiB"), steps=9)
    with pytest.raises(MemoryLimitReached, match=r"3\.00 MiB host_limit"), Guard(Model()) as guard:
        guard.step()


def test_under_run_a_fit_after_one_that_failed_is_another(monkeypatch, tmp_path):
    monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("run", str(tmp_path)).as_variable())
    interrupt()
    assert steps_run() == 9


def test_a_restart_finds_its_fit_though_the_script_has_a_new_folder_and_run_name(monkeypatch, tmp_path):
    def start(name, **earlier):
        monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("run", str(tmp_path), **earlier).as_variable())
        (model := Model()).hparams.update(run_name=name)
        return model

    interrupt(start("brave-otter"), default_root_dir="first")
    model = start("calm-heron", earlier_folders=[str(tmp_path / "first/guardtrain")])
    assert steps_run(model, default_root_dir="second") == 8 and not list(tmp_path.rglob("*.fit"))


def test_a_restart_may_overwrite_the_config_that_lightning_cli_has_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("GUARDTRAIN", "1")
    for earlier in ([], ["folder"]):
        monkeypatch.setenv(protocol.VARIABLE, protocol.Supervision("run", "", earlier_folders=earlier).as_variable())
        make_trainer(saver := SaveConfigCallback(None, None))
        assert saver.overwrite == bool(earlier)


def test_last_sees_the_guards_checkpoints():
    interrupt(ckpt_path="last")
    assert steps_run(ckpt_path="last") == 8


def test_the_next_fold_gets_no_weights_and_an_interrupted_one_gets_its_own():
    steps_run()
    interrupt()
    new_process()
    assert [steps_run(), steps_run(), steps_run()] == [9, 8, 9]


def test_a_fold_that_follows_one_whose_stop_was_caught_gets_none():
    def train(indices, **options):
        data = DataLoader(Subset(range(20), indices), batch_size=None, collate_fn=make_batch)
        make_trainer(MemoryGuard(resume=True, **options), max_epochs=1).fit(model := Model(), data)
        return model.batches_run

    with pytest.raises(MemoryLimitReached):
        train([0, 1, 2, 3], host_limit="2MiB")
    assert train([0, 1, 2, 3, 4, 5, 6]) == 7
    new_process()
    assert train([0, 1, 2, 3]) == 3


def test_a_dataset_that_has_grown_is_the_same_fit():
    def train(length, **options):
        data = DataLoader(TensorDataset(torch.arange(16.0 * length).view(-1, 16)), collate_fn=lambda rows: rows[0][0])
        make_trainer(guard := MemoryGuard(resume=True, **options), max_epochs=1).fit(Model(), data)
        return kinds(guard)

    with pytest.raises(MemoryLimitReached):
        train(6, host_limit="2MiB")
    assert train(9) == ["resume", "notice"]


def test_a_trial_that_was_pruned_is_over():
    class TrialPruned(Exception):
        pass

    def prune(model, output):
        if model.global_step == 3:
            raise TrialPruned

    with pytest.raises(TrialPruned):
        fit(
            Model(prune),
            MemoryGuard(resume=True),
            ModelCheckpoint(every_n_train_steps=1),
            steps=9,
            enable_checkpointing=True,
        )
    new_process()
    assert steps_run() == 9


def test_only_a_restarts_first_fit_may_have_another_seed():
    first = records.Identity("command", "model", "settings", 0, 1, None, None, None)
    later = replace(first, order=1)
    assert first.differences(replace(first, seed=2), is_restart=True) == []
    assert later.differences(replace(later, seed=2), is_restart=True) == ["seed"]


def changed(change, monkeypatch):
    model = Model(dropout=0.5 if change == "dropout" else 0.0)
    if change == "hparams":
        model.hparams.update(optimizer="sgd")
    elif change == "attribute":
        model.lr = 0.1
    elif change == "seed":
        torch.manual_seed(1)
    elif change == "argv":
        monkeypatch.setattr(sys, "argv", [*sys.argv, "--alpha=2"])
    elif change == "array":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    return model


@pytest.mark.parametrize("change", ["dropout", "hparams", "attribute", "seed", "argv", "array"])
def test_another_trial_in_the_folder_starts_anew_and_leaves_the_first_its_progress(change, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    interrupt()
    with monkeypatch.context() as patch:
        assert steps_run(changed(change, patch)) == 9
    assert "an interrupted fit in" in capsys.readouterr().err
    new_process()
    assert steps_run() == 8


def test_the_time_in_a_runs_name_makes_no_other_trial():
    def named(name):
        (model := Model()).hparams.update(name=name)
        return model

    interrupt(named("runs/2026-12-29_10-15-07"))
    assert steps_run(named("runs/2026-12-30_08-00-59")) == 8


def test_a_fit_that_is_running_in_another_process_is_not_taken_over():
    interrupt()
    (record,) = records.records("guardtrain")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        process = [record.process[0], other.pid, psutil.Process(other.pid).create_time()]
        records.write("guardtrain", replace(record, process=process))
        assert steps_run() == 9
    new_process()
    assert steps_run() == 8


@pytest.mark.parametrize("change", [{"format": 2}, {"folders": [1]}, {"identity": []}, {"process": 3}, None])
def test_a_record_that_cannot_be_read_is_passed_over(change):
    interrupt()
    (path,) = Path("guardtrain").glob("*.fit")
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    assert steps_run() == 9


def test_a_search_of_the_tuners_resumes_nothing_and_is_no_fit():
    def script(**options):
        model = Tunable()
        Tuner(trainer := make_trainer(MemoryGuard(resume=True, **options), max_steps=9)).lr_find(
            model, num_training=3, update_attr=False
        )
        searched = model.batches_run
        trainer.fit(model)
        return searched, model.batches_run - searched

    with pytest.raises(MemoryLimitReached):
        script(host_limit="2MiB")
    assert script() == (3, 8)


def test_it_can_be_set_in_a_config_file(monkeypatch):
    interrupt()
    Path("guard.yaml").write_text("resume: Yes\non_oom: skip\n")
    monkeypatch.setenv("GUARDTRAIN", os.path.abspath("guard.yaml"))
    make_trainer(max_steps=9).fit(model := Model(), batches(9))
    assert model.batches_run == 8


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: MemoryGuard(resume="last.ckpt"), "resume='last.ckpt' is not a choice"),
        (lambda: MemoryGuard(on_oom="retry"), "Use 'raise' or 'skip'"),
        (lambda: Guard(Model(), resume=True), "needs a Trainer"),
        (lambda: Guard(Model(), on_oom="skip"), "needs a Trainer"),
    ],
)
def test_a_bad_value_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
