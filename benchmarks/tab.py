"""Time the Memory tab on logs of a million steps and on a sweep, in a real TensorBoard and Chromium.

    python -m benchmarks.tab [--steps 1000000] [--runs 3000]

The time is from the click on the tab until its chart is drawn, in a TensorBoard that has just started. Then the log
gains a hundred steps, and the bytes that a refresh reads are counted in this process. For the sweep, the time is
until the table has all runs, and then that of a refresh in this process.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.many_runs import record_template, write_runs
from benchmarks.report import TAGS, write_log
from guardtrain.log.format.event_files import frame
from guardtrain.log.write.writers import scalars_event
from guardtrain.report.tab.catalogue import Catalogue
from tests.report.tab.browser import chromium, tensorboard

MOST_SECONDS = 3
MOST_BYTES_A_NEW_BYTE = 4


def seconds_to_show(browser, logs: Path) -> float:
    with tensorboard(logs) as address, browser.new_page(viewport={"width": 1400, "height": 1000}) as page:
        page.goto(f"{address}#text")
        page.locator("tf-markdown-view").first.wait_for(timeout=600_000)  # TensorBoard has read the log too
        began = time.monotonic()
        page.get_by_text("Memory", exact=True).first.click()
        page.frame_locator("iframe[src*=guardtrain]").locator("[data-chart='cuda stack'] .legend span").first.wait_for()
        return time.monotonic() - began


def refresh(logs: Path, steps: int) -> tuple[int, int, float]:
    """Add a hundred steps to the log, and refresh. Return the bytes added, the bytes read, and the seconds taken."""
    (path,) = logs.iterdir()
    catalogue = Catalogue({str(logs): ""})
    catalogue.view(None, None)
    catalogue.table()
    events = (scalars_event(time.time(), step, dict.fromkeys(TAGS, 1.0)) for step in range(steps, steps + 100))
    with path.open("ab") as file:
        added = file.write(b"".join(frame(event.SerializeToString()) for event in events))
    before = psutil.Process().io_counters().read_chars
    began = time.monotonic()
    catalogue.table()
    assert catalogue.view(None, None)["cells"]["Step"] == f"{steps + 99:,}"
    return added, psutil.Process().io_counters().read_chars - before, time.monotonic() - began


def measure(browser, steps: int, *, is_slow: bool) -> bool:
    """Time the tab on one log, print the figures, and tell whether they meet the targets."""
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "logs")
        write_log(logs, steps, is_slow=is_slow)
        size = next(logs.iterdir()).stat().st_size / 2**20
        seconds = seconds_to_show(browser, logs)
        added, read, refresh_seconds = refresh(logs, steps)
    print(
        f"{steps:,} {'slow' if is_slow else 'fast'} steps: log {size:.1f} MiB; shown in {seconds:.1f} s; "
        f"a refresh read {read:,} bytes for {added:,} new ones, in {refresh_seconds:.2f} s",
        flush=True,
    )
    return seconds < MOST_SECONDS and read < MOST_BYTES_A_NEW_BYTE * added


def measure_sweep(browser, runs: int) -> None:
    """Time the tab on a sweep, and print the figures."""
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "logs")
        write_runs(logs, record_template(folder), runs)
        with tensorboard(logs, "--reload_interval=0") as address, browser.new_page() as page:
            page.goto(f"{address}#text")
            page.get_by_text("Memory", exact=True).first.wait_for(timeout=600_000)
            began = time.monotonic()
            page.get_by_text("Memory", exact=True).first.click(timeout=600_000)
            page.frame_locator("iframe[src*=guardtrain]").get_by_text(f"Show all {runs:,}").wait_for(timeout=600_000)
            seconds = time.monotonic() - began
        catalogue = Catalogue({str(logs): ""})
        catalogue.table()
        began = time.monotonic()
        catalogue.table()
        print(f"{runs:,} runs: listed in {seconds:.1f} s; a refresh took {time.monotonic() - began:.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3000)
    arguments = parser.parse_args()
    with chromium() as browser:
        results = [measure(browser, arguments.steps, is_slow=is_slow) for is_slow in (False, True)]
        measure_sweep(browser, arguments.runs)
    sys.exit(0 if all(results) else 1)
