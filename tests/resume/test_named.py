"""A job that is known by its name, its `guardtrain run` or its Slurm job carries on its own fits, and no other."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from guardtrain import Guard, MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.resume.refusals import JobRefused
from guardtrain.supervisor import slurm
from tests.resume.support import QUIET, Run, crash, guards_files, interrupt, new_process, steps_run, with_hparams
from tests.resume.test_same_start import OwnRate
from tests.training import QUIET as QUIET_TRAINER
from tests.training import Model, batches, fit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit"), QUIET]


def test_a_name_carries_on_its_own_job_and_nothing_else_does():
    interrupt(resume="a/b c")
    assert steps_run(resume="other") == 9
    assert steps_run(resume=True) == 9
    assert steps_run(resume="a/b c") == 8
    assert guards_files() == []


def test_an_edited_job_is_told_what_changed_and_what_the_checkpoint_overrules(monkeypatch):
    interrupt(OwnRate(), resume="job")
    monkeypatch.setenv("RATE", "0.5")
    model, guard = OwnRate(), MemoryGuard(resume="job")
    model.hparams.update(width=3)
    trainer = fit(model, guard, steps=9)
    (card,) = (event.message for event in guard.events)
    assert "Changed:  hparams.width" in card and "restores the earlier optimizer.lr (0.1, now 0.5)" in card
    assert (model.batches_run, trainer.optimizers[0].param_groups[0]["initial_lr"]) == (8, 0.1)


def test_a_job_whose_layers_no_longer_fit_says_so_and_loses_nothing(capsys):
    interrupt(resume="job")
    model = Model()
    model.extra = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="Missing key"):
        steps_run(model, resume="job")
    assert "Changed since: the layers. To start over, use another name" in capsys.readouterr().err
    new_process()
    assert steps_run(resume="job") == 8


def test_a_job_that_cannot_reach_its_folder_does_not_start_anew():
    Path("mount").write_text("no folder")
    with pytest.raises(JobRefused, match="cannot use its folder"):
        steps_run(resume="job", default_root_dir="mount/inner")


def test_its_folder_may_move():
    interrupt(resume="job", default_root_dir="first")
    shutil.move("first", "second")
    assert steps_run(resume="job", default_root_dir="second") == 8
    assert guards_files() == []


def test_an_explicit_path_wins_unless_the_job_began_from_it():
    fit(Model(), steps=3).save_checkpoint("given.ckpt")
    steps = [torch.load(interrupt(resume="job", ckpt_path="given.ckpt"))["global_step"] for _ in range(2)]
    assert steps == [4, 5]
    fit(Model(), steps=2).save_checkpoint("given.ckpt")
    assert steps_run(resume="job", ckpt_path="given.ckpt") == 7
    assert guards_files() == []


def test_after_going_back_to_an_earlier_checkpoint_the_later_ones_no_longer_count():
    crash(Model(), 7, ModelCheckpoint("own", "{step}", every_n_train_steps=2, save_top_k=-1), resume="job")
    crash(Model(), 3, resume="job", ckpt_path="own/step=2.ckpt")
    assert steps_run(resume="job") == 7


@pytest.mark.parametrize("resume", ["job", False])
def test_a_fit_that_branches_off_another_leaves_it_its_checkpoints(resume):
    interrupt(resume=resume)
    path = interrupt(resume=resume, ckpt_path=latest_checkpoint("guardtrain"))
    before = guards_files()
    for _ in range(3):
        path = interrupt(with_hparams(width=3), resume=False, ckpt_path=path)
    steps_run(with_hparams(width=3), resume=False, ckpt_path=path)
    assert set(guards_files()) == {*before, Path(path).name}


def test_a_finished_job_removes_what_a_kill_in_mid_save_has_left():
    path = Path(interrupt(resume="job"))
    job = torch.load(path)["callbacks"]["MemoryGuard"]["job"]
    shutil.copy(path, path.with_name("guard-step=00000005-00000000.ckpt"))
    path.with_name("guard-step=00000006-00000000.ckpt").write_bytes(b"PK")
    path.with_name("guard-step=00000006-00000000.ckpt.unfinished").write_text(job)
    assert steps_run(resume="job") == 8
    assert guards_files() == []


@pytest.mark.parametrize("skips_finished", [False, True])
def test_each_fold_of_a_script_that_notes_the_time_gets_no_other_folds_weights(skips_finished):
    def fold(number):
        return with_hparams(fold=f"fold {number}", started=time.time())

    for number in range(3):  # the guard tells a script's fits apart by such variables too
        (interrupt if number == 2 else steps_run)(fold(number), resume="job")
    steps = []
    for number in range(2 if skips_finished else 0, 5):
        steps.append(steps_run(fold(number), resume="job"))
    assert steps == ([9, 9, 9] if skips_finished else [9, 9, 8, 9, 9])


@pytest.mark.parametrize("resume", ["job", True])
@pytest.mark.parametrize("skips_finished", [False, True])
def test_folds_that_differ_only_in_a_variable_of_the_script_get_no_other_folds_weights(skips_finished, resume):
    def script(folds, stops_in=None):
        for fold in folds:
            if fold == stops_in:
                yield interrupt(resume=resume)
                return
            yield steps_run(resume=resume)

    list(script([0, 1, 2], stops_in=1))
    assert list(script([1, 2] if skips_finished else [0, 1, 2])) == ([9, 9] if skips_finished else [9, 8, 9])


def test_a_script_may_skip_the_folds_that_it_has_finished():
    steps_run(with_hparams(fold=0), resume="job")
    interrupt(with_hparams(fold=1), resume="job")
    assert [steps_run(with_hparams(fold=fold), resume="job") for fold in (1, 2)] == [8, 9]


# Under guardtrain run


def test_a_new_run_leaves_an_interrupted_job_alone_and_says_how_to_carry_it_on(monkeypatch, capsys):
    first = Run(monkeypatch, "first")
    interrupt(resume=False)
    first.end()
    Run(monkeypatch, "second")
    assert steps_run(resume=False) == 9
    assert "To resume the interrupted job, use: guardtrain run --name first --" in capsys.readouterr().err
    Run(monkeypatch, "third", name="first")
    assert steps_run(resume=False) == 8


def test_a_restart_finds_its_fit_though_the_script_draws_its_folder_its_name_and_its_seed(monkeypatch):
    def model(name, seed):
        made = with_hparams(run_name=name, seed=seed, started=time.time(), pid=os.getpid())
        made.clock = time.monotonic()
        torch.manual_seed(seed)
        return made

    run = Run(monkeypatch)
    interrupt(model("otter", 123), resume=False, default_root_dir="first")
    run.next_attempt()
    assert steps_run(model("heron", 456), resume=False, default_root_dir="second") == 8
    assert not list(Path().rglob("guard-*.ckpt"))


@pytest.mark.parametrize(("variable", "words"), [("WIDTH", r"hparams.width \(1, now 2\)"), ("RATE", "optimizer.lr")])
def test_a_restart_with_other_settings_is_refused_and_loses_nothing(variable, words, monkeypatch):
    def model():
        made = OwnRate()
        made.hparams.update(width=int(os.environ.get("WIDTH", "1")))
        return made

    run = Run(monkeypatch)
    interrupt(model(), resume=False)
    run.next_attempt()
    monkeypatch.setenv(variable, "2")
    with pytest.raises(JobRefused, match=words):
        steps_run(model(), resume=False)
    assert [bool(fit.refusal) for fit in run.supervision.fits_of(1)] == [True]
    run.next_attempt()
    monkeypatch.delenv(variable)
    assert steps_run(model(), resume=False) == 8


def test_the_fits_of_two_scripts_are_told_apart(monkeypatch):
    run = Run(monkeypatch)
    steps_run(resume=False)
    new_process()
    interrupt(resume=False)
    run.next_attempt()
    assert steps_run(resume=False) == 0
    new_process()
    assert steps_run(resume=False) == 8


def test_a_fit_after_one_that_failed_is_another(monkeypatch):
    Run(monkeypatch)
    interrupt()
    assert steps_run() == 9


def test_the_flags_win_over_the_scripts_options(monkeypatch):
    Run(monkeypatch, host_limit="3MiB", dirpath=os.path.abspath("flag"))
    with pytest.raises(MemoryLimitReached, match=r"(?s)3.00 MiB host_limit.*/flag/guard-step.*next start"):
        fit(Model(), MemoryGuard(host_limit="900GiB", dirpath="own"), steps=9)
    guard = Guard(Model(), save=lambda path: torch.save({}, path), dirpath="own")
    with pytest.raises(MemoryLimitReached, match=r"(?s)3\.00 MiB host_limit.*/flag/guard-step"), guard:
        guard.step()


def test_a_plain_loop_finds_no_other_jobs_checkpoint(monkeypatch):
    first = Run(monkeypatch, "first", name="a", host_limit="2MiB")
    with pytest.raises(MemoryLimitReached) as stop, Guard(Model(), save=lambda path: torch.save({}, path)) as guard:
        guard.step()
    first.end()
    assert latest_checkpoint("guardtrain") == stop.value.checkpoint
    for name, path in (("b", None), (None, None), ("a", stop.value.checkpoint)):
        Run(monkeypatch, f"later {name}", name=name)
        assert latest_checkpoint("guardtrain") == path


class WithData(Model):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return batches(9)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_lightning_cli_may_overwrite_this_jobs_config_and_no_other(monkeypatch):
    def cli(folder):
        defaults = {**QUIET_TRAINER, "max_steps": 9, "default_root_dir": folder, "accelerator": "cpu"}
        return LightningCLI(WithData, trainer_defaults=defaults, args=["fit"]).model.batches_run

    Path("old").mkdir()
    Path("old/config.yaml").write_text("the only record")
    monkeypatch.setenv("GUARDTRAIN", "1")
    first = Run(monkeypatch, "first", name="job", host_limit="2MiB")
    for _ in range(2):
        with pytest.raises(MemoryLimitReached):
            cli("new")
        first.next_attempt()
    with pytest.raises(RuntimeError, match="to NOT exist"):
        cli("old")
    first.end()
    other = Run(monkeypatch, "other")
    with pytest.raises(RuntimeError, match="to NOT exist"):
        cli("new")
    other.end()
    Run(monkeypatch, "new container", name="job")
    own = Path("new/config.yaml").read_text()
    Path("new/config.yaml").write_text("another job's")
    with pytest.raises(RuntimeError, match="to NOT exist"):
        cli("new")
    Path("new/config.yaml").write_text(own)
    assert cli("new") == 7 and Path("old/config.yaml").read_text() == "the only record"


# Under Slurm, whose variables are imitated


@pytest.fixture
def batch_script(monkeypatch, tmp_path):
    """Gives a function that starts a `guardtrain run` with these variables."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runs = []

    def start_run(job="7", task="1", restarts="0"):
        for run in runs[-1:]:
            run.end()
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        runs.append(Run(monkeypatch, f"run{len(runs)}", slurm_job=slurm.note_run(["python", "train.py"])))

    return start_run


