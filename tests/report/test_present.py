"""What the report and the tab say of a job that still runs, and of the rank that leaks."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.log.support import GONE, USED, leak, report, report_json, write_run
from tests.report.tab.made_up_jobs import write_four_ranks
from tests.report.tab.support import chart_of, lines_of, view_of
from tests.training import MIB, Model, block, fit, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


@pytest.mark.slow
def test_the_steps_left_count_down_as_the_job_runs_and_end_with_it():
    def each_step(model, output):
        model.kept.append(block(1))
        if model.batches_run % 50 == 0:
            guard._session._events.log.flush()
            views[model.batches_run] = view_of(".")
            mib_left[model.batches_run] = limit - used_now() / MIB  # the guard's own imports may have taken some

    views, mib_left = {}, {}
    fit(Model(), steps=1)
    limit = used_now() // MIB + 330
    guard = MemoryGuard(max_growth="12MiB", host_limit=limit * MIB, spill=False)
    with pytest.raises(MemoryLimitReached):
        fit(Model(each_step), guard, steps=1000, epoch=20, logger=True)
    for step in (100, 250):
        view = views[step]
        left = re.fullmatch(
            rf"Host memory reaches its {limit} MiB limit in about (\d+) steps \(.*\)\.", view["outlook"]
        )
        assert int(left[1]) == pytest.approx(mib_left[step], abs=25)
        assert view["charts"][0]["forecast"]["y"][1] == limit and "Outlook" not in str(view["events"])
    stopped = view_of(".")
    assert stopped["present"].startswith("The fit was stopped by the guard after step")
    assert (stopped["outlook"], stopped["charts"][0]["forecast"], report_json(".")["forecast"]) == (None, None, None)
    assert "Outlook" not in report(".")[1] + str(stopped)


def test_the_rank_that_leaks_has_the_forecast_the_layers_and_the_spills_unless_another_is_chosen():
    write_four_ranks("log")
    said = "Host memory on rank 2 reaches its 2 GiB limit, counting the disk, in about 820 steps (41 min)."
    worst, chosen = view_of("log"), view_of("log", rank=1)
    assert (worst["rank"], worst["ranks"], worst["outlook"], chosen["outlook"]) == (2, [2, 0, 1, 3], said, said)
    assert lines_of(worst, "host stack")["model.kept"][50] == pytest.approx(100, abs=5)
    assert chart_of(worst, "host")["forecast"] == {"x": [99, 920], "y": [398, 2048]}
    assert chart_of(worst, "host spilled")["title"] == "Spilled to disk on rank 2"
    assert list(lines_of(chosen, "host stack")) == ["the rest"] and chart_of(chosen, "host")["forecast"] is None
    assert f"Outlook:  {said}" in report("log")[1] and "on rank 2 from 200 MiB to 398 MiB" in report("log")[1]
    assert report_json("log")["forecast"] == {"rank": 2, "device": "host", "steps": 821, "seconds": 2463, "text": said}


def test_a_ranks_lines_name_it_in_every_chart_so_that_it_has_one_colour():
    write_four_ranks("log", batches=30)
    view = view_of("log")
    assert [chart_of(view, key)["lines"][0]["rank"] for key in ("host", "host validation")] == [2, 2]
    assert all(line["name"] == f"rank {line['rank']}" for line in chart_of(view, "host ranks")["lines"])


def test_the_file_of_a_running_job_says_when_that_was():
    write_four_ranks("log")
    report("log", "--html", "page.html")
    assert "when this file was made: The fit is running" in Path("page.html").read_text()


def test_a_run_that_ends_before_its_limit_says_so():
    write_four_ranks("log", last_step=399)
    said = "The run will finish in about 300 steps, before memory runs out: host memory on rank 2 would"
    assert view_of("log")["outlook"].startswith(said)


def test_a_kill_in_another_ranks_validation_is_that_ranks():
    write_four_ranks("log", author=GONE, batches=30)
    view = view_of("log")
    assert view["present"] == "The fit was killed in validation after step 99."
    assert "host memory on rank 2 grew 10 MiB a batch and had reached 688 MiB" in view["cells"]["Verdict"]
    assert lines_of(view, "host validation")["used"][29] == 688 and view["outlook"] is None


def test_a_detected_limit_is_told_apart_from_the_scope_that_the_cards_name():
    fit(Model(), MemoryGuard(), steps=3, logger=True)
    view = view_of(".")
    limit = chart_of(view, "host")["lines"][-1]["label"].removeprefix("limit: ")
    assert re.search(
        rf"; the limit is {limit}, which is what other processes leave of the .* limit$", view["facts"][1][1]
    )


@pytest.mark.slow
def test_each_of_several_cards_says_that_the_gain_is_that_of_all():
    def each_step(model, output):
        model.kept.append(block(1))
        vars(model).setdefault("others", []).append(block(1))

    fit(Model(each_step), guard := MemoryGuard(max_growth="24MiB"), steps=70, epoch=20)
    headlines = [event.message.partition("\n")[0] for event in guard.events if event.kind == "leak"]
    assert len(headlines) == 2 and all("a step (with all other growth, +" in headline for headline in headlines)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"ended": None}, 1),
        ({"ended": "crashed"}, 1),
        ({"ended": None, "dense": lambda step: {USED: 8000.0}}, 1),
        ({"ended": None, "dense": lambda step: {USED: 100.0}}, 0),
        ({"ended": "crashed", "dense": lambda step: {USED: 100.0}}, 0),
        ({"ended": "crashed", "dense": lambda step: {USED: 900.0 if step < 30 else 100.0 + step}}, 1),
        ({"ended": "crashed", "dense": lambda step: {USED: 100.0 + 2 * (step % 35)}}, 0),
        ({"ended": "crashed", "dense": lambda step: {USED: 300.0 + 30 * (step == 99)}}, 0),
        ({"ended": "finished"}, 0),
    ],
)
def test_the_check_fails_a_job_that_died_while_it_grew_or_was_at_its_limit(options, status):
    write_run("logs/one", author=vars(GONE), **options)
    assert report("logs", "--check")[0] == status
    write_run("logs/newer", job="b")
    assert (report("logs", "--check")[0], report("logs", "--all", "--check")[0]) == (0, status)


@pytest.mark.parametrize("kind", ["stop", "oom"])
def test_the_check_fails_a_job_that_memory_ended_with_no_leak(kind):
    write_run("log", replace(leak(99), kind=kind, diagnosis=None, verdict=None), ended="crashed")
    assert report("log", "--check")[0] == 1
