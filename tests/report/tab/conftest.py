"""The browser's fixtures. Set SCREENSHOTS to a folder to keep a picture of each page."""

import os
import re
from pathlib import Path

import pytest

from tests.report.tab.browser import chromium


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


def is_an_error(message):
    """Under --path_prefix, TensorBoard itself asks for its fonts without the prefix."""
    return message.type == "error" and "/font-roboto/" not in message.location["url"]


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(120_000)
    page.problems = []
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: (page.problems.append(route), route.abort()))
    page.on("dialog", lambda dialog: (page.problems.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: page.problems.append(error.stack))
    page.on("console", lambda message: is_an_error(message) and page.problems.append(message))
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