@pytest.mark.parametrize(
    ("later", "steps"),
    [({"restarts": "1"}, 8), ({}, 9), ({"restarts": "1", "task": "2"}, 9), ({"restarts": "1", "job": "8"}, 9)],
    ids=["requeue", "same allocation", "other task", "other job"],
)
def test_only_a_requeue_of_the_same_task_carries_on(later, steps, batch_script):
    batch_script()
    interrupt(with_hparams(folder="monday"), resume=False)
    batch_script(**later)
    assert steps_run(with_hparams(folder="tuesday"), resume=False) == steps


def test_a_requeued_loop_over_one_command_gives_each_run_its_own_fit(batch_script):
    batch_script()
    steps_run(with_hparams(data="a"), resume=False)
    batch_script()
    interrupt(with_hparams(data="b"), resume=False)
    steps = []
    for data in "ab":
        batch_script(restarts="1")
        steps.append(steps_run(with_hparams(data=data), resume=False))
    assert steps == [0, 8]


def test_the_checkpoint_that_lightning_saved_for_another_slurm_job_is_loaded_only_if_it_is_given(monkeypatch, capsys):
    fit(Model(), steps=3).save_checkpoint("hpc_ckpt_1.ckpt")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert steps_run(resume="job") == 9
    assert "hpc_ckpt_1.ckpt is not known to be this job's" in capsys.readouterr().err
    assert steps_run(resume="job", ckpt_path=os.path.abspath("hpc_ckpt_1.ckpt")) == 6


def test_the_name_of_a_finished_job_starts_a_new_job_and_says_so(capsys):
    steps_run(resume="job")
    new_process()
    capsys.readouterr()
    crash(Model(), 2, resume="job")
    told = capsys.readouterr().err
    assert "a new job named 'job' starts from scratch, because no job of that name is unfinished" in told
