"""Time `guardtrain report` on a sweep of many runs, and on a tenth of them.

    python -m benchmarks.many_runs [--runs 3000]

One real fit of 200 steps is logged, with a loss at each step. Each run is that log with another job and other times.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

from guardtrain import MemoryGuard
from guardtrain.log.format import event_files, records
from tests.training import Model, fit

MOST_SECONDS = 10
MOST_RATIO = 13  # ten times the runs may take this many times as long
FORMS = ([], ["--all"], ["--all", "--json"])


def record_template(folder: str) -> list[bytes]:
    """Log one real fit, and return its records."""
    options = {"epoch": 50, "validation": 5, "logger": True, "log_every_n_steps": 1, "default_root_dir": folder}
    fit(Model(), MemoryGuard(), steps=200, **options)
    return list(RawEventFileLoader(str(next(Path(folder).rglob("by-guardtrain.*")))).Load())


def write_runs(folder: Path, template: list[bytes], count: int) -> None:
    """Write `count` copies of the records in `template`, each as a job of its own."""
    frames = list(map(event_files.frame, template))
    start = next(at for at, data in enumerate(template) if b'"record": "start"' in data)
    for run in range(count):
        event = event_files.parse(template[start])
        record = json.loads(event_files.text_of(event)) | {"job": f"{run:08x}", "process": f"{run:08x}"}
        event.wall_time -= run
        event.summary.value[0].tensor.string_val[0] = records.encode("start", record).encode()
        frames[start] = event_files.frame(event.SerializeToString())
        (folder / f"version_{run}/checkpoints").mkdir(parents=True)
        (folder / f"version_{run}/events.out.tfevents.{run}").write_bytes(b"".join(frames))


def seconds_to_report(folder: Path, flags: list[str], count: int) -> float:
    began = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-m", "guardtrain", "report", folder, *flags], text=True)
    assert printed.count("No leak was found") == (count if flags else 1)
    return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3000)
    most = parser.parse_args().runs
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        template = record_template(folder)
        counts = {Path(folder, "few"): most // 10, Path(folder, "many"): most}
        for logs, count in counts.items():
            write_runs(logs, template, count)
        for flags in FORMS:
            few, many = (seconds_to_report(logs, flags, count) for logs, count in counts.items())
            print(f"{' '.join(['report', *flags]):20} {most // 10:,} runs: {few:.2f} s; {most:,} runs: {many:.2f} s")
            is_met &= many < MOST_SECONDS and many / few < MOST_RATIO
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
