"""Real jobs are killed with all their processes, and started again under their names."""

import re
import signal
import time
from pathlib import Path

import pytest

from guardtrain.resume import records
from guardtrain.resume.claim import Claim
from tests.jobs.killable import KILL_AT
from tests.launchers import ENV, JOBS
from tests.processes import PATIENCE_SECONDS, run_forked
from tests.resume.support import guards_files
from tests.training import ROOT

pytestmark = pytest.mark.slow

JOB = JOBS / "killable.py"
RUN = [ROOT / "tests/supervisor/forking_run.py", "run", "--name=job", "--", JOB]
STEPS = 24


def steps_of(done):
    return list(map(int, re.findall(r"step (\d+)\n", done.stdout)))


def weights_of(done):
    return re.findall(r"weights (\w+)", done.stdout)


@pytest.fixture(scope="module")
def uninterrupted():
    """The weights on each rank, by the number of ranks."""
    return {}


def wait_until_ended():
    """Forked ranks outlive their parent, and save."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    (record,) = records.records_in("guardtrain")
    while Claim("guardtrain", record.job, "").seems_live():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "devices", "command"),
    [("SIGKILL", "1", [JOB]), ("SIGKILL", "2", RUN), ("SIGTERM", "1", RUN), ("SIGTERM", "2", [JOB])],
)
def test_it_ends_bit_identical_and_after_sigterm_redoes_no_step(name, devices, command, uninterrupted):
    env = {**ENV, "DEVICES": devices}
    if devices not in uninterrupted:
        uninterrupted[devices] = weights_of(run_forked(JOB, env=env))
    env |= {} if command is RUN else {"NAME": "job"}
    killed = run_forked(*command, env={**env, "KILL_WITH": name}, check=False, in_own_group=True)
    assert abs(killed.returncode) % 128 == signal.Signals[name], killed.stderr
    assert steps_of(killed) == list(range(KILL_AT + 1))
    wait_until_ended()
    resumed = run_forked(*command, env=env)
    assert weights_of(resumed) == uninterrupted[devices] and len(weights_of(resumed)) == int(devices)
    assert steps_of(resumed) == list(range(KILL_AT + 1 if name == "SIGTERM" else KILL_AT // 4 * 4, STEPS))
    assert guards_files() == []


@pytest.mark.long
def test_an_explicit_path_wins_in_a_spawned_rank():
    run_forked(JOBS / "rolled_back.py", env=ENV)
    assert Path("own/step=6.ckpt").exists()
    assert run_forked(JOBS / "rolled_back.py", env={**ENV, "CKPT_PATH": "own/step=2.ckpt"}).stdout == "begins at 2\n"
