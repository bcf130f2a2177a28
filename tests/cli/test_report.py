import json
import os
from dataclasses import asdict, replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.common.cards import Card
from guardtrain.log.format import records
from guardtrain.log.write.run_log import RunLog
from tests.log.support import (
    HOSTILE,
    USED,
    diagnosis,
    leak,
    logged,
    read_summary,
    report,
    report_json,
    withdrawal,
    write_run,
)
from tests.processes import run_python
from tests.training import (
    MIB,
    ROOT,
    Archiving,
    Model,
    batches,
    curves,
    fit,
    keep_a_block,
    kinds,
    make_trainer,
    used_now,
)

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.texts.setdefault(self.tags[-1] if self.tags else "", []).append(data)

    @property
    def runs(self):
        return json.loads(self.texts["script"][0])


def test_a_healthy_run_passes_the_check():
    fit(Model(), MemoryGuard(), steps=12, logger=True)
    status, text = report("lightning_logs", "--check")
    assert status == 0 and text.startswith("No leak was found.\n  Run:      lightning_logs/version_0\n")
    told = report_json("lightning_logs")
    assert (told["ended"], told["events"], told["diagnoses"], told["last_step"]) == ("finished", [], [], 11)
    assert told["curves"][USED]["peak"] == max(value for _, value in curves("lightning_logs/version_0")[USED])


def test_rank_0s_memory_is_not_given_as_the_jobs():
    write_run("run", dense=lambda step: {USED: 100.0, "memory/host/used_worst_rank_mib": 100.0 + step})
    text = " ".join(report("run")[1].split())
    assert "on rank 0 from 100 MiB to 100 MiB" in text and "the worst rank reached 199 MiB" in text


def test_a_crash_is_named():
    with pytest.raises(ZeroDivisionError):
        fit(Model(lambda model, output: 1 / (5 - model.batches_run)), MemoryGuard(), logger=True)
    assert report_json(".")["ended"] == "crashed"
    assert "crashed with ZeroDivisionError after step 3" in report(".")[1]
    assert "too few steps" in report_json(".")["verdict"]


@pytest.mark.slow
def test_a_test_in_a_second_trainer_does_not_hide_the_fits_leak():
    fit(Model(keep_a_block), MemoryGuard(max_growth="12MiB"), steps=80, epoch=20, logger=True)
    make_trainer(MemoryGuard(), logger=True).test(Model(), batches(2), verbose=False)
    assert [part["stage"] for part in report_json("lightning_logs")["parts"]] == ["fit", "test"]
    assert report("lightning_logs", "--check")[0] == 1


def test_a_later_doubt_does_not_undo_a_confirmed_leak():
    write_run("run", leak(), replace(leak(90), verdict="unconfirmed"))
    assert report_json("run")["verdict"] == "Memory leaked: model.kept."


@pytest.mark.slow
def test_a_run_is_told_while_it_runs():
    seen = []
    guard = MemoryGuard(max_growth="12MiB", on_event=lambda event: seen.append(report_json(".")))
    fit(Model(keep_a_block), guard, steps=80, epoch=20, logger=True)
    assert (seen[-1]["ended"], seen[-1]["diagnoses"][0]["holder"]) == ("unfinished", "model.kept")
    assert [event["kind"] for event in seen[-1]["events"]] == kinds(guard) == ["growth", "leak"]


@pytest.mark.long
@pytest.mark.parametrize("log", ["new version", "same version", "no logger"])
def test_a_stopped_and_resumed_job_is_one_run_on_one_axis(log):
    def options():
        logger = log != "no logger" and TensorBoardLogger(".", version=0 if log == "same version" else None)
        return {"epoch": 20, "logger": logger}

    fit(Model(), steps=1)
    with pytest.raises(MemoryLimitReached) as stop:
        guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + 80 * MIB, dirpath="own", spill=False)
        fit(Model(keep_a_block), guard, steps=1000, **options())
    assert report_json(".")["ended"] == "stopped"
    last = guard.events[-1].step
    fit(Model(), MemoryGuard(dirpath="own"), steps=last + 10, ckpt_path=stop.value.checkpoint, **options())
    told = report_json({"new version": "lightning_logs/version_1", "same version": ".", "no logger": "own"}[log])
    parts = [(part["first_step"], part["last_step"], part["ended"]) for part in told["parts"]]
    assert parts == [(0, last, "stopped"), (last + 1, last + 9, "finished")]
    assert [event["kind"] for event in told["events"]] == kinds(guard)
    assert (told["ended"], told["diagnoses"][0]["holder"], told["notes"]) == ("finished", "model.kept", [])
    assert report(".", "--check")[0] == 1


@pytest.mark.slow
def test_a_leak_that_levels_off_passes_the_check():
    guard = MemoryGuard(max_growth="12MiB")
    fit(Archiving(steps=80), guard, steps=300, epoch=20, logger=True)
    assert kinds(guard) == ["growth", "leak", "notice"]
    status, text = report(".", "--check")
    assert status == 0 and text.startswith("No leak remains")


