"""Train the scenarios under the guard, and keep what its controller saw and did in recordings/.

    python -m tests.policy.record [NAME ...]    every scenario, or those whose name contains one of these

It prints how each recording's reports have changed. A run that the scorer fails is not kept.
"""

import difflib
import lzma
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.scenarios import score
from guardtrain.policy import reports
from guardtrain.policy.controller import Controller
from tests.policy import recording

ROOT = Path(__file__).parents[2]
REPORTS = tuple(kind.__name__ for kind in reports.Report.__subclasses__())


def recording_of(scenario):
    return recording.FOLDER / f"{scenario.parent.name}-{scenario.stem}{recording.SUFFIX}"


def record(scenario):
    """In this process. The lines go straight to a file, since a list of them would be a leak."""
    import torch

    decide = Controller.decide
    with tempfile.TemporaryFile("w+") as file:

        def decide_and_record(controller, seen):
            if not file.tell():
                file.write(recording.line({"torch": str(torch.__version__), "settings": controller._settings}))
            actions = decide(controller, seen)
            file.write(recording.exchange_line(seen, actions))
            return actions

        Controller.decide = decide_and_record
        seen = score.train(scenario, scenario.parent.name, bare=False, accelerator="cpu")
        if faults := score.faults(scenario, scenario.parent.name, seen):
            sys.exit("; ".join(faults))
        file.seek(0)
        recording_of(scenario).write_bytes(lzma.compress(file.read().encode()))


def reports_in(path):
    actions = (action for _, actions in recording.read(path)[1] for action in actions) if path.exists() else ()
    return [action for action in actions if action.startswith(REPORTS)]


def record_in_child(scenario):
    before = reports_in(recording_of(scenario))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.policy.record", "--child", scenario]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GUARDTRAIN_STRICT": "1", "PYTHONPATH": str(ROOT)}
        child = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    changes = [f"    {each}" for each in difflib.ndiff(before, reports_in(recording_of(scenario))) if each[0] in "+-"]
    outcome = f"NOT KEPT: {child.stderr.splitlines()[-1:]}" if child.returncode else "recorded"
    print("\n".join([f"{scenario.stem:36} {outcome}", *changes]), flush=True)
    return child.returncode == 0


def main(names):
    scenarios = [path for kind in ("leaky", "healthy") for path in (ROOT / "benchmarks/scenarios" / kind).glob("*.py")]
    chosen = sorted(path for path in scenarios if not names or any(name in path.stem for name in names))
    if not chosen:
        sys.exit(f"no scenario's name contains {' or '.join(names)}")
    with ThreadPoolExecutor(2) as pool:
        return 0 if all(list(pool.map(record_in_child, chosen))) else 1


if __name__ == "__main__":
    sys.exit(record(Path(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main(sys.argv[1:]))
