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