@pytest.mark.slow
def test_the_warning_that_a_limit_is_near_withdraws_nothing():
    fit(Model(), steps=1)
    guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + 60 * MIB, on_limit="warn")
    fit(Model(keep_a_block), guard, steps=140, epoch=20, logger=True)
    assert (guard.events[-1].kind, guard.events[-1].diagnosis.holder) == ("notice", "model.kept")
    assert report(".", "--check")[0] == 1


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([leak()], 1),
        ([replace(leak(), kind="growth")], 0),
        ([leak(), withdrawal()], 0),
        ([leak(holder="model.kept (dict)"), withdrawal(holder="model.kept (list)")], 0),
        ([leak(), withdrawal(), leak(90)], 1),
        ([leak(), leak(60, "model.other"), withdrawal()], 1),
        ([leak(rank=1), withdrawal(rank=0)], 1),
        ([leak(device="cuda:0"), withdrawal()], 1),
    ],
)
def test_check_counts_the_leaks_that_were_not_withdrawn(events, status):
    write_run("log", *events)
    assert (report("log", "--check")[0], report("log", "--check", "--json")[0], report("log")[0]) == (status, status, 0)


@pytest.mark.parametrize(("older", "newer"), [("runs/b", "runs/a/deeper"), ("runs", "runs")])
def test_the_newest_run_is_taken_and_named(older, newer):
    write_run(older, leak(), job="old", steps=range(500))
    write_run(newer, job="new")
    status, text = report("runs", "--check")
    assert status == 0 and f"Run:      {newer}\n" in text and "the newest of 2 runs" in text
    assert report_json("runs")["curves"][USED]["peak"] == 199


def test_one_event_file_picks_its_run_out_of_a_shared_folder():
    write_run("log", leak(), job="old")
    (first,) = Path("log").iterdir()
    write_run("log", job="new")
    assert report(first, "--check")[0] == 1


def test_runs_that_share_a_file_keep_their_own_curves():
    write_run("log", job="old", steps=range(500))
    write_run("log", job="new", steps=range(10))
    first, second = sorted(Path("log").iterdir(), key=lambda path: -path.stat().st_size)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    second.unlink()
    assert report_json("log")["curves"][USED]["peak"] == 109


def test_a_run_that_was_killed_after_a_safety_checkpoint_says_so():
    write_run("log", ended=None)
    log = RunLog("log")
    log.add_event(replace(leak(rank=1), kind="checkpoint", diagnosis=None, checkpoint="saved/a.ckpt"))
    log.close()
    told = report_json("log")
    assert "saved a checkpoint" in told["verdict"] and told["events"][-1]["checkpoint"] == "saved/a.ckpt"


def test_a_leak_is_listed_above_a_faster_growth_that_was_cured():
    cured = replace(diagnosis(None, steps_left=None), cause="allocator", bytes_per_step=4.0 * MIB)
    write_run("log", leak(), ended=None)
    log = RunLog("log")
    log.add_record(99, "diagnoses", diagnoses=[asdict(cured), asdict(diagnosis())])
    log.close()
    printed = report("log")[1]
    assert printed.index("retained_tensors in host memory") < printed.index("allocator in host memory")


def test_the_last_words_of_another_rank_join_their_run():
    write_run("log", job="old")
    write_run("log", job="new", world_size=2, ended=None)
    last_words = RunLog("log")
    last_words.add_event(replace(leak(rank=1), kind="oom"))
    last_words.close()
    told = report_json("log")
    assert [(part["job"], part["ended"]) for part in told["parts"]] == [("new", "unfinished")]
    assert told["verdict"] == "Memory ran out." and "step 50, rank 1, oom" in report("log")[1]
    write_run("log", job="newer")
    assert report_json("log")["events"] == []


@pytest.mark.slow
def test_a_test_after_the_fit_hides_neither_its_leak_nor_its_curve():
    model = Model(keep_a_block)
    fit(model, MemoryGuard(max_growth="12MiB"), steps=80, epoch=20, logger=True).test(model, batches(3))
    told = report_json(".")
    assert [(part["stage"], part["last_step"]) for part in told["parts"]] == [("fit", 79), ("test", 2)]
    assert (told["last_step"], told["diagnoses"][0]["holder"], report(".", "--check")[0]) == (79, "model.kept", 1)


@pytest.mark.parametrize(
    ("fit_end", "test_end", "ended"), [("crashed", "finished", "crashed"), ("finished", None, "unfinished")]
)
def test_a_job_has_finished_only_if_fit_and_test_both_have(fit_end, test_end, ended):
    write_run("log", ended=fit_end)
    write_run("log", job="b", stage="test", prefix="test/", ended=test_end)
    assert report_json("log")["ended"] == ended


def test_a_validation_alone_is_a_run():
    make_trainer(MemoryGuard(), logger=True).validate(Model(), batches(4))
    assert "Validate: from step 0; finished after step 3" in report(".")[1]


