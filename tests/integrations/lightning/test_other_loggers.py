"""Real loggers: CSV always, and with `make test-loggers` W&B offline, MLflow in a folder, and Optuna."""

import csv
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from guardtrain import MemoryGuard
from tests.integrations.lightning.wandb_files import read_wandb
from tests.log.support import HOSTILE, USED, keep_under_a_hostile_key, report, report_json
from tests.training import Model, batches, fit, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
STEPS = list(range(9, 80, 10))


def leak_to(logger, *callbacks, model=None):
    model = model or Model(keep_under_a_hostile_key)
    return fit(model, *callbacks, steps=80, epoch=20, logger=logger, log_every_n_steps=10)


def test_csv_has_each_event_once_beside_its_metrics():
    logger, guard = CSVLogger("logs"), MemoryGuard(max_growth="12MiB")
    leak_to(logger, guard).test(Model(), batches(2))
    with open(Path(logger.log_dir, "guard_events.csv"), newline="", encoding="utf-8") as file:
        rows = [(int(row["step"]), row["kind"], row["message"]) for row in csv.DictReader(file)]
    assert rows == [(each.step, each.kind, each.message) for each in guard.events] and HOSTILE in rows[-1][2]


def test_the_users_csv_is_the_same_to_the_byte_and_the_curves_are_beside_it():
    leak_to(bare := CSVLogger("bare")).test(Model(), batches(2))
    leak_to(logger := CSVLogger("logs"), MemoryGuard(max_growth="12MiB")).test(Model(), batches(2))
    assert Path(logger.log_dir, "metrics.csv").read_bytes() == Path(bare.log_dir, "metrics.csv").read_bytes()
    with open(Path(logger.log_dir, "guard_metrics.csv"), newline="") as file:
        rows = list(csv.DictReader(file))
    used = {int(row["step"]): float(row["value"]) for row in rows if row["tag"] == USED}
    assert list(used) == STEPS and used[79] - used[9] == pytest.approx(70, abs=15)
    assert "memory/steps_left" in {row["tag"] for row in rows}  # a curve that begins in mid-run


def test_a_logger_that_refuses_events_keeps_its_curve(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    logger, guard = CSVLogger("logs", version=0), MemoryGuard(max_growth="12MiB")
    Path(logger.experiment.log_dir, "guard_events.csv").mkdir()
    leak_to(logger, guard)
    assert sorted(kinds(guard)) == ["growth", "leak", "notice"]
    with open(Path(logger.log_dir, "guard_metrics.csv")) as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["tag"] == USED] == STEPS


def finish_and_read(logger):
    folder = Path(logger.experiment.dir).parent
    logger.experiment.finish()
    return *read_wandb(folder), folder


@pytest.mark.loggers
def test_wandb_has_the_curve_and_the_card_on_the_steps_that_it_would_have_had(wandb):
    leak_to(bare := WandbLogger(prefix="my"), model=Model())
    expected = [(row["_step"], row["trainer/global_step"], row["my-loss"]) for row in finish_and_read(bare)[0]]
    leak_to(logger := WandbLogger(prefix="my"), MemoryGuard(max_growth="12MiB"))
    rows, summary, folder = finish_and_read(logger)
    assert [(row["_step"], row["trainer/global_step"], row["my-loss"]) for row in rows if "my-loss" in row] == expected
    curve = {row["trainer/global_step"]: row[f"my-{USED}"] for row in rows if f"my-{USED}" in row}
    assert list(curve) == STEPS and curve[79] > curve[9] + 50
    assert f"Held by:  model.{HOSTILE}" in summary["guard/leak"]
    pages = [each.read_text() for each in folder.glob("files/media/html/**/*.html")]
    assert any("is leaking" in each for each in pages) and not any("<script>" in each for each in pages)


@pytest.mark.loggers
def test_wandb_drops_nothing_that_the_user_logs_by_step(wandb):
    class ByStep(Model):
        def log(self, name, value):
            self.logger.experiment.log({"own": 1.0}, step=self.global_step)

    fit(ByStep(), MemoryGuard(), steps=20, logger=(logger := WandbLogger()), log_every_n_steps=1)
    assert [row["_step"] for row in finish_and_read(logger)[0] if "own" in row and USED in row] == list(range(20))


@pytest.mark.loggers
def test_wandb_has_the_curve_of_a_model_that_logs_nothing(wandb):
    model = Model()
    model.log = lambda name, value: None
    leak_to(logger := WandbLogger(), MemoryGuard(), model=model)
    assert [row["trainer/global_step"] for row in finish_and_read(logger)[0] if USED in row] == STEPS


@pytest.mark.loggers
def test_mlflow_has_the_curve_and_the_card(mlflow_store, tmp_path):
    leak_to(logger := MLFlowLogger(tracking_uri=mlflow_store), MemoryGuard(max_growth="12MiB"))
    client, run = logger.experiment, logger.run_id
    assert [[each.step for each in client.get_metric_history(run, tag)] for tag in (USED, "loss")] == [STEPS] * 2
    card = client.get_run(run).data.tags["guard/leak"]
    assert f"Held by:  model.{HOSTILE}" in card
    assert [each.read_text() for each in tmp_path.glob("store/**/artifacts/guard/*-leak.txt")] == [card]


@pytest.mark.loggers
def test_a_trial_that_optuna_prunes_did_not_crash():
    import optuna

    def objective(trial):
        def prune(model, output):
            trial.report(1.0, model.global_step)
            if model.global_step == 20 and trial.should_prune():
                raise optuna.TrialPruned

        fit(Model(prune), MemoryGuard(), logger=True)

    optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.5)).optimize(objective, n_trials=1)
    assert report_json(".")["ended"] == "finished" and " pruned " in report(".", "--all")[1]
