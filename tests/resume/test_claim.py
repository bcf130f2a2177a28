"""Two live jobs never share a name. Another machine is SIMULATED, by another digest of this one."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from guardtrain.common import liveness
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.resume import claim, records
from guardtrain.resume.claim import Claim, Heartbeat
from guardtrain.resume.refusals import JobRefused, NameUnavailable
from tests.resume.support import QUIET, guards_files, interrupt, new_process, steps_run
from tests.training import Model

pytestmark = [pytest.mark.usefixtures("as_the_first_fit"), QUIET]
HERE = ProcessIdentity.this_process(pulses=True)
ELSEWHERE = replace(HERE, machine="another")


@pytest.fixture
def other_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process, replace(HERE, pid=process.pid, started=liveness._started(psutil.Process(process.pid)))


@pytest.mark.slow
def test_a_name_is_refused_while_its_job_runs_and_is_free_once_that_has_died(other_process):
    process, author = other_process
    interrupt(resume="job")
    assert Claim("guardtrain", "job", "other").take([author])
    with pytest.raises(JobRefused, match="still running has the name 'job'"):
        steps_run(resume="job")
    process.kill()
    process.wait()
    assert steps_run(resume="job") == 8
    assert guards_files() == []


@pytest.mark.slow
def test_a_fit_that_started_alike_and_still_runs_is_not_taken_over(other_process):
    interrupt()
    (record,) = records.records_in("guardtrain")
    held = Claim("guardtrain", record.job, "other")
    held.take([other_process[1]])
    assert steps_run() == 9
    held.release()
    new_process()
    assert steps_run() == 8


@pytest.mark.parametrize("is_beating", [True, False])
def test_a_job_on_another_machine_is_known_by_its_heartbeat(is_beating, monkeypatch):
    theirs = Claim("folder", "job", "theirs")
    theirs.take([ELSEWHERE])
    monkeypatch.setattr(claim, "PATIENCE_SECONDS", 600 if is_beating else 0)
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    heartbeat = Heartbeat(theirs.renew)
    if not is_beating:
        heartbeat.stop()
    assert Claim("folder", "job", "ours").take([HERE]) != is_beating
    heartbeat.stop()
    assert theirs.is_lost() != is_beating


def test_a_claim_that_is_long_dead_is_not_waited_for(monkeypatch):
    Claim("folder", "job", "theirs").take([ELSEWHERE])
    (path,) = Path("folder").iterdir()
    path.write_text(json.dumps({**json.loads(path.read_text()), "time": 0}))
    monkeypatch.setattr(claim.time, "sleep", pytest.fail)
    assert Claim("folder", "job", "ours").take([HERE])


def test_of_jobs_that_all_find_the_last_holder_dead_one_gets_the_name(monkeypatch):
    Claim("folder", "job", "dead").take([replace(HERE, started=-10.0)])
    together = threading.Barrier(4)
    create = Claim._create
    monkeypatch.setattr(Claim, "_create", lambda *arguments: (together.wait(), create(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda holder: Claim("folder", "job", holder).take([HERE]), "abcd"))
    assert sorted(taken) == [False, False, False, True]


def test_a_fit_keeps_its_claim_fresh(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    renewed = threading.Event()
    renew = Claim.renew
    monkeypatch.setattr(Claim, "renew", lambda self: (renew(self), renewed.set()))
    threads = threading.active_count()
    steps_run(Model(lambda *_: renewed.wait(600)), resume="job")
    assert renewed.is_set() and threading.active_count() == threads


def test_a_job_that_has_lost_its_name_ends_before_it_overwrites_a_checkpoint():
    def lose_name(model, output):
        if model.global_step == 3:
            Claim("guardtrain", "job", "other")._create(2, json.dumps({"holder": "other"}).encode())

    saver = ModelCheckpoint("own", "{step}", every_n_train_steps=2)
    with pytest.raises(NameUnavailable, match="another job has taken the name 'job'"):
        steps_run(Model(lose_name), saver, resume="job", enable_checkpointing=True)
    assert [path.name for path in Path("own").iterdir()] == ["step=2.ckpt"]