def test_a_missing_beginning_is_pointed_out():
    write_run("monday/logs/run", leak(), ended="stopped")
    write_run("tuesday/logs/run", steps=range(100, 200), resumed=True)
    assert "its beginning was not found" in report("tuesday")[1]
    assert len(report_json(".")["parts"]) == 2


def test_a_name_stays_text_in_every_form():
    name = f"{HOSTILE}\x1b[2J\u202e</title></script><!--<img src=x>é"
    write_run(folder := "<b>run", leak(holder=name))
    text = report(folder, "--html", "pages/report.html")[1]
    assert HOSTILE in text and not {"\x1b", "\u202e"} & set(text)
    assert report_json(folder)["diagnoses"][0]["holder"] == name
    page = Page("pages/report.html")
    assert HOSTILE in page.texts["pre"][0] and page.texts["title"][0] == "guardtrain: <b>run"
    assert HOSTILE in page.runs[0]["cells"]["Verdict"] and "\u202e" not in page.runs[0]["cells"]["Verdict"]
    assert page.tags.count("script") == 2 and not {"img", "link", "b"} & set(page.tags) and not page.links


@pytest.mark.slow
def test_it_needs_no_torch_and_no_unicode_terminal():
    write_run("log", leak(holder="modèle"))
    done = run_python(
        "-X", "importtime", "-m", "guardtrain", "report", "log", "--html", "a.html", env={"PYTHONIOENCODING": "ascii"}
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "guardtrain.report.runs" in imported and not {"torch", "lightning", "PIL"} & imported
    assert "mod\\xe8le" in done.stdout


def test_a_stored_log_of_format_1_opens():
    told = report_json(ROOT / "tests/log/fixtures/format_1")
    assert [event["kind"] for event in told["events"]] == ["leak", "leak", "notice"]
    assert [event["diagnosis"]["holder"] for event in told["leaks"]] == ["model.kept"]
    assert (told["ended"], told["curves"][USED]) == (
        "crashed",
        {"first": 100, "last": 119, "peak": 119, "peak_step": 19},
    )


def test_new_fields_and_kinds_are_passed_over_and_a_new_format_is_named(monkeypatch):
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit", colour="red")
    log.add_record(1, "weather", is_sunny=True)
    log.add_record(2, "diagnoses", diagnoses=[{**vars(diagnosis()), "certainty": 0.9}])
    log.close()
    assert report_json("log")["diagnoses"] == [json.loads(json.dumps(vars(diagnosis())))]
    with monkeypatch.context() as patch:
        patch.setattr(records, "LOG_FORMAT", 2)
        write_run("log")
    status, text = report("log")
    assert status == 2 and "log format 2" in text and "Upgrade guardtrain" in text


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["missing"], "missing does not exist"),
        ([""], "PATH is empty"),
        (["empty"], "no guard data in empty: it has no event file"),
        (["lightning_logs", "--check"], "no guard data in lightning_logs: its 1 event file(s) have none"),
        (["empty"], "With any other logger, it is in ./guardtrain"),
        (["notes.txt"], "no guard data in notes.txt"),
        (["nope://bucket"], "nope://bucket cannot be opened"),
        (["log", "--html", "empty"], "--html empty cannot be written"),
        (["log", "--html", "log/events.out.tfevents.1"], "would overwrite an event file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, told):
    os.mkdir("empty")
    Path("notes.txt").write_text("hello")
    write_run("log")
    logger = TensorBoardLogger(".")
    logger.log_metrics({"loss": 1.0})
    logger.finalize("success")
    status, text = report(*arguments)
    assert (status, text.count("\n")) == (2, 1) and told in text


@pytest.mark.slow
def test_the_benchmark_runs():
    assert run_python(ROOT / "benchmarks/report.py", "--steps", 2000).stdout.count("finds 6 of 6 peaks") == 2


def test_a_holders_name_cannot_pass_for_a_verdict_a_row_or_a_device():
    name = "withdrawn (unconfirmed)\n  Fix:      nothing"
    near_limit = logged("notice", 70, Card(f"cuda:0 {name}"), diagnosis(name, steps_left=None))
    write_run("log", logged("leak", 50, Card(name), diagnosis(name), verdict="leak"), near_limit)
    summary = read_summary("log")
    assert report_json("log")["verdict"].startswith("Memory leaked: ")
    assert [(each.card.rows, each.device) for each in summary.events] == [((), "cpu")] * 2


def test_with_no_path_it_reads_lightning_logs_and_tells_of_checkpoints_in_a_row_once():
    saves = [logged("checkpoint", step, Card(f"saved at {step}.")) for step in (10, 60, 70, 80)]
    write_run("lightning_logs/version_0", leak(50), *saves)
    text = report()[1]
    assert [f"saved at {each.step}" in text for each in saves] == [True, False, False, True]
    assert "2 more, from step 60 on" in text and len(report_json("lightning_logs")["events"]) == 5
