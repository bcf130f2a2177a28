"""Time `guardtrain report` on logs of a million steps, and check that TensorBoard's own reader finds every peak.

    python benchmarks/report.py [--steps 1000000]

The logs are written through RunLog, with the curves of a GPU run. Fast steps are thinned out in windows. A step that
is slower than a second keeps its own point, so that log is the largest there can be.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from guardtrain.common.cards import Card
from guardtrain.events import Diagnosis
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog

MOST_SECONDS = 10
MOST_MIB = 300
TAGS = ("memory/host/used_mib", "memory/cuda/allocated_mib")
SPARSE = {"memory/host/limit_mib": 65536.0, "memory/cuda/reserved_mib": 9000.0, "compile/rung": 0, "compile/graphs": 3}

# A child inherits its parent's peak, so a small process stands between this one and the one that is measured.
MEASURE = """
import json, os, subprocess, sys, time
began = time.monotonic()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
report = json.load(child.stdout)
usage = os.wait4(child.pid, 0)[2]
mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps([report, usage.ru_utime + usage.ru_stime, time.monotonic() - began, mib]))
"""


def write_log(folder: Path, steps: int, *, is_slow: bool) -> set[tuple[str, int, float]]:
    """Write a log, and return the peaks planted in it. Each is one step long, and they are over a window apart."""
    dice = random.Random(0)
    peaks = {
        tag: {step: 20_000.0 + dice.randrange(9999) for step in range(at, steps, 997)} for at, tag in enumerate(TAGS)
    }
    log = RunLog(str(folder))
    log.add_record(0, "start", job="benchmark", stage="fit", resumed=False)
    for step in range(steps):
        dense = {tag: peaks[tag].get(step, 4000 + step / 1000 + 50 * dice.random()) for tag in TAGS}
        log.add_step(step, dense, lambda: SPARSE)
        if step == steps // 2:
            diagnosis = Diagnosis("retained_tensors", "cpu", "model.kept", "train.py:1", 1024.0, 10**7, "clear it")
            card = Card("host memory is leaking 1 KiB a step.")
            log.add_card(step, card.text)
            log.add_event(LoggedEvent("leak", step, 0, card.text, diagnosis, card=card, verdict="leak"))
        if is_slow:
            with log._lock:
                log._points.close_window()  # as its thread would have by the next step
        if is_slow and step % 1000 == 999:
            log.flush()
    log.add_record(steps - 1, "end", ended="finished", error=None)
    log.close()
    return {(tag, step, value) for tag in TAGS for step, value in peaks[tag].items()}


def peaks_in_tensorboard(file: Path) -> set[tuple[str, int, float]]:
    return {
        (value.tag, event.step, value.simple_value)
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag in TAGS and value.simple_value >= 20_000
    }


def measure(steps: int, *, is_slow: bool) -> bool:
    """Time the report on one log, print the figures, and tell whether they meet the targets."""
    with tempfile.TemporaryDirectory() as folder:
        peaks = write_log(Path(folder), steps, is_slow=is_slow)
        (file,) = Path(folder).iterdir()
        command = [sys.executable, "-m", "guardtrain", "report", folder, "--json", "--html", f"{folder}/report.html"]
        report, cpu, wall, mib = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, *command]))
        kept = len(peaks & peaks_in_tensorboard(file))
        size = file.stat().st_size / 2**20
    highest = {tag: max(value for peak_tag, _, value in peaks if peak_tag == tag) for tag in TAGS}
    is_right = len(report["leaks"]) == 1 and all(report["curves"][tag]["peak"] == highest[tag] for tag in TAGS)
    print(
        f"{steps:,} {'slow' if is_slow else 'fast'} steps: log {size:.1f} MiB; report {cpu:.1f} s of CPU "
        f"({wall:.1f} s of wall time), {mib:.0f} MiB, {'right' if is_right else 'WRONG'}; "
        f"TensorBoard's reader finds {kept:,} of {len(peaks):,} peaks",
        flush=True,
    )
    return is_right and kept == len(peaks) and cpu < MOST_SECONDS and mib < MOST_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    if steps < len(TAGS):
        parser.error(f"--steps {steps} is too few. Use {len(TAGS)} or more.")
    results = [measure(steps, is_slow=is_slow) for is_slow in (False, True)]
    sys.exit(0 if all(results) else 1)
