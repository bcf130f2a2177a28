"""How a run ended, and what its memory was doing then."""

import os
import re
import threading
import time
from dataclasses import asdict, replace

import pytest

from guardtrain import MemoryGuard
from guardtrain.common import liveness
from guardtrain.common.cards import Card
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.log.write import background_writer, progress
from guardtrain.log.write import run_log as tensorboard
from guardtrain.log.write.run_log import RunLog
from guardtrain.log.write.writers import EventFile
from guardtrain.report.headline import headline_of
from tests.log.support import HERE, USED, leak, logged, read_summary, report, report_json, start_log, write_run
from tests.report.tab.support import view_of
from tests.training import Model, block, curves, fit
from tests.waiting_job import job_in_training

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
GONE = asdict(replace(HERE, started=HERE.started - 100))  # an earlier process with this id


@pytest.mark.long
def test_a_job_is_alive_until_it_is_killed_in_validation_and_then_says_how_it_grew():
    with job_in_training() as kill_in_validation:
        running = report_json(".")
        kill_in_validation()
    killed = report_json(".")
    assert [running[key] for key in ("ended", "alive", "phase", "last_step")] == ["unfinished", True, "training", 39]
    assert running["verdict"] == "No leak has been found so far."
    assert [killed[key] for key in ("ended", "alive", "phase", "last_step")] == ["unfinished", False, "validation", 59]
    said = r"The job was killed in validation after step 59. Its host memory grew (.*) MiB a batch and had reached "
    rate, share = re.fullmatch(said + r"\d+ MiB, (\d+)% of its 4\.\d+ GiB limit\.", killed["verdict"]).groups()
    assert float(rate) == pytest.approx(8, rel=0.1) and 10 < int(share) < 25
    assert (running["passes_check"], killed["passes_check"], report(".", "--check")[0]) == (True, False, 1)
    view = view_of(".")
    assert view["cells"]["Growth"] != "none" and view["charts"][1]["marks"][-1]["kind"] == "death"
    assert killed["curves"][USED]["peak"] > running["curves"][USED]["peak"] + 220
    assert [batch for batch, _ in curves("lightning_logs/version_0")[f"validation/{USED}"]] == list(range(32))


def test_a_crash_in_a_growing_validation_says_so_in_tensorboard_too():
    class Crashing(Model):
        def validation_step(self, batch, batch_idx):
            self.kept.append(block(4) if batch_idx < 20 else {}[batch_idx])

    with pytest.raises(KeyError):
        fit(Crashing(), MemoryGuard(), steps=20, validation=30, num_sanity_val_steps=0, logger=True)
    verdict = report_json(".")["verdict"]
    assert verdict.startswith("The job crashed with KeyError in validation after step 19. Its host memory grew 4.0")


def test_a_crash_in_the_sanity_check_has_its_phase_and_its_level():
    class Crashing(Model):
        def validation_step(self, batch, batch_idx):
            assert batch_idx == 0

    with pytest.raises(AssertionError):
        fit(Crashing(), MemoryGuard(), validation=2, logger=True)
    assert "crashed with AssertionError in the sanity check" in report(".")[1] and "Host:     from" in report(".")[1]


@pytest.mark.parametrize(
    ("options", "headline"),
    [
        ({}, "The job was killed after step 99. Its host memory grew 1.00 MiB a step and had reached 199 MiB, 2% of"),
        ({"diagnosing": False}, "The job was killed after step 99. Its host memory grew"),
        (
            {"steps": range(3), "dense": lambda step: {USED: 2000.0 * step}},
            "The job was killed after step 2. Its host memory grew 1.95 GiB a step",
        ),
        (
            {"dense": lambda step: {USED: 100.0}},
            "The job was killed after step 99. Its host memory was at 100 MiB, 1% of its 8 GiB limit. The log shows no",
        ),
        (
            {"dense": lambda step: {USED: 8000.0}},
            "The job was killed after step 99. Its host memory was at 7.81 GiB, 98%",
        ),
        ({"ended": "crashed"}, "The job crashed with KeyError after step 99. Its host memory grew"),
        ({"ended": "crashed", "dense": lambda step: {USED: 100.0}}, "No leak was found."),
        (
            {"dense": lambda step: {USED: 9.0, "memory/cuda/allocated_mib": 2.0 * step}},
            "The job was killed after step 99. Its cuda memory grew 2.00 MiB a step and had reached 198 MiB.",
        ),
    ],
)
def test_the_headline_on_a_death(options, headline):
    write_run("log", **{"ended": None, "author": GONE, **options})
    assert report_json("log")["verdict"].startswith(headline)


