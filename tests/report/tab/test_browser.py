"""A real TensorBoard on loopback, and the report's page, in headless Chromium."""

import re
import shutil

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.log.support import HOSTILE, keep_under_a_hostile_key, report
from tests.report.tab.browser import drag_across, hover, span_of, tensorboard
from tests.training import MIB, Model, fit, used_now
from tests.waiting_job import job_in_training

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A job that leaks until the guard stops it, and is resumed."""
    root = tmp_path_factory.mktemp("job")
    options = {"steps": 400, "epoch": 50, "validation": 4, "logger": True, "default_root_dir": root}
    fit(Model(), steps=1)  # so that what a first fit loads is not counted
    with pytest.raises(MemoryLimitReached) as stop:
        fit(Model(keep_under_a_hostile_key), MemoryGuard(host_limit=used_now() + 300 * MIB, spill=False), **options)
    fit(Model(), MemoryGuard(), ckpt_path=stop.value.checkpoint, **options)
    return root / "lightning_logs"


@pytest.fixture(scope="module")
def address(logs):
    with tensorboard(logs) as address:
        yield address


def test_the_tab_follows_a_job_until_it_is_killed_and_zooms_and_overlays(page, logs, tmp_path):
    shutil.copytree(logs, tmp_path / "lightning_logs")
    with job_in_training() as kill, tensorboard(tmp_path / "lightning_logs", "--path_prefix=/my/board") as address:
        page.goto(address)
        page.get_by_text("Memory", exact=True).first.click()
        tab = page.frame_locator("iframe[src*=guardtrain]")
        tab.get_by_role("heading", name="No leak has been found so far.").wait_for()
        assert tab.locator("#state").inner_text() == "running"

        kill()
        tab.get_by_role(
            "heading", name=re.compile("The job was killed in validation after step 59\\. .* MiB")
        ).wait_for()
        assert tab.locator("#state").inner_text() == "killed" and "died here" in tab.locator("#charts").inner_text()
        assert re.fullmatch(
            r"validation batch 1\d used [\d,]+ MiB limit .*", hover(tab.locator("[data-chart='host validation']"))
        )

        host, stack = tab.locator("[data-chart=host]"), tab.locator("[data-chart='host stack']")
        whole, (first, last) = span_of(host), drag_across(page, host, 0.4, 0.6)
        assert 18 < first < 28 and 31 < last < 41 and span_of(stack) == [first, last]
        assert re.match(r"step (2[89]|3[01]) used [\d,]+ MiB limit", hover(host)) and "in all" in hover(stack)
        tab.get_by_role("button", name="Show all steps").click()
        assert span_of(host) == whole

        for name in ("version_1", "version_2"):
            tab.get_by_label(f"Overlay {name}").check()
        overlay = tab.locator("[data-chart='host overlay']")
        overlay.locator(".legend span", has_text="version_2").wait_for()
        drag_across(page, overlay, 0.06, 0.15)
        assert re.search(r"version_1, attempt 1, step \d+ .* MiB version_2, step \d+ .* MiB", hover(overlay))

        tab.get_by_role("button", name="version_1").click()
        tab.get_by_role("heading", name=f"Memory leaked: model.{HOSTILE}").wait_for()
        assert HOSTILE in tab.locator("#cards").inner_text() and HOSTILE in stack.locator(".legend").inner_text()
        assert tab.locator("main script").count() == 0 and not page.problems
        page.goto("about:blank")


def test_the_tab_follows_the_dark_theme_and_fits_1000_pixels(page, address):
    page.set_viewport_size({"width": 1000, "height": 1000})
    page.goto(f"{address}#guardtrain")
    tab = page.frame_locator("iframe[src*=guardtrain]")
    tab.locator("td", has_text="finished").wait_for()
    assert tab.locator("html.dark").count() == 0
    assert tab.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    page.get_by_label("Menu for changing light or dark theme").click()
    page.get_by_role("menuitem", name="Dark").click()
    tab.locator("html.dark").wait_for()
    assert not page.problems


def test_first_page_has_the_chart_and_the_curves(page, address):
    page.goto(f"{address}?tagFilter=guard%7Cused#timeseries")
    image = page.locator("image-card img").first
    image.wait_for()
    page.wait_for_function("image => image.naturalWidth > 0", arg=image.element_handle())
    curve = page.locator("scalar-card", has_text="used_mib").first
    curve.locator("line-chart").wait_for()
    for run in ("version_0", "version_1"):
        curve.get_by_text(run).first.wait_for()


def test_custom_scalars_have_used_against_limit(page, address):
    page.goto(f"{address}#custom_scalars")
    chart = page.locator("tf-custom-scalar-multi-line-chart-card", has_text="Host: used against limit (MiB)")
    chart.wait_for()
    has_curves = "card => Object.keys(card._nameToDataSeries).length === 4"  # two tags in two runs
    page.wait_for_function(has_curves, arg=chart.element_handle())
    assert page.get_by_text("CUDA").count() == 0


def test_text_has_the_card_with_the_holder_as_text(page, address):
    page.goto(f"{address}#text")
    card = page.locator("tf-markdown-view #markdown", has_text="is leaking").first
    card.wait_for()
    assert HOSTILE in card.inner_text()
    assert "Made at: " in card.inner_text()
    assert card.locator("em, script").count() == 0
    page.get_by_text("Memory leaked: model.cache").first.wait_for()


def test_report_page_stands_alone(page, logs, tmp_path):
    assert report(logs, "--html", tmp_path / "report.html")[0] == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_role("heading", name=f"Memory leaked: model.{HOSTILE}").wait_for()
    host = page.locator("[data-chart=host]")
    assert "used" in hover(host) and drag_across(page, host, 0.5, 0.6)[0] > 150
    assert page.locator("#events .card").count() >= 3
    assert len(requests) == 1 and not page.problems
