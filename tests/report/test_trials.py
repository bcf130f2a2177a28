"""Which fits are one run, what a run is called, and logs that cannot be read."""

import os
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from guardtrain import MemoryGuard
from guardtrain.log.format import records
from guardtrain.log.write.writers import EventFile, scalars_event
from guardtrain.report.runs import NoRun
from guardtrain.report.tab.catalogue import Catalogue
from tests.log.support import GONE, USED, leak, report, report_json, start_log, write_run
from tests.training import MIB, Model, fit, keep_a_block, used_now


def runs_in(path):
    """The folders of each run's stages, and how many leaks it has."""
    runs = report_json(path, "--all")
    return {" ".join(Path(part["folder"]).name for part in run["parts"]): len(run["leaks"]) for run in runs}


def write_trial(name, *events, follows="base", **options):
    write_run(f"logs/{name}", *events, steps=range(50, 100), resumed=True, attempt=name, follows=follows, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
def test_a_trial_that_leaks_and_crashes_does_not_blame_the_next_from_the_same_checkpoint():
    def trial(name, each_step, steps, **options):
        logger = TensorBoardLogger("logs", name="", version=name)
        guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + 110 * MIB)
        return fit(Model(each_step), guard, steps=steps, epoch=20, logger=logger, **options)

    def leaks_and_crashes(model, output):
        keep_a_block(model, output)
        assert model.batches_run < 90

    trial("base", None, 20).save_checkpoint("base.ckpt")
    with pytest.raises(AssertionError):
        trial("leaky", leaks_and_crashes, 10_000, ckpt_path="base.ckpt")
    trial("clean", None, 60, ckpt_path="base.ckpt")
    assert runs_in("logs") == {"base": 0, "leaky": 1, "clean": 0}
    assert report("logs/clean", "--check")[0] == 0


@pytest.mark.parametrize("base_ended", ["finished", "stopped", None])
@pytest.mark.parametrize("leaky_ended", ["finished", "crashed", None])
def test_two_trials_from_one_checkpoint_are_runs_of_their_own(base_ended, leaky_ended):
    write_run("logs/base", steps=range(50), attempt="base", ended=base_ended)
    write_trial("leaky", leak(70), ended=leaky_ended)
    write_trial("clean")
    assert runs_in("logs") == {"base": 0, "leaky": 1, "clean": 0}


def test_so_they_are_in_logs_that_name_no_attempt():
    write_run("logs/base", steps=range(50), ended="stopped")
    write_run("logs/leaky", leak(70), steps=range(50, 100), resumed=True, ended="crashed")
    write_run("logs/clean", steps=range(50, 100), resumed=True)
    assert runs_in("logs") == {"base": 0, "leaky": 1, "clean": 0}


def test_each_trial_keeps_its_own_restart():
    write_run("logs/base", steps=range(50), attempt="base")
    write_trial("leaky", leak(70), ended="stopped")
    write_trial("clean", ended=None)
    write_trial("leaky_again", follows="leaky")
    write_trial("clean_again", follows="clean")
    assert runs_in("logs") == {"base": 0, "leaky leaky_again": 1, "clean clean_again": 0}


def test_restarts_from_one_checkpoint_are_one_run_if_the_guard_has_resumed_them():
    write_run("logs/base", steps=range(50), attempt="base", fit="given", ended="stopped")
    write_trial("second", fit="given", ended=None)
    write_trial("third", fit="given")
    assert runs_in("logs") == {"base second third": 0}


def test_a_trial_from_a_fit_that_went_on_is_no_restart_of_it():
    base = start_log("logs/base", attempt="base", author=GONE)
    write_trial("trial", leak(70))
    base.add_step(60, {USED: 100.0}, dict)
    base.close()
    assert runs_in("logs") == {"base": 0, "trial": 1}


def test_a_finished_fit_is_carried_on_only_in_its_own_loggers_run():
    write_run("logs/base", leak(10), steps=range(50), attempt="base")
    write_trial("other")
    assert runs_in("logs") == {"base": 1, "other": 0}
    shutil.move(next(Path("logs/other").iterdir()), "logs/base")
    assert runs_in("logs") == {"base base": 1}


def test_a_test_goes_with_the_fit_of_its_own_logger_and_process():
    write_run("logs/one", job="one", process="p")
    write_run("logs/two", job="two", process="p")
    write_run("logs/one", job="three", process="q")
    write_run("logs/one", job="one", process="p", stage="test", prefix="test/")
    jobs = [[part["job"] for part in run["parts"]] for run in report_json("logs", "--all")]
    assert jobs == [["one", "one"], ["three"], ["two"]]


def test_a_page_that_is_opened_later_gets_the_run_that_is_newest_then():
    write_run("logs/first")
    catalogue = Catalogue({"logs": ""})
    catalogue.table()
    write_run("logs/second", job="b")
    assert catalogue.view(None)["cells"]["Run"] == "second"


def test_a_renamed_run_keeps_its_key_and_a_deleted_one_is_not_replaced_by_another():
    write_run("logs/old", leak())
    write_run("logs/other", job="b")
    catalogue = Catalogue({"logs": ""})
    _, row = catalogue.table()["runs"]
    os.rename("logs/old", "logs/new")
    _, renamed = catalogue.table()["runs"]
    assert (renamed["id"], renamed["cells"]["Run"]) == (row["id"], "new") and renamed["version"] != row["version"]
    shutil.rmtree("logs/new")
    catalogue.table()
    with pytest.raises(NoRun, match="no longer in the logs"):
        catalogue.view(row["id"])


@pytest.mark.parametrize("damage", ["zeros", "cut", "empty start", "empty", "later format"])
def test_a_log_that_cannot_be_read_has_a_row_that_says_why(damage, monkeypatch):
    write_run("logs/sound")
    EventFile("logs/second_logger", is_beside_logger=True).write([scalars_event(1.0, 0, {USED: 1.0})] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(records, "LOG_FORMAT", 2 if damage == "later format" else 1)
        write_run("logs/bad", job="b")
    (path,) = Path("logs/bad").iterdir()
    content = path.read_bytes()
    damaged = {"zeros": bytes(len(content)), "cut": content[:100], "empty start": content[:40], "empty": b""}
    path.write_bytes(damaged.get(damage, content))
    why = "Upgrade guardtrain" if damage == "later format" else "It is damaged, or the job was killed"
    catalogue = Catalogue({"logs": ""})
    sound, bad = catalogue.table()["runs"]
    assert (sound["cells"]["Run"], bad["cells"]["Run"], bad["cells"]["State"]) == ("sound", "bad", "unreadable")
    assert why in catalogue.view(bad["id"])["cells"]["Verdict"]
    status, text = report("logs", "--all", "--check")
    assert status == 2 and why in text.splitlines()[2]