def test_a_leak_and_a_death_are_told_together_and_the_leak_names_its_rank():
    write_run("log", leak(rank=3), ended=None, author=GONE, world_size=4)
    assert report_json("log")["verdict"].startswith("Memory leaked: model.kept on rank 3. The job was killed after")


def test_a_restart_that_finishes_does_not_hide_a_death():
    write_run("logs/0", ended=None)
    write_run("logs/1", steps=range(90, 120), resumed=True, dense=lambda step: {USED: 100.0})
    told = report_json("logs")
    assert told["ended"] == "finished" and told["verdict"].startswith(
        "An earlier attempt was killed after step 99. Its"
    )


@pytest.mark.parametrize(
    ("author", "silence", "alive"),
    [
        (HERE, 10**6, True),
        (ProcessIdentity(**GONE), 0, False),
        (replace(HERE, pid=2**31 - 1), 0, False),
        (replace(HERE, machine="another"), 100, True),
        (replace(HERE, machine="another"), 130, False),
        (ProcessIdentity(), 100, True),
        (ProcessIdentity(), 130, None),
        (ProcessIdentity(), 90_000, False),
    ],
)
def test_a_process_that_can_be_seen_is_asked_and_otherwise_silence_decides(author, silence, alive):
    assert author.is_alive(time.time() - silence) is alive


def test_a_zombie_is_not_alive():
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    zombie = replace(HERE, pid=pid, started=liveness._started(liveness.psutil.Process(pid)))
    assert zombie.is_alive(time.time()) is False
    os.waitpid(pid, 0)


def test_a_long_step_does_not_silence_the_log(monkeypatch):
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    before = read_summary("log").decisive.last_time
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.0)
    log.flush()
    assert read_summary("log").decisive.last_time > before
    log.close()


class TrialPruned(Exception):
    """Named as Optuna's is. tests/integrations/lightning/test_other_loggers.py has the real one."""


class EarlyPruned(TrialPruned):
    pass


@pytest.mark.parametrize(("error", "words"), [("SIGTERMException", "SIGTERM"), ("EndedBySignal", "a signal")])
def test_a_signal_is_not_called_a_crash_but_in_the_json(error, words):
    log = start_log("log")
    log.add_record(21, "end", ended="crashed", error=error)
    log.close()
    text = report("log")[1]
    assert f"was ended by {words} after step 21" in text and "crashed" not in text
    assert report_json("log")["ended"] == "crashed"


@pytest.mark.parametrize(("said", "shown"), [(22, 22), (21, 21), (42, 21)])
def test_a_resumed_fit_starts_at_the_step_that_the_run_named(said, shown):
    """With two optimizers, the run names a step that is not on the log's axis."""
    resume = logged("resume", 21, Card(f"resuming this job's interrupted fit at step {said}."))
    write_run("log", resume, steps=range(21, 44), resumed=True)
    assert f"Resumed:  from step {shown};" in report("log")[1]
    assert report_json("log")["parts"][0]["first_step"] == 21


@pytest.mark.parametrize(
    ("error", "ended", "words"),
    [
        (TrialPruned(), "finished", "was pruned by its tuner"),
        (EarlyPruned(), "finished", "was pruned by its tuner"),
        (SystemExit(0), "crashed", "crashed with SystemExit"),
    ],
)
def test_a_pruned_trial_did_not_crash(error, ended, words):
    def end(model, output):
        if model.batches_run == 5:
            raise error

    with pytest.raises(type(error)):
        fit(Model(end), MemoryGuard(), logger=True)
    assert report_json(".")["ended"] == ended and words in report(".")[1]


