"""`guardtrain run` with programs that have no guard of their own."""

import re
import sys
from pathlib import Path

import pytest

from tests.launchers import ENV, JOBS, free_port, no_launcher
from tests.log.support import read_summary, report, report_json
from tests.processes import run_forked, run_python
from tests.training import ROOT

pytestmark = pytest.mark.slow

RUN = [ROOT / "tests/supervisor/forking_run.py", "run", "--config=guard.yaml", "--"]
JOB = JOBS / "unguarded.py"
LINE = JOB.read_text().splitlines().index("                history.append(torch.ones(2**18))") + 1
LEAK = f"main.history, at unguarded.py:{LINE} in main"
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": "131072"}


@pytest.fixture(autouse=True)
def config(in_temporary_folder):
    Path("guard.yaml").write_text("max_growth: 12MiB")


def log_named_in(done):
    return re.search(r"Log: +guardtrain report (.*)\n$", done.stderr)[1]


@pytest.mark.long
def test_a_script_that_a_shell_starts_is_watched_to_its_exception_with_the_same_weights():
    command = ["-m", "guardtrain", *RUN[1:], "sh", "-c", '"$0" "$1"; exit $(($? + 2))', sys.executable, JOB]
    done = run_python(*command, env={"MODE": "leak raises", **STEADY_HEAP}, check=False)
    assert (done.returncode, done.stdout) == (3, run_forked(JOB).stdout)
    assert done.stderr.count("cannot save") == 1
    told = report_json(log_named_in(done))
    assert (told["ended"], told["last_step"], told["diagnoses"][0]["holder"]) == ("crashed", 149, "main.history")


def test_a_healthy_script_is_silent_and_its_helpers_are_left_alone():
    done = run_forked(*RUN, JOB, env={"MODE": "helpers"})
    assert re.findall(r"^guardtrain.*?: (\w+ \w+)", done.stderr, re.M) == ["monitoring the", "the command"]
    (told,) = report_json("guardtrain", "--all")
    assert (told["ended"], told["events"], told["last_step"]) == ("finished", [], 149)


def test_a_script_that_is_killed_as_it_leaks_is_not_started_again():
    done = run_forked(*RUN, JOB, env={"MODE": "leak killed"}, check=False)
    assert (done.returncode, done.stdout.count("weights")) == (137, 1)
    last_lines = done.stderr.partition("guardtrain run: ")[2]
    assert last_lines.startswith("SIGKILL ended the job") and LEAK in last_lines and "Restart:  none" in last_lines
    assert "was killed" in report(log_named_in(done))[1]


@pytest.mark.long
def test_two_ranks_are_each_watched_and_make_one_run_in_the_report():
    bare = "".join(rank.stdout for rank in no_launcher(JOB, ""))
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", *place, str(JOB)]
    Path("launch.py").write_text(f"from torch.distributed.run import main\nmain({arguments})")
    done = run_forked(*RUN, "launch.py", env={**ENV, **STEADY_HEAP, "MODE": "leak"})
    assert done.stdout == bare and done.stderr.count("cannot save") == 1
    assert "guardtrain [rank 1]: host memory is leaking" in done.stderr and "[rank 0]" not in done.stderr
    assert LEAK in done.stderr
    status, printed = report(log_named_in(done), "--check")
    assert status == 1 and "main.history on rank 1" in printed and "on rank 1 from" in printed
    summary = read_summary("guardtrain")
    assert [(rank, curve.last.step) for rank, (curve,) in summary.by_rank("host").items()] == [(1, 149), (0, 149)]
    assert "on rank 1 from" in report(f"{log_named_in(done)}/rank-1")[1]
    assert report("guardtrain", "--html=tab.html")[0] == 0 and "of each rank" in Path("tab.html").read_text()


def test_a_lightning_job_that_has_stepped_an_optimizer_first_is_restarted_as_any_other():
    warm_up = "import runpy, torch\ntorch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()\n"
    Path("train.py").write_text(f"{warm_up}runpy.run_path({str(JOBS / 'stopping.py')!r}, run_name='__main__')")
    done = run_forked(*RUN[:2], "--", "train.py", env={"MODE": "trainer"})
    assert done.stdout == "done 12\n" and "Restarts: 2, with 0 steps redone" in done.stderr
    assert done.stderr.count("cannot save") == done.stderr.count("takes over") == 3 and "Log:" not in done.stderr
