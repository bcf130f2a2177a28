"""What a script cannot do a second time ends the job with 70, at the stop."""

import sys
from pathlib import Path

import pytest

from tests.resume.attempt.support import run_script
from tests.training import ROOT

pytestmark = pytest.mark.slow

DATABASE = """
    import sqlite3
    db = sqlite3.connect("queue.db", isolation_level=None)
    db.execute("{}")
    fit()
"""
SWEEP = """
    for number in range(2):
        fit(number=number, stops=(2,) if number else ())
        print(number, file=open("scores.csv", "a"), flush=True)
"""
SANITY_CHECK = """
    import lightning.pytorch as L
    from guardtrain import MemoryGuard
    from tests.training import QUIET, Model, batches
    class Validating(Model):
        def validation_step(self, *_):
            Path("val.txt").write_text("scores")
    L.Trainer(**QUIET, max_steps=2).fit(Model(), batches(4))
    {}
    L.Trainer(**QUIET, max_steps=4, callbacks=[MemoryGuard(host_limit="2MiB")]).fit(Validating(), *[batches(4)] * 2)
"""
DELETED_THREE_SAVES_AGO = """
    from guardtrain.resume.attempt import current
    Path("shard").write_text("samples")
    def step(at):
        if at == 2:
            os.remove("shard")
            for _ in range(3):
                current.files_state()
    fit(step, stops=(), kills=(2,))
"""


@pytest.mark.parametrize(
    ("script", "options", "words"),
    [
        ("sys.stdin.readline()\nfit()", {"input": "1\n"}, "a pipe or a terminal at train.py:4"),
        ("open('/dev/stdin').read()\nfit()", {"input": "1\n"}, "that input is used up"),
        (DATABASE.format("create table queue (id)"), {}, "the database queue.db, which it opened at train.py:6"),
        (SWEEP, {}, "scores.csv between two fits at train.py:7"),
        ("import gzip\nlog = gzip.open('log.gz', 'w')\nfit()", {}, "keeps log.gz open"),
        ("fit()", {"command": ["env", f"PYTHONPATH={ROOT}", sys.executable, "train.py"]}, "the guard's start-up code"),
    ],
)
def test_it_is_not_started_again(script, options, words):
    done = run_script(script, **options)
    assert done.returncode == 70 and words in done.stderr and "Restarts: 0" in done.stderr, done.stderr
    assert list(Path().rglob("*.ckpt"))


def test_a_later_run_under_the_name_is_refused_too():
    first = run_script(SWEEP, "--name=job").stderr
    assert "Resume:" not in first and "a command of its own. Then start over, under another name" in first
    done = run_script(SWEEP, "--name=job")
    assert done.returncode == 70 and "between two fits" in done.stderr and Path("scores.csv").read_text() == "0\n"
    assert "with a ModelCheckpoint" in done.stderr and "Then start over" in done.stderr
    assert "Or start over" not in done.stderr and "would do so again" not in done.stderr
    assert "under a new --name: this saved job cannot resume, even with the script fixed." in done.stderr


def test_a_file_that_cannot_go_back_is_named():
    done = run_script(DELETED_THREE_SAVES_AGO)
    assert done.returncode == 70 and "shard was changed after the checkpoint at train.py:9" in done.stderr


def test_a_database_that_is_only_read_and_a_pipe_that_is_not_read_are_no_obstacle():
    assert run_script(DATABASE.format("select 1"), input="unread").returncode == 0


def test_a_file_on_stdin_is_rewound():
    Path("ids").write_text("passed over\n1 2 3")
    with open("ids", "rb", buffering=0) as ids:
        ids.readline()
        done = run_script("print(sys.stdin.read())\nfit()", stdin=ids)
    assert (done.returncode, done.stdout) == (0, "1 2 3\n" * 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("between", "words"),
    [
        ("pass", "val.txt before the first epoch of a fit that follows another at train.py"),
        ("Path('fold.txt').write_text('0')", "fold.txt between two fits"),
    ],
)
def test_a_file_of_the_sanity_check_is_told_from_one_between_two_fits(between, words):
    done = run_script(SANITY_CHECK.format(between), "--name=job")
    assert done.returncode == 70 and words in done.stderr, done.stderr
    assert ("sanity_checking" in done.stderr) == (between == "pass")
    assert done.stderr.count("could not resume after an interruption") == 1
    assert "Resume:   not possible, since" in done.stderr and "resumes from there" not in done.stderr
