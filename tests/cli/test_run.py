"""`guardtrain run`. benchmarks/restarts.py takes more kinds of real job through it."""

import os
import pty
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from guardtrain.cli.run import _sum_up
from guardtrain.supervisor.judge import Attempt, steps_redone
from guardtrain.supervisor.protocol import StageReport
from tests.launchers import ENV
from tests.outputs.support import diagnosis
from tests.processes import run_forked
from tests.training import ROOT

RUN = [sys.executable, "-m", "guardtrain", "run"]
SCRIPTED = [sys.executable, str(ROOT / "tests/cli/scripted_job.py")]


def run(*arguments, **options):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize(
    ("endings", "status", "attempts", "words"),
    [
        (["stop:saved", "oom:saved", "SIGKILL:saved", "lost a process:saved", "finished"], 0, 5, "Restarts: 4"),
        (["stop:saved"], 75, 5, "--max-restarts is 4"),
        (["stop:saved", "oom"], 75, 2, "it saved no progress"),
        (["SIGKILL:growing"], 75, 1, "was killed while its memory grew"),
        (["stop:saved", "error:saved"], 3, 2, "status 3"),
        (["stop:saved:hidden"], 0, 1, "set -e -o pipefail"),
        (["SIGKILL"], 137, 1, "status 137"),
        (["SIGTERM:saved"], 143, 1, "status 143"),
    ],
)
def test_it_restarts_only_when_memory_ended_an_attempt_that_saved(endings, status, attempts, words):
    done = run("--max-restarts=4", "--", *SCRIPTED, *endings)
    assert (done.returncode, done.stdout.count("attempt")) == (status, attempts) and words in done.stderr


@pytest.mark.parametrize(
    ("returncode", "endings", "is_memory"),
    [
        (1, ["lost a process", None], True),
        (-9, [None, "stop"], True),
        (-9, [None, "error"], False),
        (1, ["error", None], False),
        (1, [None], False),
        (-11, [None, None], False),
        (0, ["stop"], False),
        (1, ["stop", "finished"], False),
    ],
)
def test_of_several_processes_the_one_that_ended_first_counts(returncode, endings, is_memory):
    reports = [StageReport(pid=at, is_growing=True, ending=each) for at, each in enumerate(endings)]
    assert bool(Attempt(0, returncode, reports).memory_ending) == is_memory


def test_the_summary_names_the_leak_and_not_a_faster_growth_that_was_cured(capsys):
    cured = replace(diagnosis(None, steps_left=None), cause="allocator", bytes_per_step=2.0**22)
    _sum_up("the command finished", [Attempt(0, 0, [StageReport(diagnoses=[cured, diagnosis()], has_leaked=True)])])
    assert "a step in model.kept" in capsys.readouterr().err


def test_steps_are_redone_after_a_kill_and_in_a_fold_that_had_finished():
    def attempt(*spans):
        fits = [StageReport(0, "fit", first_step=a, next_step=b, fit={"name": at}) for at, (a, b) in enumerate(spans)]
        return Attempt(0, 1, fits)

    assert steps_redone([attempt((0, 30)), attempt((25, 50), (0, 20)), attempt((0, 50), (20, 50))]) == 55
    assert "did not carry on" in attempt((0, 30)).why_no_restart(attempt((0, 30)))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_is_passed_on_and_ends_the_restarts(name):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*RUN, *SCRIPTED, "stop:saved:waits"], text=True, **pipes, preexec_fn=allow_ctrl_c) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["attempt\n", "waiting\n"]
        job.send_signal(number := signal.Signals[name])
        assert (job.wait(), job.stdout.read()) == (128 + number, "") and f"after {name}" in job.stderr.read()


def allow_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it


def test_ctrl_c_at_a_terminal_comes_once():
    counts = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGINT, signal.SIGUSR1})
print("ready", sys.stdin.isatty(), flush=True)
while (told := signal.sigwaitinfo(wanted)).si_signo == signal.SIGINT:
    print("interrupted by", told.si_pid, flush=True)
"""
    ours, theirs = pty.openpty()

    def take_terminal():
        allow_ctrl_c()
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    options = {"start_new_session": True, "preexec_fn": take_terminal, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, sys.executable, "-c", counts], stdin=theirs, **options) as job:
        assert job.stdout.readline() == "ready True\n"
        os.write(ours, b"\x03")
        assert job.stdout.readline() == "interrupted by 0\n"
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read() == ""
    os.close(ours), os.close(theirs)


def test_input_and_arguments_pass_through_and_no_process_is_left():
    done = run("--", "sh", "-c", 'setsid sleep 600 & echo $! "$1"; cat; exit 7', "sh", "--config", input="typed")
    pid, rest = done.stdout.split(maxsplit=1)
    assert (done.returncode, rest, psutil.pid_exists(int(pid))) == (7, "--config\ntyped", False)
    assert "Guard:    none ran" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--"], 2, "COMMAND is missing"),
        (["--max-restarts=-1", "true"], 2, "is negative"),
        (["--host-limit=900", "true"], 2, "did you mean '900MiB'"),
        (["--config=typo.yaml", "true"], 2, "Did you mean 'host_limit'"),
        (["--dirpath=typo.yaml", "true"], 2, "is a file"),
        (["no-such\x1b[2J"], 127, "no-such\\x1b[2J cannot be started"),
        (["./typo.yaml"], 126, "Permission denied"),
    ],
)
def test_bad_input_is_refused(arguments, status, words):
    Path("typo.yaml").write_text("host_limt: 1GiB")
    done = run(*arguments)
    assert done.returncode == status and words in done.stderr


def test_two_ranks_with_workers_end_bit_identical_after_a_kill_and_a_stop():
    job = ROOT / "tests/jobs/unedited.py"
    whole = run_forked(job, env=ENV).stdout
    done = run_forked(ROOT / "tests/cli/forking_run.py", "run", "--dirpath=kept", "--", job, env=ENV)
    assert done.stdout == whole and len(set(re.findall(r"weights (\w+)", whole))) == 1
    told = re.findall(r"guardtrain run: (.*)", done.stderr)
    assert [each.split()[2] for each in told] == ["stopped", "was", "finished."]
    assert "Restarts: 2" in done.stderr and list(Path("kept").glob("*.ckpt"))
