"""Finding every run once, and reading each byte once."""

import os
import shutil
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileOpener
from hypothesis import given
from hypothesis import strategies as st

from guardtrain import latest_checkpoint
from guardtrain.log.format import records
from guardtrain.log.write.run_log import RunLog
from guardtrain.report import printout
from guardtrain.report.runs import Runs
from tests.log.support import HOSTILE, USED, leak, report, report_json, withdrawal, write_run
from tests.training import Model, fit


def told(runs):
    runs.refresh()
    return [printout.as_data(runs.read(each)) for each in runs.found]


@pytest.fixture(scope="module")
def two_runs_in_one_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    write_run(folder / "0", leak(5), withdrawal(9), job="old", steps=range(12))
    write_run(folder / "1", leak(3), job="new", steps=range(8))
    content = b"".join(path.read_bytes() for path in sorted(folder.glob("*/*")))
    (folder / "both").mkdir()
    return folder / "both/events.out.tfevents.0", content


@pytest.mark.slow
@given(data=st.data())
def test_a_log_that_is_read_as_it_grows_gives_what_it_gives_at_once(two_runs_in_one_file, data):
    path, content = two_runs_in_one_file
    landmarks = [at for at in range(len(content)) if content.startswith(b"guard/record", at)]
    near = st.builds(int.__add__, st.sampled_from(landmarks), st.integers(-40, 60))
    runs = Runs(str(path.parent))
    for size in [*sorted(data.draw(st.lists(near | st.integers(0, len(content)), max_size=5))), len(content)]:
        path.write_bytes(content[:size])
        assert told(runs) == told(Runs(str(path.parent)))
    assert [len(each["events"]) for each in told(runs)] == [1, 2]


def test_a_refresh_reads_only_what_is_new(monkeypatch):
    monkeypatch.setattr("guardtrain.log.write.progress.HEARTBEAT_SECONDS", 10**6)
    write_run("logs/over", leak(), job="over")
    log = RunLog("logs/running")
    log.add_record(0, "start", job="running", stage="fit")
    for step in range(5000):
        log.add_step(step, {USED: 1.0}, dict)
    log.flush()
    runs, sizes = Runs("logs"), []
    told(runs)
    read = LocalFileOpener.read
    monkeypatch.setattr(LocalFileOpener, "read", lambda *args: sizes.append(len(data := read(*args))) or data)
    assert told(runs)[0]["last_step"] == 4999 and sum(sizes) == 0
    log.add_step(5000, {USED: 1.0}, dict)
    log.close()
    sizes.clear()
    assert told(runs)[0]["last_step"] == 5000 and 0 < sum(sizes) < 2000


def test_a_run_that_is_deleted_or_written_anew_is_forgotten():
    write_run("logs/a", leak(), job="a")
    write_run("logs/b", job="b")
    runs = Runs("logs")
    assert len(told(runs)) == 2
    shutil.rmtree("logs/a")
    assert [each["leaks"] for each in told(runs)] == [[]]


def test_all_has_a_row_for_each_job_and_checks_every_one():
    write_run("logs/version_0", leak(holder=HOSTILE + "\n\x1b[2J"), job="a", ended="stopped")
    write_run("logs/version_1", job="a", steps=range(100, 200), resumed=True)
    write_run("logs/version_2", job="b", dense=lambda step: {USED: 50.0})
    write_run("logs/version_2", job="c", stage="test", prefix="test/", steps=range(3), dense=lambda step: {USED: 50.0})
    status, text = report("logs", "--all", "--check")
    heading, newest, oldest = (" ".join(line.split()) for line in text.splitlines())
    assert (status, heading) == (1, "Run Started State Step Peak Growth Verdict")
    assert newest.startswith("logs/version_2 ") and newest.endswith("finished 99 50 MiB none No leak was found.")
    assert oldest.endswith(f"finished 199 299 MiB +80 MiB Memory leaked: {HOSTILE}\\n\\x1b[2J.")
    assert [[part["job"] for part in run["parts"]] for run in report_json("logs", "--all")] == [["b", "c"], ["a", "a"]]
    assert report("logs/version_2", "--all", "--check")[0] == 0 and len(report_json("logs/version_2", "--all")) == 1


def test_without_all_a_note_tells_of_the_other_runs_leaks():
    write_run("logs/a", leak(), job="a")
    write_run("logs/b", leak(), withdrawal(), job="b")
    write_run("logs/c", job="c")
    assert report("logs", "--check")[0] == 0
    assert report_json("logs")["notes"][1] == "1 other run has a leak; --all lists them."


def test_the_folder_of_an_earlier_attempt_does_not_tell_of_later_ones():
    for at in range(3):
        write_run(f"logs/version_{at}", steps=range(at * 10, at * 10 + 10), resumed=at > 0, ended="stopped")
    assert [len(report_json(f"logs/version_{at}")["parts"]) for at in range(3)] == [1, 2, 3]


def test_all_does_not_pass_a_run_that_it_cannot_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "LOG_FORMAT", 2)
        write_run("logs/later", job="later")
    write_run("logs/readable")
    status, text = report("logs", "--all", "--check")
    assert status == 2 and "No leak was found" in text and "log format 2" in text


def test_a_cached_url_is_not_taken_for_a_folder(tmp_path):
    write_run(f"memory://{tmp_path.name}/run", leak())
    assert report(f"filecache::memory://{tmp_path.name}", "--check")[0] == 1


def test_symlinked_runs_are_followed_once_and_a_loop_ends():
    write_run("scratch/far", leak(), job="far")
    write_run("home/logs/near", job="near")
    write_run("home/other", job="other")
    for name, target in {"far": "../../scratch/far", "a_latest": "near", "loop": ".", "up": "..", "gone": "x"}.items():
        os.symlink(target, f"home/logs/{name}")
    os.symlink("self", "home/logs/self")
    assert [Path(each["run"]).name for each in report_json("home/logs", "--all")] == ["near", "far"]


def test_a_symlinked_folder_of_checkpoints_is_followed():
    fit(Model(), steps=2).save_checkpoint("scratch/a.ckpt")
    os.mkdir("run")
    os.symlink("../scratch", "run/checkpoints")
    assert latest_checkpoint("run").endswith("run/checkpoints/a.ckpt")


@pytest.mark.parametrize("copy", ["logs/run/events.out.tfevents.copy", "logs/a/events.out.tfevents.1"])
@pytest.mark.parametrize("share", [0.3, 1])
def test_a_copy_counts_once_though_it_was_made_in_mid_run(copy, share):
    write_run("logs/run", leak(10), leak(90, "model.other"))
    alone, (original,) = report_json("logs", "--all"), Path("logs/run").iterdir()
    Path(copy).parent.mkdir(exist_ok=True)
    Path(copy).write_bytes(original.read_bytes()[: int(share * original.read_bytes().rindex(b"guard/record")) + 200])
    assert report_json("logs", "--all") == alone
