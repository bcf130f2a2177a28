"""A job of several fits is stopped and run again under its name, and its logs are those of an uninterrupted run."""

import os
import re
from pathlib import Path

import pytest

from tests.integrations.lightning.test_logger_runs import rows
from tests.launchers import ENV, JOBS
from tests.processes import run_forked
from tests.training import ROOT

pytestmark = pytest.mark.slow

JOB = JOBS / "logged_folds.py"
RUN = [ROOT / "tests/supervisor/forking_run.py", "run", "--name=job", "--max-restarts=0", "--", JOB]


def logs():
    return {name: rows(Path("logs", name)) for name in sorted(os.listdir("logs"))}


def run_twice(habits, signal, step):
    """Return the logs of an uninterrupted run, and the output of the start that ends an interrupted one."""
    env = {**ENV, "HABITS": habits}
    run_forked(JOB, env=env)
    expected = logs()
    os.rename("logs", "bare")
    stopped = run_forked(*RUN, env={**env, "SIGNAL": signal, "SIGNAL_AT": f"1 {step}"}, check=False, in_own_group=True)
    assert stopped.returncode != 0
    return expected, run_forked(*RUN, env=env)


@pytest.mark.long
@pytest.mark.parametrize(
    ("habits", "signal", "step"), [("validates", "SIGTERM", 5), ("", "SIGTERM", 5), ("", "SIGKILL", 1)]
)
def test_each_fold_has_the_folder_and_the_rows_of_an_uninterrupted_run(habits, signal, step):
    expected, resumed = run_twice(habits, signal, step)
    assert re.findall(r"folder logs/(\w+)", resumed.stdout) == ["version_0", "version_1", "version_2"]
    assert logs() == expected
    assert "is not empty" not in resumed.stderr and not list(Path("logs").rglob("*.earlier-*"))


@pytest.mark.long
def test_tensorboard_has_the_folders_of_an_uninterrupted_run():
    expected, resumed = run_twice("tensorboard validates", "SIGTERM", 5)
    found = logs()
    # The points that the script logs around a finished fit are repeated.
    assert set(found.pop("version_0")[1]) == set(expected.pop("version_0")[1])
    assert found == expected and "is not empty" not in resumed.stderr


@pytest.mark.long
def test_a_version_that_is_named_by_the_time_can_be_validated_first():
    expected, resumed = run_twice("timed validates", "SIGTERM", 5)
    assert list(logs().values()) == list(expected.values())
    assert "is not empty" not in resumed.stderr


@pytest.mark.long
def test_a_fold_that_is_skipped_keeps_its_logs():
    expected, _ = run_twice("skips", "SIGTERM", 5)
    assert logs() == expected


@pytest.mark.long
def test_the_rows_of_a_skipped_fold_outlast_a_fit_that_starts_from_scratch_in_its_folder():
    expected, _ = run_twice("skips", "SIGKILL", 1)
    assert Path("logs/version_0/metrics.csv.earlier-1").read_bytes() == expected["version_0"][0]
