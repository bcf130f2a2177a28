"""The page's own behaviour in headless Chromium, on made-up logs: in a real TensorBoard, and as a file."""

import re
import shutil
from dataclasses import replace

import pytest

from tests.log.support import GONE, USED, leak, report, start_log, write_run
from tests.report.tab.browser import drag_across, hover, span_of, tensorboard
from tests.report.tab.made_up_jobs import write_four_ranks

pytestmark = pytest.mark.browser
TAB = "iframe[src*=guardtrain]"
LEAKING = (3, 17)


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    return expect(locator)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Sixty trials of which two leak, a job with redone steps, and a live one of four ranks, which is the newest."""
    logs = tmp_path_factory.mktemp("sweep") / "logs"
    for at in range(60):
        events = [leak(20, f"model.list_{at}")] * (at in LEAKING)
        level = {USED: 100.0 + at}
        write_run(logs / f"trial_{at}", *events, job=f"{at}", steps=range(40 + 10 * at), dense=lambda _, at=level: at)
    write_run(logs / "redone", job="r", ended=None, author=vars(GONE))
    write_run(logs / "redone", job="r", steps=range(80, 150), resumed=True, dense=lambda step: {USED: 50.0})
    write_four_ranks(logs / "ranks")
    report(logs, "--all", "--html", logs.parent / "sweep.html")
    return logs


@pytest.fixture(scope="module")
def board(sweep):
    with tensorboard(sweep) as address:
        yield address


@pytest.fixture(params=["tensorboard", "file"])
def tab(request, page, sweep):
    if request.param == "file":
        page.goto((sweep.parent / "sweep.html").as_uri())
    else:
        page.goto(f"{request.getfixturevalue('board')}#guardtrain")
    tab = page if request.param == "file" else page.frame_locator(TAB)
    expect(tab.locator("#count")).to_have_text("2 of 62 runs have a leak")
    yield tab
    assert not page.problems


def colours_in(chart):
    pairs = "spans => spans.map(span => [span.textContent, span.firstChild.style.color])"
    return dict(chart.locator(".legend span").evaluate_all(pairs))


def test_the_run_the_overlay_and_the_filter_survive_a_reload_and_back_and_are_in_the_link(page, tab):
    def expect_the_place():
        expect(tab.locator("#verdict")).to_have_text("Memory leaked: model.list_17.")
        expect(tab.get_by_label("Filter runs")).to_have_value("trial_1")
        expect(tab.locator("[data-chart='host overlay'] .legend span")).to_have_text([re.compile("trial_12$")])

    tab.get_by_label("Filter runs").fill("trial_1")
    tab.get_by_label(re.compile("Overlay .*trial_12$")).check()
    tab.get_by_role("button", name=re.compile("trial_17$")).click()
    expect_the_place()
    link = page.url
    page.reload()
    expect_the_place()
    tab.get_by_role("button", name=re.compile("trial_10$")).click()
    expect(tab.locator("#verdict")).to_have_text("No leak was found.")
    page.go_back()
    expect_the_place()
    page.goto("about:blank")
    page.goto(link)
    expect_the_place()


def test_a_sweep_has_its_leaks_first_sorts_by_a_column_and_keeps_its_header(tab):
    names = tab.locator("tbody button")
    assert [name.rpartition("/")[2] for name in names.all_inner_texts()[:2]] == ["trial_17", "trial_3"]
    tab.get_by_role("button", name="Step", exact=True).click()
    expect(names.first).to_contain_text("trial_59")
    tab.get_by_role("button", name=re.compile("^Step")).click()
    expect(names.first).to_contain_text("trial_0")
    tab.locator("#table").evaluate("table => table.scrollTo(0, 800)")
    assert tab.locator("th").first.bounding_box()["y"] == pytest.approx(
        tab.locator("#table").bounding_box()["y"], abs=2
    )


def test_the_page_leads_with_the_worst_rank_and_each_rank_keeps_its_colour(page, tab):
    expect(tab.locator("#outlook")).to_contain_text("Host memory on rank 2 reaches its 2 GiB limit")
    host, ranks = tab.locator("[data-chart=host]"), tab.locator("[data-chart='host ranks']")
    colours = colours_in(ranks)
    assert colours_in(host)["used"] == colours["rank 2"] and len(set(colours.values())) == 4
    assert "limit: 2 GiB, far above" in colours_in(host) and hover(host, 50) == "step 50 used 300 MiB limit 2 GiB"
    tab.get_by_label("Rank", exact=True).select_option("3")
    expect(host.locator("h2")).to_have_text("Host memory on rank 3")
    assert colours_in(host)["used"] == colours["rank 3"] and colours_in(ranks) == colours
    page.reload()
    expect(host.locator("h2")).to_have_text("Host memory on rank 3")


def test_the_hover_keeps_attempts_and_runs_apart_and_the_overlay_has_its_own_zoom_and_colours(page, tab):
    tab.get_by_role("button", name=re.compile("redone$")).click()
    expect(tab.locator("#verdict")).to_contain_text("An earlier attempt was killed")
    host = tab.locator("[data-chart=host]")
    first, second = "step 90, attempt 1 used 190 MiB limit 8 GiB", "step 90, attempt 2 used 50 MiB limit 8 GiB"
    assert hover(host, 90) == f"{first} {second}"

    overlay = tab.locator("[data-chart='host overlay']")
    for at in range(50, 60):
        tab.get_by_label(re.compile(f"Overlay .*trial_{at}$")).check()
    expect(overlay.locator(".legend span")).to_have_count(10)
    colours, whole = colours_in(overlay), span_of(host)
    assert len(set(colours.values())) == 10
    tab.get_by_label(re.compile("Overlay .*trial_50$")).uncheck()
    expect(overlay.locator(".legend span")).to_have_count(9)
    assert colours_in(overlay).items() <= colours.items()
    steps = re.findall(r"trial_(\d+), step (\d+)", hover(overlay, 605))
    assert [run for run, _ in steps] == ["57", "58", "59"] and all(abs(int(step) - 605) < 3 for _, step in steps)
    assert drag_across(page, overlay, 0.5, 0.6)[0] > 250 and span_of(host) == whole


def test_a_refresh_drops_no_click_focus_or_open_card_and_no_verdict_outlasts_its_run(page, tmp_path):
    def write_step(step, *events):
        log.add_step(step, {USED: 100.0}, dict)
        for event in events:
            log.add_event(event)
        log.flush()
        expect(tab.locator("#present")).to_contain_text(f"after step {step}.")

    logs = tmp_path / "logs"
    write_run(logs / "doomed", leak(holder="model.doomed"), job="d")
    write_run(logs / "clean", job="c")
    log = start_log(logs / "live")
    log.add_event(replace(leak(0), kind="growth"))
    tab = page.frame_locator(TAB)
    with tensorboard(logs) as address:
        page.goto(f"{address}#guardtrain")
        card = tab.locator("#events details").first
        card.locator("summary").click()
        tick = tab.get_by_label("Overlay live")
        tick.focus()
        write_step(20, leak(20))  # this moves its row to the top, too
        expect(tab.locator("tbody button").first).to_have_text("live")
        expect(tick).to_be_focused()
        assert card.evaluate("card => card.open")

        tab.get_by_role("button", name="doomed").hover()
        page.mouse.down()
        with page.expect_response(re.compile(r"/run\?")):
            log.add_event(leak(21, "model.another"))  # its card would push the table down
        page.mouse.up()
        expect(tab.locator("#verdict")).to_have_text("Memory leaked: model.doomed.")

        shutil.rmtree(logs / "doomed")
        expect(tab.locator("#problem")).to_contain_text("no longer in the logs")
        assert tab.locator("#verdict").inner_text() == "" and tab.locator("[data-chart]").count() == 0
        tab.get_by_role("button", name="live").click()
        expect(tab.locator("#state")).to_have_text("running")
    log.close()
    expect(tab.locator("#problem")).to_contain_text("TensorBoard does not answer. This is how the run stood at")
    assert tab.locator("#present").inner_text() == tab.locator("#state").inner_text() == ""
    tab.get_by_role("button", name="clean").click()
    expect(tab.locator("#verdict")).to_have_text("")
    assert tab.locator("#cards .card").count() == 0
