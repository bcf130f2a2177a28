"""What the page is given to draw."""

from dataclasses import replace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from guardtrain import MemoryGuard
from guardtrain.common.cards import Card
from guardtrain.log.write.run_log import RunLog
from guardtrain.report.tab.catalogue import Catalogue
from tests.log.support import GONE, USED, leak, logged, report, report_json, start_log, write_run
from tests.released.write_stored import STORED
from tests.report.tab.support import chart_of, lines_of, view_of
from tests.training import MIB, Model, fit, keep_a_block, leaking_backend, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


@pytest.mark.slow
@pytest.mark.traced
def test_a_fit_has_its_epochs_validations_card_and_limit_and_at_its_end_no_forecast():
    guard = MemoryGuard(max_growth="12MiB", host_limit=(limit := used_now() // MIB + 500) * MIB)
    fit(Model(keep_a_block), guard, steps=80, epoch=20, validation=3, logger=True)
    view = view_of(".")
    assert view["background"] == {
        "epochs": [19, 39, 59, 79],
        "validations": [0, 19, 39, 59, 79],
        "restarts": [],
        "rungs": [],
        "end": 79,
    }
    (card,) = [each for each in view["events"] if each["stands"]]
    assert {name: value for name, value, _ in card["rows"]}["Made at"].endswith("model.kept.append(block(0.5))")
    assert set(lines_of(view, "host")["limit"].values()) == {limit}
    assert list(lines_of(view, "host validation")["used"]) == list(range(2 + 4 * 3))
    assert (view["charts"][0]["forecast"], view["outlook"]) == (None, None) and "Outlook" not in str(view["events"])
    assert view["present"] == "The fit finished after step 79."


@pytest.mark.slow
def test_the_users_own_compilation_has_words_on_its_band_and_its_cards():
    model, guard = Model(), MemoryGuard(fallback="eager", max_growth="16MiB")
    model.net = torch.compile(model.net, backend=leaking_backend())
    fit(model, guard, steps=120, logger=True)
    (fallback,) = [each.message for each in guard.events if each.kind == "fallback"]
    assert "on your torch.compile settings. The job tries 'eager'" in fallback
    assert [band["label"] for band in view_of(".")["background"]["rungs"]] == ["your torch.compile settings", "eager"]


@pytest.mark.slow
def test_the_rungs_are_a_band_and_a_cured_leak_has_no_forecast():
    guard = MemoryGuard(compile={"backend": leaking_backend()}, fallback="eager", max_growth="16MiB")
    fit(Model(), guard, steps=120, logger=True)
    (fallback,) = [each.step for each in guard.events if each.kind == "fallback"]
    view = view_of(".")
    bands = [(band["first"], band["last"], band["label"]) for band in view["background"]["rungs"]]
    assert bands == [(0, fallback, "leaky"), (fallback, 119, "eager")]
    assert view["cells"]["Verdict"] == "Memory leaked: compiled code (ended by a fallback)."
    assert view["charts"][0]["forecast"] is None


def test_restarts_are_one_job_whose_peaks_all_stay():
    write_run("logs/version_0", leak(), ended=None)
    write_run("logs/version_1", steps=range(80, 150), resumed=True, dense=lambda step: {USED: 50.0})
    view = view_of("logs")
    used = view["charts"][0]["lines"][0]
    assert [piece["y"] for piece in used["pieces"]] == [[100.0 + step for step in range(100)], [50.0] * 70]
    assert [(mark["kind"], mark["x"], mark["y"]) for mark in view["charts"][0]["marks"]] == [
        ("leak", 50, 150),
        ("death", 99, 199),
    ]
    assert (view["cells"]["Run"], view["background"]["restarts"]) == ("version_1", [80])
    assert list(lines_of(view, "host stack")["not known"]) == list(range(150))


def test_no_peak_is_lost_and_a_zoom_has_every_point():
    peaks = {step: 900.0 + step % 7 for step in range(7, 9000, 331)}
    write_run("log", steps=range(9000), dense=lambda step: {USED: peaks.get(step, 100.0)})
    whole, zoomed = (lines_of(view_of("log", window), "host")["used"] for window in (None, (4000, 5000)))
    assert peaks.items() <= whole.items() and len(whole) < 2100 and set(range(4000, 5000)) <= set(zoomed)


@pytest.mark.parametrize("first", [0, 50_000], ids=["each step is logged", "the log is thinned"])
def test_a_peak_of_one_step_is_one_step_wide(first):
    def used(step):
        return {USED: 900.0 if step == first + 4321 else 100.0 + step % 3 / 10}

    write_run("log", steps=range(first, first + 9000), dense=used)
    drawn = lines_of(view_of("log"), "host")["used"]
    assert [round(drawn[first + step]) for step in (4320, 4321, 4322)] == [100, 900, 100]


def test_a_job_that_is_killed_in_validation_has_its_marks_layers_and_growth_there():
    log = start_log("log", author=GONE)
    for step in range(30):
        log.add_step(step, {USED: 300.0}, dict)
    log.add_to_series(29, "contents", device="host", parts={"process": 300, "parameters": 50}, holders={})
    log.enter("validation", validates_after=29)
    for batch in range(40):
        log.add_validation_batch({USED: 300.0 + 10 * batch})
        if batch == 25:
            log.add_event(replace(logged("checkpoint", 29, Card("saved.")), batch=log.validation_batch))
    log.close()
    view = view_of("log")
    keys = ("host", "host validation")
    marks = {key: [(mark["kind"], mark["x"], mark["y"]) for mark in chart_of(view, key)["marks"]] for key in keys}
    assert marks["host"] == [("checkpoint", 29, 550), ("death", 29, 690)]
    assert marks["host validation"] == [("checkpoint", 25, 550), ("death", 39, 690)]
    assert sum(layer[30] for layer in lines_of(view, "host stack").values()) == 690
    assert view["cells"]["Growth"] == "+390 MiB" and report("log", "--check")[0] == 1


def test_a_device_has_its_own_events_and_a_stack_that_adds_up_to_what_the_process_takes():
    sizes = {"allocated": 50.0, "reserved": 80.0, "other": 500.0, "limit": 8000.0}
    dense = {USED: 9.0} | {f"memory/cuda/{name}_mib": size for name, size in sizes.items()}
    write_run("log", leak(30), leak(60, "model.outputs", device="cuda:0"), dense=lambda step: dense)
    view = view_of("log")
    assert [[mark["x"] for mark in chart_of(view, key)["marks"]] for key in ("host", "cuda")] == [[30], [60]]
    lines = lines_of(view, "cuda")
    assert (lines["limit"][99], lines["with what is outside the allocator"][99]) == (8000, 550)
    assert chart_of(view, "cuda")["lines"][-1]["label"] == "limit: 7.81 GiB"
    assert view["facts"][2][1].endswith("500 MiB more outside torch's allocator; the limit is 7.81 GiB")
    layers = {name: layer[99] for name, layer in lines_of(view, "cuda stack").items()}
    assert layers == {"not known": 50, "allocator's free space": 30, "outside the allocator": 500}


def test_a_dip_between_two_weighings_is_the_holders():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    for step in range(200):
        log.add_step(step, {USED: 300.0 + 2 * (step % 100)}, dict)
    for step in (99, 199):
        log.add_to_series(step, "contents", device="host", parts={"process": 498}, holders={"model.kept": (198, 2)})
    log.close()
    layers = lines_of(view_of("log"), "host stack")
    assert [(layers["the rest"][step], layers["model.kept"][step]) for step in (110, 150)] == [(300, 20), (300, 100)]


def test_a_holder_that_is_found_emptied_has_not_shrunk_gradually():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit")
    for step in range(101):
        log.add_step(step, {USED: 400.0 if step < 90 else 300.0}, dict)
    for step, size in ((0, 100), (100, 0)):
        log.add_to_series(step, "contents", device="host", parts={"process": 300 + size}, holders={"kept": (size, 0)})
    log.close()
    assert [lines_of(view_of("log"), "host stack")["kept"][step] for step in (50, 89, 90)] == [100, 100, 0]


def test_ranks_are_drawn_worst_first_and_the_worst_speaks_at_a_death():
    log = RunLog("log")
    log.add_record(0, "start", job="a", stage="fit", world_size=12)
    for step in range(50):
        log.add_step(step, {USED: 100.0}, dict)
        levels = [(rank, step, 94 + rank + 10 * step * (rank == 3), 1000, 0, 0) for rank in range(1, 12)]
        log.add_to_series(step, "ranks", levels=levels)
    log.add_record(49, "end", ended="crashed", error="RuntimeError")
    log.close()
    view = view_of("log")
    assert [int(name.split()[1]) for name in lines_of(view, "host ranks")] == [3, 11, 10, 9, 8, 7, 0, 6, 5, 4, 2, 1]
    assert (view["cells"]["Peak"], view["cells"]["Growth"]) == ("587 MiB (rank 3)", "+400 MiB")
    assert "host memory on rank 3 grew 10 MiB a step and had reached 587 MiB, 59% of" in view["cells"]["Verdict"]


def test_a_test_that_dies_after_the_fit_has_the_first_chart_and_the_peak():
    write_run("log", dense=lambda step: {USED: 100.0})
    write_run("log", job="b", stage="test", prefix="test/", ended="crashed")
    view = view_of("log")
    assert view["charts"][0]["title"] == "Host memory in test" and view["cells"]["Peak"] == "199 MiB"
    assert lines_of(view, "host test 0")["used"][99] == report_json("log")["curves"][f"test/{USED}"]["peak"] == 199


def test_runs_that_share_the_guards_folder_have_their_loggers_names():
    fit(Model(), MemoryGuard(), steps=2, logger=CSVLogger("csv", name="trial"))
    assert view_of(".")["cells"]["Run"] == "guardtrain (trial/0)"


def test_a_log_of_the_first_release_shows_all_that_it_has():
    view = view_of(STORED)
    assert view["cells"]["Verdict"] == "Memory leaked: model.rows (bytearray)."
    assert [each["kind"] for each in view["events"] if each["stands"]] == ["leak"] and len(view["events"]) == 7
    assert len(lines_of(view, "host")["used"]) == 303 and lines_of(view, "host")["limit"]
    assert view["background"]["rungs"][-1]["label"] == "backend 2 of the fallback list"


def test_the_table_keeps_the_curves_of_few_runs_and_reads_each_once(monkeypatch):
    for at in range(3):
        write_run(f"logs/{at}", job=str(at))
    catalogue = Catalogue({"logs": "mine"})
    catalogue.view(None, None)
    rows = catalogue.table()["runs"]
    assert [(row["cells"]["Run"], row["cells"]["Peak"]) for row in rows] == [(f"mine/{n}", "199 MiB") for n in "210"]
    (runs,) = catalogue._sources
    assert [bool(each.curves(USED)) for each in runs.found] == [True, False, False]
    assert lines_of(catalogue.view(rows[2]["id"], None), "host")["used"][99] == 199
    monkeypatch.setattr(runs, "read", None)
    assert catalogue.table()["runs"] == rows
