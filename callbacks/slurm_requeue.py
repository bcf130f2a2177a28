"""Requeue the Slurm job when the guard stops it. Copy this file next to your script, and edit it.

Example::

    guard = MemoryGuard(resume=os.environ["SLURM_JOB_ID"], dirpath="checkpoints", on_event=RequeueOnStop())
    L.Trainer(callbacks=[guard]).fit(model)
"""

import logging
import os
import subprocess

from guardtrain import Event

logger = logging.getLogger(__name__)


def this_task() -> str | None:
    """One task of an array has the array's own id as its SLURM_JOB_ID, and that would requeue them all."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


class RequeueOnStop:
    """Args:
    max_restarts: A job that stops more often than this needs a person.
    """

    def __init__(self, max_restarts: int = 10) -> None:
        self.max_restarts = max_restarts

    def __call__(self, event: Event) -> None:
        job = this_task()
        # Every rank gets the stop, after the save. Without a checkpoint, a restart would only come this far again.
        if event.kind != "stop" or event.rank != 0 or event.checkpoint is None or not job:
            return
        if int(os.environ.get("SLURM_RESTART_COUNT") or 0) >= self.max_restarts:
            logger.warning("Job %s is not requeued: it has had its %d restarts.", job, self.max_restarts)
            return
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("Job %s could not be requeued: %s", job, getattr(error, "stderr", None) or error)
