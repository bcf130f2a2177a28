"""With resume=True a fit carries on only one that started exactly as it does."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from guardtrain.resume.refusals import JobRefused
from tests.engine.test_out_of_memory import Tunable
from tests.resume.support import QUIET, crash, guards_files, interrupt, new_process, steps_run, with_hparams
from tests.training import Model, assert_same_weights, batches, fit, make_batch, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit"), QUIET]


def test_it_carries_on_and_once_it_has_finished_leaves_nothing_and_starts_anew():
    interrupt()
    path = interrupt()
    model, guard = Model(), MemoryGuard(resume=True)
    fit(model, guard, steps=9)
    assert model.batches_run == 7
    assert [(event.kind, event.step, event.checkpoint) for event in guard.events] == [("resume", 2, path)]
    assert guards_files() == []
    new_process()
    assert steps_run() == 9


def test_a_fit_that_was_stopped_without_the_option_goes_on_only_from_an_explicit_path(capsys):
    path = interrupt(resume=False)
    with pytest.raises(JobRefused, match="state file is missing"):
        steps_run()
    assert steps_run(ckpt_path=path) == 8
    assert "pending gradients are not restored" in capsys.readouterr().err


def test_another_spill_is_the_same_job():
    interrupt()
    model = Model()
    fit(model, MemoryGuard(resume=True, spill="elsewhere"), steps=9)
    assert model.batches_run == 8


def test_a_fit_without_the_option_finds_none():
    interrupt()
    assert steps_run(resume=False) == 9


def test_the_users_newer_checkpoint_counts_and_the_card_has_its_step():
    for folder, step in (("version_0", 3), ("version_1", 7)):
        crash(Model(), step, ModelCheckpoint(folder, every_n_train_steps=2))
    fit(Model(), steps=8).save_checkpoint("version_0/another_fits.ckpt")
    model, guard = Model(), MemoryGuard(resume=True)
    fit(model, guard, steps=9)
    assert model.batches_run == 3 and "at step 6." in guard.events[0].message
    assert len(list(Path("version_0").iterdir())) == 2


def with_attribute(name, value):
    model = Model()
    setattr(model, name, value)
    return model


class OwnRate(Model):
    """Only its optimizer and its scheduler show its settings."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=float(os.environ.get("RATE", "0.1")))
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, int(os.environ.get("PERIOD", "1")))]


PAIRS = {
    "the layers": (lambda: Model(dropout=0.1), lambda: Model(dropout=0.5)),
    "hparams.data": (lambda: with_hparams(data="/data/2024-01-01"), lambda: with_hparams(data="/data/2025-06-30")),
    "hparams.budget (1000000000, now 1500000000)": (
        lambda: with_hparams(budget=10**9),
        lambda: with_hparams(budget=15 * 10**8),
    ),
    "hparams.run_name": (lambda: with_hparams(run_name="otter"), lambda: with_hparams(run_name="heron")),
    "hparams.args.loss": (
        lambda: with_hparams(args=argparse.Namespace(loss="l1")),
        lambda: with_hparams(args=argparse.Namespace(loss="l2")),
    ),
    "model.sentiment (0.1, now 0.9)": (
        lambda: with_attribute("sentiment", 0.1),
        lambda: with_attribute("sentiment", 0.9),
    ),
    "model.top_k (1, now 50)": (lambda: with_attribute("top_k", 1), lambda: with_attribute("top_k", 50)),
    "model.loss": (lambda: with_attribute("loss", lambda x: x * 1), lambda: with_attribute("loss", lambda x: x * 2)),
    "model._config": (lambda: with_attribute("_config", {"a": [1]}), lambda: with_attribute("_config", {"a": [2]})),
}


