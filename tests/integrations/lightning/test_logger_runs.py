"""Loggers that go on in their runs. Those of W&B, offline, and of MLflow, in a folder, need `make test-loggers`."""

import atexit
import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.resume.job import Job
from guardtrain.resume.ledger import ProcessLedger
from guardtrain.resume.loggers.base import LoggingRank
from guardtrain.resume.loggers.runs import LoggerRuns
from guardtrain.resume.refusals import JobRefused
from tests.integrations.lightning.wandb_files import read_wandb
from tests.resume.support import QUIET, CrashAt, Run, new_process, with_hparams
from tests.training import Model, batches, make_trainer

pytestmark = [
    pytest.mark.slow,
    QUIET,
    pytest.mark.filterwarnings("ignore:Experiment logs directory", "ignore:There is a wandb run"),
]
STEPS = 12
KINDS = pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])


class Scoring(Model):
    def validation_step(self, batch, batch_idx):
        self.log("score", self.net(batch).mean(), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.log("tested", self.net(batch).mean(), batch_size=1)


@pytest.fixture
def exit_process(monkeypatch):
    """Gives a function that does what the guard has left for the process's exit."""
    due, register = [], atexit.register

    def note(call, *arguments, **options):
        if getattr(call, "__module__", "").startswith("guardtrain.resume.loggers."):
            return due.append(lambda: call(*arguments))
        return register(call, *arguments, **options)

    def run():
        while due:
            due.pop()()

    monkeypatch.setattr(atexit, "register", note)
    return run


def script(logger, *callbacks, before=None, model=None, **guard):
    """Fit for three epochs, and test."""
    new_process()
    guards = [MemoryGuard(**{"resume": True, **guard})] if guard.get("resume") is not False else []
    trainer = make_trainer(*guards, *callbacks, logger=logger, max_steps=STEPS, log_every_n_steps=1)
    model = model or Scoring()
    if before:
        before(trainer, model)
    trainer.fit(model, batches(4), batches(2))
    trainer.test(model, batches(2), verbose=False)
    return trainer


def stop(logger, **options):
    with pytest.raises(MemoryLimitReached):
        script(logger, host_limit="2MiB", **options)


def crash(logger, step, *callbacks, **options):
    with pytest.raises(ZeroDivisionError):
        script(logger, CrashAt(step), *callbacks, **options)


def rows(folder):
    """Return all that the loggers have written there, with any repeats."""
    table = Path(folder, "metrics.csv")
    files = sorted(Path(folder).glob("events.out.*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    points = [(value.tag, event.step, value.simple_value) for event in events for value in event.summary.value]
    return table.exists() and table.read_bytes(), sorted(point for point in points if "hp" not in point[0])


def uninterrupted(kind, **options):
    return rows(script(kind("bare"), resume=False, **options).log_dir)


def validate_first(trainer, model):
    trainer.validate(model, batches(2), verbose=False)


def log_first(trainer, model):
    trainer.logger.log_hyperparams({"rate": 1})
    trainer.logger.log_metrics({"parameters": 5}, step=0)


@pytest.mark.long
@KINDS
@pytest.mark.parametrize("before", [None, validate_first, log_first])
@pytest.mark.parametrize("version", [None, 0])
def test_one_run_has_each_row_once(kind, version, before, exit_process):
    options = {"before": before, "resume": "job"}
    stop(kind("logs", version=version), **options)
    crash(kind("logs", version=version), 7, **options)  # it saves nothing, so its steps are redone
    trainer = script(kind("logs", version=version), **options)
    exit_process()
    assert trainer.log_dir == trainer.logger.log_dir == "logs/lightning_logs/version_0"
    assert os.listdir("logs/lightning_logs") == ["version_0"]
    assert rows(trainer.log_dir) == uninterrupted(kind, before=before)


@KINDS
def test_a_folder_that_is_named_by_the_time_is_left_for_the_first(kind, monkeypatch, exit_process):
    run = Run(monkeypatch)
    stop(kind("logs/monday"))
    run.next_attempt()
    trainer = script(kind("logs/tuesday"))
    exit_process()
    run.end()
    assert os.listdir("logs") == ["monday"]
    assert rows(trainer.log_dir) == uninterrupted(kind)


def test_the_added_guard_carries_on_the_loggers_of_the_other_namespace(monkeypatch):
    class Small(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            self.log("weight", self.weight.item())
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(folder, config):
        Path("guard.yaml").write_text(config)
        new_process()
        loggers = [pytorch_lightning.loggers.TensorBoardLogger(folder), pytorch_lightning.loggers.CSVLogger(folder)]
        options = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
        pytorch_lightning.Trainer(logger=loggers, max_steps=4, **options).fit(Small(), batches(4))
        return [rows(logger.log_dir) for logger in loggers]

    expected = fit("bare", "")
    monkeypatch.setenv("GUARDTRAIN", "guard.yaml")
    with pytest.raises(MemoryLimitReached):
        fit("logs", "resume: job\nhost_limit: 2MiB")
    assert fit("logs", "resume: job") == expected


def test_two_loggers_leave_the_folder_that_they_share(exit_process):
    def pair():
        first = TensorBoardLogger("logs")
        return [first, CSVLogger("logs", version=first.version)]

    stop(pair())
    script(pair())
    exit_process()
    assert os.listdir("logs/lightning_logs") == ["version_0"]


@KINDS
def test_a_path_that_the_script_has_noted_leads_to_the_run(kind):
    stop(kind("logs"))
    logger = kind("logs")
    noted = Path(logger.log_dir)
    script(logger)
    (noted / "predictions.txt").write_text("1")
    assert Path("logs/lightning_logs/version_0/predictions.txt").exists()


def test_a_writer_that_the_script_holds_writes_to_the_run():
    stop(TensorBoardLogger("logs"))
    logger = TensorBoardLogger("logs")
    writer = logger.experiment
    script(logger)
    writer.add_scalar("own", 1.0, 3)
    writer.close()
    assert ("own", 3, 1.0) in rows("logs/lightning_logs/version_0")[1]


@pytest.mark.parametrize(("text", "left"), [("same", ["version_0"]), ("other", ["version_0", "version_1"])])
def test_a_file_of_the_scripts_goes_with_the_second_folder_only_if_the_first_has_it(text, left, exit_process):
    def writing(content):
        return lambda trainer, model: Path(trainer.logger.experiment.log_dir, "config.yaml").write_text(content)

    stop(CSVLogger("logs"), before=writing("same"), resume="job")
    script(CSVLogger("logs"), before=writing(text), resume="job")
    exit_process()
    assert sorted(os.listdir("logs/lightning_logs")) == left


@KINDS
def test_a_second_run_with_rows_of_its_own_is_kept(kind):
    stop(kind("logs"), resume="job")
    logger = kind("logs")
    other = script(logger, resume=False).log_dir
    expected = rows(other)
    assert script(logger, resume="job").log_dir.endswith("version_0")
    assert rows(other) == expected


@KINDS
def test_a_fit_that_starts_anew_has_a_run_of_its_own(kind):
    stop(kind("logs"), model=with_hparams(rate=1))
    earlier = rows("logs/lightning_logs/version_0")
    assert script(kind("logs"), model=with_hparams(rate=2)).log_dir.endswith("version_1")
    assert rows("logs/lightning_logs/version_0") == earlier


def test_another_jobs_events_in_the_folder_are_kept():
    stop(TensorBoardLogger("logs", version=0))
    other = Path("logs/lightning_logs/version_0/events.out.tfevents.1.elsewhere.1.0")
    shutil.copy(next(other.parent.glob("events.out.*")), other)
    script(TensorBoardLogger("logs", version=0))
    assert other.exists()


@pytest.mark.parametrize("before", [None, validate_first])
def test_a_refused_fit_leaves_the_rows_of_a_fixed_version(before, monkeypatch):
    run = Run(monkeypatch)
    stop(CSVLogger("logs", version=0), model=with_hparams(rate=1), before=before)
    earlier = rows("logs/lightning_logs/version_0")
    run.next_attempt()
    with pytest.raises(JobRefused):
        script(CSVLogger("logs", version=0), model=with_hparams(rate=2), before=before)
    assert earlier[0] and rows("logs/lightning_logs/version_0") == earlier


@KINDS
def test_a_copy_of_the_project_leaves_the_originals_logs_alone(kind, monkeypatch, tmp_path):
    (tmp_path / "original").mkdir()
    monkeypatch.chdir(tmp_path / "original")
    stop(kind("logs"), resume="job")
    earlier = rows("logs/lightning_logs/version_0")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))
    script(kind("logs"), resume="job")
    assert rows("logs/lightning_logs/version_0") == uninterrupted(kind)
    assert rows(tmp_path / "original/logs/lightning_logs/version_0") == earlier


def runs_of(logger):
    """Open the logger as a fit does, for the cases that need the state itself."""
    assert logger.experiment is not None
    return LoggerRuns([logger], Job("guardtrain", ProcessLedger()), LoggingRank(is_zero=True, is_spawned=False))


def log(logger, *steps):
    for step in steps:
        logger.log_metrics({"loss": 1.0}, step=step)
    logger.finalize("success")


@KINDS
@pytest.mark.parametrize("version", [None, 0])
def test_a_finished_fit_takes_nothing_from_a_later_one_with_the_same_logger(kind, version):
    log(bare := kind("bare"), 0, 1, 2, 3)
    first = kind("logs", version=version)
    states = []
    for step in (0, 2):
        runs = runs_of(first)
        log(first, step)
        states.append(json.loads(json.dumps(runs.state())))
        log(first, step + 1)  # as a test after the fit does
    second = kind("logs", version=version)
    for step, state in zip((0, 2), states, strict=True):
        runs_of(second).resume(state, is_latest=state is states[-1])
        log(second, step + 1)
    assert rows(second.log_dir) == rows(bare.log_dir)


@KINDS
def test_a_second_folder_that_is_a_link_to_the_first_loses_nothing(kind):
    log(bare := kind("bare"), 0, 1)
    runs = runs_of(first := kind("logs"))
    log(first, 0)
    state = runs.state()
    runs = runs_of(second := kind("logs"))
    second.finalize("success")
    shutil.rmtree(second.log_dir)
    os.symlink("version_0", second.log_dir)
    runs.resume(state)
    log(second, 1)
    assert rows(second.log_dir) == rows(bare.log_dir)
    assert runs.folders() == [os.path.abspath("logs/lightning_logs/version_0")]


def test_a_bucket_has_one_table_and_its_password_is_not_in_the_state(tmp_path):
    url = f"memory://user:password@{tmp_path.name}"
    runs = runs_of(first := CSVLogger(url))
    log(first, 0)
    state = runs.state()
    log(first, 1)
    runs = runs_of(second := CSVLogger(url))
    runs.resume(state)
    log(second, 1)
    assert "password" not in json.dumps(state) and runs.folders() == []
    assert list(fsspec.filesystem("memory").cat(url, recursive=True, on_error="omit").values()) == [
        b"loss,step\r\n1.0,0\r\n1.0,1\r\n"
    ]


@pytest.mark.loggers
@pytest.mark.parametrize("is_the_scripts", [False, True])
def test_wandb_goes_on_under_its_id(wandb, is_the_scripts):
    def logger():
        held.append(wandb.init(project="mine", config={"rate": 1}) if is_the_scripts else None)
        return WandbLogger(offline=not is_the_scripts)

    held = []
    stop(first := logger(), before=log_first)
    name = first.version
    wandb.finish()
    second = script(logger(), before=log_first).logger
    run = held[-1] or wandb.run
    run.log({"own": 1})
    assert second.version == run.id == name and run.config["rate"] == 1
    wandb.finish()
    folders = sorted(Path("wandb").glob("offline-run-*"))
    assert [next(folder.glob("*.wandb")).stem for folder in folders] == [f"run-{name}"] * 2
    logged = [row for folder in folders for row in read_wandb(folder)[0]]
    assert [row["trainer/global_step"] for row in logged if "loss" in row] == list(range(STEPS))
    assert [sum(key in row for row in logged) for key in ("parameters", "tested", "own")] == [1, 1, 1]


@pytest.mark.loggers
def test_wandb_goes_on_watching_the_model(wandb):
    def watch(trainer, model):
        trainer.logger.watch(model, log_freq=1, log_graph=False)

    stop(WandbLogger(), before=watch)
    wandb.finish()
    folder = Path(script(WandbLogger(), before=watch).logger.experiment.dir).parent
    wandb.finish()
    assert any(key.startswith("gradients/") for row in read_wandb(folder)[0] for key in row)


@pytest.mark.loggers
@pytest.mark.parametrize("before", [None, log_first, validate_first])
def test_mlflow_goes_on_in_its_run(mlflow_store, before, exit_process):
    stop(first := MLFlowLogger(tracking_uri=mlflow_store, synchronous=False), before=before)
    second = script(MLFlowLogger(tracking_uri=mlflow_store), before=before).logger
    if before:
        exit_process()
    (run,) = second.experiment.search_runs([second.experiment_id])
    assert (run.info.run_id, second.run_id, run.info.status) == (first.run_id, first.run_id, "FINISHED")
    assert [point.step for point in second.experiment.get_metric_history(first.run_id, "loss")] == list(range(STEPS))
    assert "tested" in run.data.metrics


@pytest.mark.loggers
def test_mlflow_keeps_a_second_run_that_the_script_logs_to_by_its_id(mlflow_store, exit_process):
    stop(MLFlowLogger(tracking_uri=mlflow_store))
    logger = MLFlowLogger(tracking_uri=mlflow_store)
    noted = logger.run_id
    script(logger)
    logger.experiment.log_text(noted, "1", "predictions.txt")
    exit_process()
    assert logger.experiment.get_run(noted).info.lifecycle_stage == "active"
