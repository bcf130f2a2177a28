"""`guardtrain run` with real jobs. benchmarks/restarts/cases.py takes more kinds through it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.launchers import ENV, JOBS
from tests.processes import run_forked, run_python
from tests.resume.support import guards_files
from tests.training import ROOT

pytestmark = pytest.mark.slow

RUN = [ROOT / "tests/supervisor/forking_run.py", "run"]
STOPPING = JOBS / "stopping.py"


@pytest.mark.long
def test_two_ranks_with_workers_end_bit_identical_after_a_kill_and_a_stop():
    job = JOBS / "unedited.py"
    whole = run_forked(job, env=ENV).stdout
    done = run_forked(*RUN, "--dirpath=kept", "--", job, env=ENV)
    assert done.stdout == whole and len(set(re.findall(r"weights (\w+)", whole))) == 1
    told = re.findall(r"guardtrain run: (.*)", done.stderr)
    assert [each.split()[2] for each in told] == ["stopped", "was", "finished."]
    assert "Restarts: 2" in done.stderr and "kept/guard-step=" in done.stderr and guards_files() == []


@pytest.mark.parametrize("mode", ["loop loads", "loop loads unnamed"])
def test_a_plain_loop_that_loads_its_checkpoint_is_carried_to_its_end(mode):
    done = run_forked(*RUN, "--", STOPPING, env={"MODE": mode})
    assert done.stdout == "done 12\n" and "Restarts: 2, with 0 steps redone" in done.stderr
    assert guards_files() == []


@pytest.mark.parametrize("mode", ["loop", "loop unnamed"])
def test_one_that_does_not_is_started_again_only_once(mode):
    done = run_forked(*RUN, "--", STOPPING, env={"MODE": mode}, check=False)
    assert done.returncode == 70 and "Restarts: 1, with 4 steps redone" in done.stderr
    assert "have the loop load guardtrain.latest_checkpoint(" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("mode", ["trainer", "forked"])
def test_a_planned_stop_prints_its_card_once_and_no_traceback(mode):
    done = run_python(STOPPING, env={**ENV, "MODE": mode}, check=False)
    assert (done.returncode, done.stderr.count("stopped after step 3")) == (1, 1)
    assert "Traceback" not in done.stderr and done.stderr.endswith("ends with MemoryLimitReached.\n")


@pytest.fixture
def bucket():
    """Gives the environment in which s3fs reaches moto's server, on 127.0.0.1, and a file system for the test."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    system = fsspec.filesystem("s3", endpoint_url=url, key="test", secret="test", use_listings_cache=False)
    system.mkdir("bucket")
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    yield {**keys, "AWS_ENDPOINT_URL": url, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}, system
    server.stop()


@pytest.mark.long
def test_a_job_in_a_bucket_is_restarted_and_carried_on_in_a_new_container(bucket):
    env, system = bucket
    # Not forked, since s3fs has a thread.
    command = ["-m", "guardtrain", "run", "--name=job", "--dirpath=s3://bucket/job"]
    job = ["--", sys.executable, STOPPING]
    first = run_python(*command, "--max-restarts=1", *job, env={**env, "MODE": "trainer"}, check=False)
    assert first.returncode == 75, first.stderr
    resume = "from step 8 (the steps up to 7 are saved), by running the same command again\n"
    assert f"Resume:   {resume}" in first.stderr
    second = run_python(*command, *job, env={**env, "MODE": "trainer"})
    assert second.stdout == "done 12\n" and "interrupted fit at step 8" in second.stderr
    assert all("tfevents" in path for path in system.find("bucket")) and not Path("guardtrain").exists()


TOLD_OF_THE_TIME_LIMIT = """
import os, signal, time
from tests.training import Model, fit

def each_step(model, output):
    print("step", model.global_step, flush=True)
    if model.global_step == 3:
        os.kill(os.getsid(0), signal.SIGUSR1)
        while not model.trainer.callbacks[0]._stage.between_steps.interruption.is_pending:
            time.sleep(0.01)

fit(Model(each_step), steps=9)
"""


@pytest.mark.long
def test_the_manuals_slurm_recipe_saves_at_the_time_limit_and_carries_on():
    """Slurm is SIMULATED, by its variables, its notice, and a script in the place of scontrol."""
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/how-to/slurm.md").read_text(), re.S)[1]
    Path("train.py").write_text(TOLD_OF_THE_TIME_LIMIT)
    Path("scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    Path("scontrol").chmod(0o755)
    path = os.pathsep.join([os.getcwd(), os.path.dirname(sys.executable), os.environ["PATH"]])
    task = {
        "SLURM_JOB_ID": "9",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "2",
        "PATH": path,
        "TMPDIR": os.getcwd(),
    }

    def start(**variables):
        env = {**os.environ, **task, **variables}
        done = subprocess.run(
            ["bash", "-c", recipe], env=env, capture_output=True, text=True, check=False, start_new_session=True
        )
        return done.returncode, done.stdout.splitlines()

    assert start() == (143, [*(f"step {step}" for step in range(4)), "scontrol requeue 7_2"])
    assert start(SLURM_RESTART_COUNT="1") == (0, [f"step {step}" for step in range(4, 9)])
    assert guards_files() == []
