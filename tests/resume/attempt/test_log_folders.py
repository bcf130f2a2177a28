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


def interrupt(habits, signal, step):
    """Return the logs of an uninterrupted run, and then have another run interrupted."""
    env = {**ENV, "HABITS": habits}
    run_forked(JOB, env=env)
    expected = logs()
    os.rename("logs", "bare")
    stopped = run_forked(*RUN, env={**env, "SIGNAL": signal, "SIGNAL_AT": f"1 {step}"}, check=False, in_own_group=True)
    assert stopped.returncode != 0
    return expected


def run_again(habits, *, skips=False, **options):
    return run_forked(*RUN, env={**ENV, "HABITS": habits, "SKIPS": "1" if skips else ""}, **options)


def run_twice(habits, signal, step):
    """Return the logs of an uninterrupted run, and the output of the start that ends an interrupted one."""
    return interrupt(habits, signal, step), run_again(habits)


@pytest.mark.long
@pytest.mark.parametrize(
    ("habits", "signal", "step"),
    [
        ("validates", "SIGTERM", 5),
        ("validates", "SIGKILL", 1),
        ("tensorboard validates", "SIGTERM", 5),
        ("tensorboard validates", "SIGKILL", 1),
    ],
)
def test_each_fold_has_the_folder_and_the_rows_of_an_uninterrupted_run(habits, signal, step):
    expected, resumed = run_twice(habits, signal, step)
    assert re.findall(r"folder logs/(\w+)", resumed.stdout) == ["version_0", "version_1", "version_2"]
    assert logs() == expected
    assert resumed.stdout.count("event files elsewhere []") == 3
    assert "is not empty" not in resumed.stderr and not list(Path("logs").rglob("*.earlier-*"))


@pytest.mark.long
def test_a_fold_that_was_killed_before_its_first_checkpoint_writes_each_line_once():
    expected, _ = run_twice("appends", "SIGKILL", 1)
    assert Path("logs/version_1/steps.txt").read_text().split() == list(map(str, range(12)))
    assert logs() == expected


@pytest.mark.long
def test_a_version_that_is_named_by_the_time_can_be_validated_first():
    expected, resumed = run_twice("timed validates", "SIGTERM", 5)
    assert list(logs().values()) == list(expected.values())
    assert "is not empty" not in resumed.stderr


@pytest.mark.long
def test_a_fold_that_is_skipped_keeps_its_logs():
    expected = interrupt("", "SIGTERM", 5)
    assert run_again("", skips=True).stdout.count("folder logs/") == 2
    assert logs() == expected


@pytest.mark.long
def test_a_fit_with_no_checkpoint_is_refused_the_folder_of_a_skipped_fold_and_the_advice_works():
    expected = interrupt("", "SIGKILL", 1)
    refused = run_again("", skips=True, check=False)
    assert refused.returncode == 70 and "has skipped a finished fit" in refused.stderr
    assert logs()["version_0"] == expected["version_0"]
    run_again("")
    assert logs() == expected


@pytest.mark.long
def test_the_rows_of_a_fit_whose_checkpoints_are_lost_outlast_its_new_start():
    expected = interrupt("", "SIGTERM", 5)
    earlier = Path("logs/version_1/metrics.csv").read_bytes()
    for checkpoint in [*Path().rglob("guard-step*.ckpt"), *Path("logs/version_1").rglob("*.ckpt")]:
        checkpoint.unlink()
    run_again("")
    assert Path("logs/version_1/metrics.csv.earlier-1").read_bytes() == earlier
    assert logs() == expected
