"""A real TensorBoard on loopback, and headless Chromium."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time


@contextlib.contextmanager
def tensorboard(logs, *flags):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logs.name, "--host", "127.0.0.1", "--port", "0"]
    output = logs.parent / "tensorboard.txt"
    with output.open("w") as file:
        server = subprocess.Popen([*command, *flags], cwd=logs.parent, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 120
        while not (match := re.search(r"http://127\.0\.0\.1:\d+/\S*", output.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, output.read_text()
            time.sleep(0.2)
        yield match[0]
    finally:
        os.killpg(server.pid, signal.SIGTERM)  # with its data server
        server.wait()
    assert "Traceback" not in output.read_text()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or set CHROMIUM to the path of a Chrome."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def drag_across(page, chart, start, end):
    """From one share of its width to another. Returns the steps that it then spans."""
    chart.locator("canvas").scroll_into_view_if_needed()
    box = chart.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    return span_of(chart)


def span_of(chart):
    return [float(chart.get_attribute(f"data-{end}")) for end in ("first", "last")]


def hover(chart, step=None):
    """At a step, or else in the middle."""
    area = chart.locator(".area")
    to_pixel = "(area, step) => Chart.getChart(area.firstChild).scales.x.getPixelForValue(step)"
    area.hover(position=None if step is None else {"x": area.evaluate(to_pixel, step), "y": 12})
    return " ".join(chart.locator(".tooltip").inner_text().split())
