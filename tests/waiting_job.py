"""Leading jobs/waits_to_be_killed.py from one of its pauses to the next, and killing it."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from tests.processes import PATIENCE_SECONDS
from tests.training import ROOT


@contextlib.contextmanager
def job_in_training(folder="."):
    """Gives a function that lets it go on into its validation, and kills it there."""

    def wait_for(name):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not Path(folder, name).exists():
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)

    def kill_in_validation():
        Path(folder, "go").touch()
        wait_for("validating")
        job.kill()
        job.wait()

    with subprocess.Popen([sys.executable, ROOT / "tests/jobs/waits_to_be_killed.py"], cwd=folder) as job:
        try:
            wait_for("training")
            yield kill_in_validation
        finally:
            job.kill()
