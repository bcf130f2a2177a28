"""After any restarts, the script's files are those of an uninterrupted run."""

import os
import sys
import time
from pathlib import Path

import pytest

from tests.resume.attempt.support import run_script, tree

pytestmark = pytest.mark.slow

SIX_LINES = "0\n1\n2\n3\n4\n5\n"
ALL_KINDS_OF_FILES = """
    import json, tempfile
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out/empty")
    os.makedirs("once", exist_ok=False)
    Path("out/config").write_text("lr")
    with open("once/exclusive", "x") as file:
        file.write("x")
    os.symlink("../out", "once/latest")
    with open("ledger", "a") as file:
        print("started", file=file)
    log = open("out/log", "w")
    print("head", file=log)
    Path("history").write_text("[]")

    def step(at):
        print(at, file=log, flush=at % 2)
        tempfile.TemporaryFile(dir=".").close()
        with open("rows", "a") as file:
            print(at, file=file)
        Path("history").write_text(json.dumps([*json.loads(Path("history").read_text()), at]))
        os.mkdir(f"out/step{{at}}")
        descriptor, draft = tempfile.mkstemp(dir="out")
        os.close(descriptor)
        Path(draft).write_text(str(at))
        os.replace(draft, f"out/step{{at}}/best")
        if at:
            shutil.rmtree(f"out/step{{at - 1}}")
            os.rename(f"moved{{at - 1}}", f"moved{{at}}")
        with open(f"moved{{at}}", "a") as file:
            print(at, file=file)

    try:
        fit(step, folder="out/guardtrain", {endings})
    finally:
        print("closed", file=log, flush=True)
"""


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--dirpath", "out/guardtrain")])
def test_files_of_all_kinds_end_as_without_restarts(flags):
    done = run_script(ALL_KINDS_OF_FILES.format(endings="stops=(1, 4), kills=(2, 5)"), *flags)
    assert done.returncode == 0 and "Restarts: 4" in done.stderr, done.stderr
    assert tree() == {
        **dict.fromkeys(["out", "out/empty", "out/guardtrain", "out/step5", "once", "once/latest"]),
        "out/config": "lr",
        "once/exclusive": "x",
        "ledger": "started\n",
        "out/log": f"head\n{SIX_LINES}closed\n",
        "rows": SIX_LINES,
        "history": "[0, 1, 2, 3, 4, 5]",
        "out/step5/best": "5",
        "moved5": SIX_LINES,
    }


def test_names_from_the_clock_lead_to_the_first_attempts_folder_and_file():
    done = run_script("""
        if not os.path.exists("data"):
            os.mkdir("data")
        folder = Path(f"outputs/day{ATTEMPT // 2}/{'abc'[ATTEMPT]}")
        folder.mkdir(parents=True)
        log = open(f"log-{ATTEMPT}", "w")
        os.chdir(folder)
        rows = open("rows", "a")
        fit(lambda at: [print(at, file=file) for file in (log, rows)])
    """)
    assert done.returncode == 0, done.stderr
    folders = ["data", "outputs", "outputs/day0", "outputs/day0/a", "outputs/day0/a/guardtrain"]
    assert tree() == {**dict.fromkeys(folders), "outputs/day0/a/rows": SIX_LINES, "log-0": SIX_LINES}


def test_a_folder_that_is_named_by_the_time_can_be_renamed_at_the_end():
    done = run_script("""
        os.mkdir(folder := f"run{ATTEMPT}")
        rows = open(f"{folder}/rows", "w")
        fit(lambda at: print(at, file=rows))
        os.rename(folder, "done")
    """)
    assert done.returncode == 0 and tree() == {"guardtrain": None, "done": None, "done/rows": SIX_LINES}