@pytest.mark.parametrize("difference", PAIRS)
def test_another_model_starts_anew_says_what_differs_and_leaves_the_first_its_progress(difference, capsys):
    first, second = PAIRS[difference]
    interrupt(first())
    assert steps_run(second()) == 9
    assert f"differs in {difference}, so this fit starts from scratch" in capsys.readouterr().err
    new_process()
    assert steps_run(first()) == 8


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        ("RATE", "optimizer.lr (0.1, now 2.0)"),
        ("PERIOD", "scheduler.step_size (1, now 2)"),
        ("SLURM_ARRAY_TASK_ID", "command"),
    ],
)
def test_a_fit_in_another_environment_gives_its_own_result(variable, words, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    interrupt(OwnRate())
    with monkeypatch.context() as patch:
        patch.setenv(variable, "2")
        guarded, plain = OwnRate(), OwnRate()
        steps_run(guarded)
        fit(plain, steps=9)
    assert_same_weights(guarded, plain)
    assert words in capsys.readouterr().err
    new_process()
    assert steps_run(OwnRate()) == 8


def test_another_seed_or_command_is_another_fit(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    interrupt()
    model = Model()
    torch.manual_seed(1)
    assert steps_run(model) == 9
    new_process()
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--alpha=2"])
    assert steps_run() == 9


def test_edited_source_is_another_fit(monkeypatch, capsys):
    monkeypatch.syspath_prepend(".")
    Path("augmentation.py").write_text("STRENGTH = 1\n")
    monkeypatch.setitem(sys.modules, "augmentation", importlib.import_module("augmentation"))
    try:
        interrupt()
        Path("augmentation.py").write_text("STRENGTH = 20\n")
        assert steps_run() == 9
    finally:
        monkeypatch.undo()
        del sys.modules["augmentation"]
    assert "augmentation.py, so this fit starts from scratch" in capsys.readouterr().err


def test_no_text_of_the_scripts_is_in_the_record(monkeypatch):
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--password=SECRET"])
    model = with_hparams(token="SECRET", by_url={"https://u:SECRET@db": 1})
    model.keys = {"SECRET": "SECRET"}
    interrupt(model)
    (record,) = Path("guardtrain").glob("*.fit")
    assert "hparams.token" in record.read_text() and "SECRET" not in record.read_text()


def test_an_explicit_path_wins_unless_the_interrupted_fit_began_from_it_too():
    fit(Model(), steps=3).save_checkpoint("given.ckpt")
    crash(Model(), 7, ModelCheckpoint(every_n_train_steps=2))
    assert steps_run(ckpt_path="given.ckpt") == 6
    new_process()
    interrupt(ckpt_path="given.ckpt")
    assert steps_run(ckpt_path="given.ckpt") == 5


def test_last_sees_the_guards_checkpoints():
    interrupt(ckpt_path="last")
    assert steps_run(ckpt_path="last") == 8


def test_the_next_fold_gets_no_weights_and_an_interrupted_one_gets_its_own():
    steps_run()
    interrupt()
    assert [steps_run(), steps_run(), steps_run()] == [9, 8, 9]


@pytest.mark.parametrize("resume", [True, "folds"])
def test_a_fold_that_follows_one_whose_stop_was_caught_gets_none(resume):
    def train(indices, **options):
        data = DataLoader(Subset(range(20), indices), batch_size=None, collate_fn=make_batch)
        model = Model()
        make_trainer(MemoryGuard(resume=resume, **options), max_epochs=1).fit(model, data)
        return model.batches_run

    with pytest.raises(MemoryLimitReached):
        train([0, 1, 2, 3], host_limit="2MiB")
    assert train([0, 1, 2, 3, 4, 5, 6]) == 7
    new_process()
    assert train([0, 1, 2, 3]) == 3


class TrialPruned(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "steps"),
    [(TrialPruned, 9), (type("Halt", (TrialPruned,), {}), 9), (type("NotYetPruned", (Exception,), {}), 6)],
)
def test_only_a_trial_that_was_pruned_is_over(error, steps):
    class Prune(ModelCheckpoint):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise error

    with pytest.raises(error):
        steps_run(Model(), Prune(every_n_train_steps=1), enable_checkpointing=True)
    new_process()
    assert steps_run() == steps


def test_a_search_of_the_tuners_resumes_nothing_and_is_no_fit():
    def script(**options):
        model = Tunable()
        trainer = make_trainer(MemoryGuard(resume=True, **options), max_steps=9)
        Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
        searched = model.batches_run
        trainer.fit(model)
        return searched, model.batches_run - searched

    with pytest.raises(MemoryLimitReached):
        script(host_limit="2MiB")
    assert script() == (3, 8)


def test_layers_that_a_load_replaces_are_trained():
    class Rebuilt(Model):
        def on_load_checkpoint(self, checkpoint):
            self.net[0] = torch.nn.Linear(16, 32)

    interrupt(Rebuilt())
    resumed, whole = Rebuilt(), Rebuilt()
    assert steps_run(resumed) == 8
    fit(whole, steps=9)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("text", "resume"), [("Yes", True), ("off", False), ("0", False), ("007", "007"), (" a b ", "a b")]
)
def test_in_a_config_file_it_is_a_name_unless_it_is_a_flag(text, resume, monkeypatch):
    interrupt(resume=resume)
    Path("guard.yaml").write_text(f"resume: {text}\non_oom: skip\n")
    monkeypatch.setenv("GUARDTRAIN", os.path.abspath("guard.yaml"))
    model, trainer = Model(), make_trainer(max_steps=9)
    trainer.fit(model, batches(9))
    assert (trainer.callbacks[0]._options.resume, model.batches_run) == (resume, 8 if resume else 9)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: MemoryGuard(resume="last.ckpt"), "resume='last.ckpt' is not a job's name.*ckpt_path"),
        (lambda: MemoryGuard(resume=Path("last")), "is not a choice"),
        (lambda: MemoryGuard(resume=" "), "is not a job's name"),
        (lambda: MemoryGuard(resume="a\nb"), "printable"),
        (lambda: MemoryGuard(resume="False"), "reads as a flag"),
        (lambda: MemoryGuard(on_oom="retry"), "Use 'raise' or 'skip'"),
        (lambda: Guard(Model(), resume="job"), "needs a Trainer"),
        (lambda: Guard(Model(), on_oom="skip"), "needs a Trainer"),
    ],
)
def test_a_bad_value_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
