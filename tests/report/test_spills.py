"""The report and the Memory tab on made-up jobs that spill."""

from dataclasses import asdict, replace

import pytest

from guardtrain.common.cards import Card
from guardtrain.engine import text_tab
from guardtrain.log.format.curves import SPILLED
from guardtrain.log.format.series import VALIDATING
from guardtrain.log.write.layout import layout_to_write
from guardtrain.log.write.run_log import RunLog
from tests.log.support import HERE, LIMIT, USED, logged, read_summary, report, report_json, write_run
from tests.report.tab.support import lines_of, view_of

GONE = asdict(replace(HERE, started=HERE.started - 100))  # an earlier process with this id
BASE = 500.0
RATE = 8.0
TOOTH = 50  # steps between two spills
ON_DISK = "on disk, not in memory"


def in_memory(step):
    return RATE * (step % TOOTH)


def on_disk(step):
    return RATE * step - in_memory(step)


def spilled_curve(step):
    return {SPILLED: on_disk(step)} if step >= TOOTH else {}


def start(folder, stage="fit"):
    log = RunLog(folder, "" if stage == "fit" else f"{stage}/")
    log.add_record(0, "start", job="a", stage=stage, resumed=False, author=GONE)
    return log


def write_spilling(folder, steps=1275, *, ended="finished", stage="fit", weighed_at=(20, 45, 400, 730), rows_rate=0.0):
    """`model.kept` is spilled at the end of each tooth, and `model.rows` never."""
    log = start(folder, stage)
    for step in range(steps):
        used = BASE + in_memory(step) + rows_rate * step
        log.add_step(step, {USED: used}, lambda step=step: {LIMIT: 1000.0} | spilled_curve(step))
        if step == TOOTH:
            text_tab.add_event(log, logged("spill", step, Card.of("400 MiB was moved to disk.", [("To", "/tmp")])))
        if step in weighed_at:
            holders = {"model.kept": (in_memory(step), RATE), "model.rows": (rows_rate * step, rows_rate)}
            log.add_to_series(
                step, "contents", device="host", parts={"process": used, "parameters": 90}, holders=holders
            )
    if ended:
        log.add_record(steps - 1, "end", ended=ended, error=None)
    log.close()


def test_the_report_says_the_most_that_was_spilled_and_counts_it_as_growth_but_not_as_a_peak():
    write_spilling("log")
    assert "Spilled:  up to 9.77 GiB was on disk, not in memory" in report("log")[1]
    told = report_json("log")
    assert (told["most_spilled_mib"], told["curves"][USED]["peak"]) == (10_000, 892)
    assert told["verdict"].endswith("did not fit in RAM, and was spilled to disk.")
    cells = view_of("log")["cells"]
    assert cells["Peak"] == "892 MiB" and cells["Growth"].startswith("+7.9")


def test_a_job_that_never_spilled_shows_nothing_of_it():
    write_run("log")
    assert "most_spilled_mib" not in report_json("log")
    assert "pilled" not in report("log")[1] + str(view_of("log")["charts"])
    assert b"spilled" not in layout_to_write("new", [USED], is_first=True)
    assert SPILLED.encode() in layout_to_write("new", [USED, SPILLED], is_first=True)


@pytest.mark.parametrize("steps", [300, 301, 302, 325])
def test_growth_before_a_kill_is_seen_anywhere_in_a_tooth(steps):
    write_spilling("log", steps, ended=None)
    verdict = report_json("log")["verdict"]
    assert "Its host memory grew 8.00 MiB a step" in verdict and "GiB more on disk" in verdict


def test_a_kill_in_a_validation_that_spills_has_its_rate_and_its_layer():
    log = start("log")
    for step in range(30):
        log.add_step(step, {USED: BASE}, dict)
    log.enter(VALIDATING, validates_after=29)
    for batch in range(210):
        log.add_validation_batch({USED: BASE + in_memory(batch)} | spilled_curve(batch))
        log.add_changed(29, spilled_curve(batch))
    log.close()
    verdict = report_json("log")["verdict"]
    assert verdict.endswith("grew 8.00 MiB a batch and had reached 572 MiB, with 1.56 GiB more on disk.")
    layer = lines_of(view_of("log"), "host spilled validation")[ON_DISK]
    assert (layer[0], layer[209]) == (0, 1600)


@pytest.mark.parametrize(("weighed_at", "rows_rate"), [((20, 45, 400, 730), 0.05), ((49, 99), 0.05), ((50,), 0.0)])
def test_the_stack_has_only_what_is_in_memory_however_seldom_it_is_weighed(weighed_at, rows_rate):
    write_spilling("log", 900, weighed_at=weighed_at, rows_rate=rows_rate)
    layers = lines_of(view_of("log"), "host stack")
    for step in range(900):
        truth = {"parameters": 90, "the rest": 410, "model.kept": in_memory(step), "model.rows": rows_rate * step}
        if step > weighed_at[0]:
            known = {name: layers[name][step] for name in truth if name in layers}
            unknown = layers["not known"][step] if "not known" in layers else 0
            assert unknown < 100 and known == pytest.approx({name: truth[name] for name in known}, abs=50 + unknown)


def test_the_spilled_layer_starts_at_nothing_and_does_not_outlast_a_restart():
    write_spilling("logs/version_0", 130, ended="stopped")
    write_run("logs/version_1", steps=range(120, 200), resumed=True)
    view = view_of("logs")
    assert [chart["key"] for chart in view["charts"]] == ["host", "host stack", "host spilled"]
    assert lines_of(view, "host spilled") == {ON_DISK: {0: 0, 50: 400, 100: 800, 119: 800, 120: 0, 199: 0}}
    assert [(mark["kind"], mark["x"]) for mark in view["charts"][0]["marks"]] == [("spill", 50)]


def test_a_prediction_after_a_fit_has_a_layer_of_its_own():
    write_run("log")
    write_spilling("log", 130, stage="predict")
    assert lines_of(view_of("log"), "host spilled predict 0")[ON_DISK][129] == 800
    assert report_json("log")["most_spilled_mib"] == 800 and report("log")[1].count("Spilled:") == 1


def test_a_small_spill_on_top_of_a_large_one_is_logged_and_so_is_the_fall_to_nothing():
    log = start("log")
    sizes = [100_000.0, 100_100.0, 0.0]
    for step, size in enumerate(sizes):
        log.add_changed(step, {SPILLED: size})
    log.close()
    assert read_summary("log").curves(SPILLED)[0].points == list(enumerate(sizes))