def test_the_files_are_put_back_if_the_restart_ends_before_its_fit():
    done = run_script("""
        log = open("log", "w")
        if ATTEMPT:
            os.remove("best")
            sys.exit("the folder is not empty")
        Path("best").write_text("weights")
        fit(lambda at: print(at, file=log))
    """)
    assert done.returncode == 70 and "before it was back in its fit" in done.stderr
    assert (Path("log").read_text(), Path("best").read_text()) == ("0\n1\n", "weights")


@pytest.mark.parametrize(
    ("others", "expected"), [("", "old\nstarted\n"), ("other\n", "old\nstarted\nstarted\nother\n")]
)
def test_another_jobs_lines_in_a_shared_file_stay(others, expected):
    Path("ledger").write_text("old\n")
    done = run_script(f"""
        with open("ledger", "a") as file:
            print("started", file=file)
        if ATTEMPT:
            os.system({f"printf '{others}' >> ledger"!r})
        fit(stops=(2,))
    """)
    assert done.returncode == 0 and Path("ledger").read_text() == expected


def test_a_later_run_under_the_name_gets_the_seed_and_the_journal_and_a_new_job_does_not():
    script = """
        import random
        print(random.random(), hash("text"))
        log = open("log", "w")
        os.makedirs(f"runs/{time.time_ns()}")
        fit(lambda at: print(at, file=log, flush=True), stops=(), kills=(3,), folder="elsewhere")
    """
    runs = [run_script(script, "--name=job", "--max-restarts=0") for _ in range(2)]
    assert [done.returncode for done in runs] == [75, 0] and runs[0].stdout == runs[1].stdout
    assert Path("log").read_text() == SIX_LINES and len(os.listdir("runs")) == 1 and not os.path.exists("guardtrain")
    assert run_script(script, "--name=job", "--max-restarts=0").stdout != runs[0].stdout


def test_what_was_added_while_the_job_was_not_running_is_not_cut():
    script = """
        rows = open("rows", "a")
        fit(lambda at: print(at, file=rows), stops=(3,))
    """
    run_script(script, "--name=job", "--max-restarts=0")
    with open("rows", "a") as rows:
        print("other", file=rows)
    os.utime("rows", (time.time() + 60,) * 2)
    assert run_script(script, "--name=job").returncode == 0
    assert Path("rows").read_text().split() == ["0", "1", "2", "other", "3", "4", "5"]


TWO_FITS = """
    log = open("log", "w")
    def step(at):
        print(at, file=log)
        Path({best}).write_text(f"{{number}} {{at}}")
    for number in range(2):
        fit(step, steps=3, stops=(1, 2) if number else (), number=number)
        print(Path({best}).read_text())
"""


def test_a_finished_fit_is_passed_with_its_files():
    done = run_script(TWO_FITS.format(best='f"best{number}"'))
    assert done.returncode == 0 and done.stdout == "0 2\n" * 3 + "1 2\n" and Path("log").read_text() == "0\n1\n2\n" * 2


def test_a_finished_fits_file_that_a_later_fit_has_overwritten_is_not_read():
    done = run_script(TWO_FITS.format(best='"best"'))
    assert (done.returncode, done.stdout) == (70, "0 2\n") and "reads best after a fit that had finished" in done.stderr
    assert Path("log").read_text() == "0\n1\n2\n0\n"


def test_what_follows_the_last_fit_is_done_once_if_the_job_is_carried_on_from_there():
    script = """
        fit(stops=())
        print("scored", file=open("scores", "a"), flush=True)
        sys.exit(int(os.environ["STATUS"]))
    """
    runs = [run_script(script, "--name=job", env=os.environ | {"STATUS": status}) for status in ("143", "0")]
    assert [done.returncode for done in runs] == [143, 0] and Path("scores").read_text() == "scored\n"


def test_an_earlier_script_without_a_fit_is_repeated_without_a_trace():
    python = sys.executable
    prepare = f"""{python} -c "print('prepared', file=open('ledger', 'a'))" """
    done = run_script("fit()", command=["sh", "-c", f"{prepare} && {python} train.py"])
    assert done.returncode == 0 and Path("ledger").read_text() == "prepared\n"