def test_nor_did_one_that_ray_tune_ends():
    """SIMULATED: a function in a module of Ray's name exits, as its session's `report` does."""
    ray = {"__name__": "ray.train._internal.session"}
    exec("def report(*_): raise SystemExit(0)", ray)
    with pytest.raises(SystemExit):
        fit(Model(ray["report"]), MemoryGuard(), logger=True)
    assert "was pruned by its tuner" in report(".")[1]


@pytest.mark.parametrize("news", ["phase", "leap"])
def test_a_new_phase_or_height_is_written_without_waiting_for_the_next_round(news, monkeypatch):
    monkeypatch.setattr(background_writer, "ROUND_SECONDS", 10**6)
    log, written = RunLog("log"), threading.Semaphore(0)
    log.add_record(0, "start", job="a", stage="fit")
    write = EventFile.write
    monkeypatch.setattr(EventFile, "write", lambda *args: (write(*args), written.release()))
    log.enter("validation", validates_after=0) if news == "phase" else log.add_step(0, {USED: 500.0}, dict)
    assert written.acquire(timeout=600)
    told = report_json("log")
    log.close()
    assert told["phase"] == "validation" if news == "phase" else told["curves"][USED]["peak"] == 500


def test_memory_that_grows_at_an_epochs_end_is_read_by_the_logs_thread(monkeypatch):
    class Gathering(Model):
        def on_train_epoch_end(self):
            for _ in range(3):
                self.kept.append(block(40))
                guard._session._events.log.flush()
            self.told = read_summary(".")

    monkeypatch.setattr(tensorboard, "_QUIET_SECONDS", -1)
    fit(model := Gathering(), guard := MemoryGuard(), steps=20, logger=True)
    model.told.decisive.alive = False
    said = "The job was killed at the end of an epoch after step 19. Its host memory grew .* a second and had reached"
    assert re.match(said, headline_of(model.told).text)
    assert model.told.peak(USED)[1] == pytest.approx(curves("lightning_logs/version_0")[USED][-1][1] + 120, abs=15)


@pytest.mark.parametrize(
    ("start", "gain", "headline"),
    [
        ({"author": asdict(HERE)}, 4, "Host memory is growing 4.00 MiB a batch in validation."),
        ({"author": asdict(HERE)}, 0, "No leak has been found so far."),
        ({"author": GONE, "world_size": 2}, 0, "on rank 0 was at 100 MiB. The other ranks' validation is not logged."),
    ],
)
def test_the_headline_within_a_validation(start, gain, headline):
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit", **start)
    log.add_step(50, {USED: 100.0}, dict)
    if "world_size" in start:
        log.add_to_series(50, "rank", rank=1, curves={USED: [(50, 110)]}, records=[])
    log.enter("validation", validates_after=50)
    for batch in range(30):
        log.add_validation_batch({USED: 100.0 + gain * batch})
    log.close()
    assert report_json("log")["verdict"].endswith(headline)


def test_a_device_that_fills_in_the_sanity_check_speaks():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit", author=GONE)
    log.enter("the sanity check", validates_after=0)
    for batch in range(1, 3):
        log.add_validation_batch({USED: 900.0, "memory/cuda/allocated_mib": 500.0 * batch})
    log.close()
    assert "before its first step. Its cuda memory had jumped by 500 MiB" in report_json("log")["verdict"]


def test_the_last_validation_counts_for_the_peak_and_what_it_gave_back_not_for_the_last_level():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    log.add_step(0, {USED: 500.0}, dict)
    log.enter("validation", validates_after=0)
    log.add_validation_batch({USED: 3000.0})
    log.add_resting(0, {"host": 500.0})
    log.enter("training")
    log.close()
    assert report_json("log")["curves"][USED] == {"first": 500, "last": 500, "peak": 3000, "peak_step": 0}


def test_nor_did_one_whose_log_says_crashed():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    log.add_record(5, "end", ended="crashed", error="TrialPruned")
    log.close()
    assert report_json("log")["ended"] == "finished"
