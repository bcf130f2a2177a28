"""Knowing a requeued Slurm job again.

A requeue runs the batch script from its top, with the same job id and a higher restart count. A script may run one
command many times, as in a loop that sets a variable. So each run leaves a byte in a temporary file of that start.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from guardtrain.resume.records import SlurmStart


def note_run(command: Sequence[str]) -> str | None:
    """Count this run of the command, and return a digest of it and its Slurm job. Outside Slurm, return None."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    if not job:
        return None
    places = [os.environ.get(name) for name in ("SLURM_CLUSTER_NAME", "SLURM_ARRAY_TASK_ID", "SLURM_PROCID")]
    digest = hashlib.sha256(ascii([job, places, os.getcwd(), list(command)]).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError), _counter(digest).open("ab") as counter:
        counter.write(b".")
    return digest


def start_of(digest: str | None) -> SlurmStart | None:
    """Describe this start of the Slurm job with a digest from `note_run`. Outside Slurm, return None."""
    if digest is None:
        return None
    counter = _counter(digest)
    is_alone = counter.exists() and counter.stat().st_size == 1
    return SlurmStart(digest, _restarts(), is_alone=is_alone)


def _restarts() -> int:
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def _counter(digest: str) -> Path:
    """Return the file that has a byte for each run of the command since the job was last requeued."""
    return Path(tempfile.gettempdir(), f"guardtrain-slurm-{digest}-{_restarts()}")
