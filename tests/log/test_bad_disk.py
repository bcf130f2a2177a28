"""The log's file is opened anew for each write, so swapping it for a device or a pipe stands for a bad disk."""

import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from guardtrain import MemoryGuard, MemoryProfiler
from guardtrain.log.write import background_writer
from guardtrain.log.write.run_log import RunLog
from guardtrain.log.write.writers import EventFile
from tests.log.support import USED, leak, report_json
from tests.processes import run_forked
from tests.training import MIB, Model, curves, fit, keep_a_block, kinds

pytestmark = [
    pytest.mark.usefixtures("as_the_first_fit"),
    pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux"),
]


@pytest.fixture(autouse=True)
def as_outside_tests(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")


def log_file():
    (path,) = Path("log").glob("*tfevents*")
    return path


def start_log(monkeypatch):
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    monkeypatch.setattr(background_writer, "PATIENCE_SECONDS", 0.2)
    return log


def fill(path):
    os.symlink("/dev/full", "link")
    os.replace("link", path)


@pytest.fixture
def hang():
    """Makes writes to a file block until the test is over."""
    waiting = []

    def start(path):
        os.mkfifo("pipe")  # opening it waits for a reader
        os.link("pipe", "other name")
        os.replace("other name", path)
        waiting.append(path)

    yield start
    for path in waiting:
        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        path.unlink()
        for thread in threading.enumerate():
            if thread.name == "guardtrain-log":
                thread.join(60)
        os.close(reader)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "told"), [("full", "No space left"), ("dead", "does not answer")])
def test_training_and_guarding_go_on_with_one_notice(fault, told, hang, monkeypatch):
    def each_step(model, output):
        keep_a_block(model, output)
        if model.batches_run == 5:
            guard._session._events.log.flush()
            monkeypatch.setattr(background_writer, "PATIENCE_SECONDS", 0.2 if fault == "dead" else 60)
            (fill if fault == "full" else hang)(log_file())

    model, guard = Model(each_step), MemoryGuard(max_growth="12MiB", dirpath="log")
    fit(model, guard, steps=100)
    assert model.batches_run == 100 and "leak" in kinds(guard)
    assert [told in event.message for event in guard.events if event.kind == "notice"] == [True]


def test_a_disk_that_stays_dead_turns_the_log_off(hang, monkeypatch):
    log = start_log(monkeypatch)
    hang(log_file())
    log.add_event(leak())
    monkeypatch.setattr(background_writer, "DEAD_SECONDS", 0)
    with pytest.raises(TimeoutError, match="has not answered"):
        for _ in range(1000):
            log.add_step(1, {USED: 1.0}, dict)
            time.sleep(0.05)
    log.close()


def test_a_disk_that_comes_back_has_lost_nothing(monkeypatch):
    log, is_back, write = start_log(monkeypatch), threading.Event(), EventFile.write
    monkeypatch.setattr(EventFile, "write", lambda *args: is_back.wait() and write(*args))
    for step in range(100):
        log.add_step(step, {USED: float(step)}, dict)
        if step in (20, 40, 60):
            log.add_event(leak(step, f"model.list{step}"))
    is_back.set()
    monkeypatch.setattr(background_writer, "PATIENCE_SECONDS", 60)
    log.close()
    report = report_json("log")
    assert ([event["step"] for event in report["events"]], report["curves"][USED]["last"]) == ([20, 40, 60], 99)


def test_a_folder_that_cannot_be_made_is_one_notice():
    Path("file").touch()
    fit(Model(), guard := MemoryGuard(dirpath="file/log"), steps=3)
    assert kinds(guard) == ["notice"] and "file/log" in guard.events[0].message


def steps_of_the_loss(folder):
    return [step for step, _ in curves(folder)["loss"]]


@pytest.mark.slow
def test_a_log_that_outgrows_the_limit_on_a_files_size_costs_none_of_the_users_points():
    program = """
import os, resource
from guardtrain import MemoryGuard
from tests.training import Model, fit
os.environ.pop("GUARDTRAIN_STRICT", None)
resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
def write_the_log(model, output):
    guard._session._events.write(lambda log: log.flush())
fit(Model(write_the_log), guard := MemoryGuard(), steps=200, logger=True, log_every_n_steps=10)
print(["File too large" in event.message for event in guard.events])
"""
    assert run_forked("-c", program).stdout.strip() == "[True]"
    assert steps_of_the_loss("lightning_logs/version_0") == list(range(9, 200, 10))
    assert report_json("lightning_logs")["curves"][USED]["peak"] > 0  # what did fit can be read


def pretend_disk(monkeypatch, *, total_mib, free_mib):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total_mib * MIB, free=free_mib * MIB))


def test_the_last_of_a_disk_is_left_to_the_user(monkeypatch):
    pretend_disk(monkeypatch, total_mib=10_000, free_mib=50)
    loggers = [TensorBoardLogger("logs", name="", version=0), CSVLogger("logs", name="", version=1)]
    fit(Model(), guard := MemoryGuard(), steps=20, logger=loggers, log_every_n_steps=10)
    assert [path for path in Path("logs").rglob("*guard*") if path.is_file()] == []
    assert steps_of_the_loss("logs/version_0") == [9, 19]
    assert "the log failed" in guard.events[0].message and "left for your own files" in guard.events[0].message


@pytest.mark.parametrize(("total_mib", "free_mib"), [(64, 50), (0, 0)], ids=["small", "without figures"])
def test_such_a_disk_still_gets_the_log(total_mib, free_mib, monkeypatch):
    pretend_disk(monkeypatch, total_mib=total_mib, free_mib=free_mib)
    fit(Model(), guard := MemoryGuard(dirpath="log"), steps=3)
    assert (guard.events, report_json("log")["ended"]) == ([], "finished")


def test_a_profile_that_has_no_room_is_a_warning(monkeypatch):
    pretend_disk(monkeypatch, total_mib=10_000, free_mib=0)
    with pytest.warns(UserWarning, match="could not log step 1"):
        fit(model := Model(), MemoryProfiler(steps=1), steps=3)
    assert model.batches_run == 3
