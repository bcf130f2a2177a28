"""`guardtrain run`, with commands that stand in for a job."""

import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from guardtrain.common.endings import Ending
from guardtrain.supervisor.protocol import StageReporter, read_stages
from tests.training import ROOT

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "guardtrain", "run"]
SCRIPTED = [sys.executable, str(ROOT / "tests/supervisor/scripted_job.py")]


def run(*arguments, **options):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize(
    ("endings", "status", "attempts", "words"),
    [
        (
            ["stop:saved", "oom:saved", "SIGKILL:saved:growing", "lost a process:saved:growing", "finished"],
            0,
            5,
            "Restarts: 4",
        ),
        (["stop:saved"], 75, 5, "--max-restarts is 4"),
        (["stop:saved", "oom"], 70, 2, "it saved no new checkpoint"),
        (["SIGKILL:growing"], 70, 1, "was killed while its memory grew"),
        (["stop:saved", "error:saved"], 3, 2, "status 3"),
        (["stop:saved:hidden", "finished"], 0, 2, "Restarts: 1"),
        (["error:hidden"], 1, 1, "set -e -o pipefail"),
        (["SIGKILL"], 137, 1, "SIGKILL ended the job"),
        (
            ["SIGTERM:saved"],
            143,
            1,
            "Resume:   from step 5 (the steps up to 4 are saved), by running the same command again, "
            "with these flags added after `guardtrain run`: --dirpath /",
        ),
        (["signal:saved:hidden"], 143, 1, "SIGTERM ended the job"),
        (["signal:saved:growing:hidden", "finished"], 0, 2, "got SIGTERM while its memory grew"),
        (["stop:saved:edits", "job.yaml"], 70, 1, "job.yaml changed while the job ran"),
    ],
)
def test_it_restarts_only_when_memory_ended_an_attempt_that_saved(endings, status, attempts, words):
    Path("job.yaml").write_text("lr: 1\n")
    done = run("--max-restarts=4", "--name=my job", "--", *SCRIPTED, *endings)
    assert (done.returncode, done.stdout.count("attempt")) == (status, attempts) and words in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_is_passed_on_and_ends_the_restarts(name):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*RUN, *SCRIPTED, "stop:saved:waits"], text=True, **pipes, preexec_fn=allow_ctrl_c) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["attempt\n", "waiting\n"]
        job.send_signal(number := signal.Signals[name])
        assert (job.wait(), job.stdout.read()) == (128 + number, "") and f"{name} ended the job" in job.stderr.read()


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


def test_what_a_successful_command_has_left_running_is_not_ended():
    done = run("--", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!")
    left = psutil.Process(int(done.stdout))
    assert (done.returncode, left.status() != psutil.STATUS_ZOMBIE) == (0, True)
    left.kill()


def test_input_and_arguments_pass_through_and_a_failed_command_leaves_no_process():
    done = run("--", "sh", "-c", 'setsid sleep 600 & echo $! "$1"; cat; exit 7', "sh", "--config", input="typed")
    pid, rest = done.stdout.split(maxsplit=1)
    assert (done.returncode, rest, psutil.pid_exists(int(pid))) == (7, "--config\ntyped", False)
    assert "Guard:    none ran" in done.stderr


def test_a_failure_that_status_0_has_hidden_leaves_no_process_either():
    done = run("--", "sh", "-c", 'setsid sleep 600 >/dev/null 2>&1 & echo $!; "$@"', "sh", *SCRIPTED, "error:hidden")
    pid = int(done.stdout.split()[0])
    assert done.returncode == 1 and not psutil.pid_exists(pid)


def test_a_stage_runs_until_it_ends_and_a_later_process_with_its_id_is_not_taken_for_it():
    StageReporter(Path.cwd()).close()
    (stage,) = read_stages(Path.cwd())
    assert stage.is_running
    assert not replace(stage, ending=Ending.FINISHED).is_running
    assert not replace(stage, process_started=stage.process_started - 60).is_running


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--"], 2, "COMMAND is missing"),
        (["--name=", "true"], 2, "is not a job's name"),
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
