"""TensorBoard's file is opened anew for each write, so swapping it for a device or a pipe stands for a bad disk."""

import os
import threading
import time
from pathlib import Path

import pytest

from guardtrain import MemoryGuard
from guardtrain.outputs import background_writer, tensorboard
from guardtrain.outputs.tensorboard import own_log
from tests.outputs.support import USED, leak, report_json
from tests.training import Model, fit, keep_a_block, kinds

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
    log = own_log("log")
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
    log, is_back, write = start_log(monkeypatch), threading.Event(), tensorboard.write_events
    monkeypatch.setattr(tensorboard, "write_events", lambda *args: is_back.wait() and write(*args))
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
