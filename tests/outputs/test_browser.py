"""A real TensorBoard on loopback, and the report's page, in headless Chromium.

Set SCREENSHOTS to a folder to keep a picture of each page.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.outputs.support import HOSTILE, keep_under_a_hostile_key, report
from tests.training import MIB, Model, fit, used_now

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A job that leaks until the guard stops it, and is resumed."""
    root = tmp_path_factory.mktemp("job")
    options = {"steps": 400, "epoch": 20, "logger": True, "default_root_dir": root}
    fit(Model(), steps=1)  # so that what a first fit loads is not counted
    with pytest.raises(MemoryLimitReached) as stop:
        fit(Model(keep_under_a_hostile_key), MemoryGuard(host_limit=used_now() + 300 * MIB), **options)
    fit(Model(), MemoryGuard(), ckpt_path=stop.value.checkpoint, **options)
    return root / "lightning_logs"


@pytest.fixture(scope="module")
def address(logs):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logs.name, "--host", "127.0.0.1", "--port", "0"]
    output = logs.parent / "tensorboard.txt"
    with output.open("w") as file:
        server = subprocess.Popen(command, cwd=logs.parent, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 120
        while not (match := re.search(r"http://127\.0\.0\.1:\d+/", output.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, output.read_text()
            time.sleep(0.2)
        yield match[0]
    finally:
        os.killpg(server.pid, signal.SIGTERM)  # with its data server
        server.wait()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or set CHROMIUM to the path of a Chrome."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
    assert not dialogs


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
    assert HOSTILE in page.locator("h1").inner_text()
    assert page.locator("script").count() == 0
    assert page.locator("svg").first.bounding_box()["height"] > 200
    assert page.locator("svg circle").count() == page.locator("article[id^=event]").count() >= 3
    page.locator("svg a").last.click()
    assert "stop" in page.locator("article:target").inner_text()
    assert len(requests) == 1
