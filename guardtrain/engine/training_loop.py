"""What the guard needs to know of the loop that it is in. Each integration fills it in."""

import enum
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

import fsspec
import torch

from guardtrain.checkpoint.backend import CheckpointBackend
from guardtrain.diagnosis.program import Program
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.observations import Schedule


class Due(enum.Flag):
    """What the integration has to have the session do before the next step."""

    NOTHING = 0
    CHECKPOINT = enum.auto()
    STOP = enum.auto()
    SIGNAL = enum.auto()


@dataclass(frozen=True)
class TrainingLoop:
    """One stage of one job, on this rank.

    Attributes:
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. Only a fit is stopped.
        checkpoints: How and where the job is saved.
        open_log: Opens this rank's log, or returns None if there is to be none.
        name: Returns what tells this run from the others in its log's folder.
        local_ranks: How many ranks the launcher says that the node has. A fit counts them.
        notices: What every rank has to tell as it starts.
        saved_state: The guard's state from the checkpoint that the run resumes, as it was stored.
        recycle: Replaces the DataLoader workers, and tells whether the new ones continue their random streams.
        fit_name: The name of the fit's record, if it has a record.
        resumes_itself: Whether the job carries on that record by itself, so that its name tells each of its restarts.
        is_branch: Whether it is known to be another experiment than the fit whose checkpoint it starts from.
        log_job: The job's name in the log and in checkpoints, unless the `saved_state` has one.
        is_only_watched: Whether the program knows nothing of the guard, which thus cannot save it. Each rank is then
            watched alone, and has a log of its own within the folder of `checkpoints`.
    """

    program: Program
    stage: str
    first_step: int
    schedule: Callable[[], Schedule]
    checkpoints: CheckpointBackend
    open_log: Callable[[], RunLog | None]
    name: Callable[[], str | None] = lambda: None
    device: torch.device | None = None
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    notices: tuple[str, ...] = ()
    saved_state: object = None
    can_recycle: Callable[[], bool] = lambda: False
    recycle: Callable[[], bool] = lambda: False
    fit_name: str | None = None
    resumes_itself: bool = False
    is_branch: bool = False
    log_job: str | None = None
    is_only_watched: bool = False

    @property
    def keeps_log(self) -> bool:
        """Tell whether this rank has a log from its start. Any other sends what it finds to rank 0."""
        return self.rank == 0 or self.is_only_watched

    @property
    def has_peers(self) -> bool:
        """Tell whether this rank acts together with others. Outside a fit, they run different numbers of batches."""
        return self.world_size > 1 and self.stage == "fit" and not self.is_only_watched

    def write_for_step(self, step: int, name: str, content: bytes) -> str:
        """Write a file that goes with an event into the run's folder, and return its path.

        The step and the rank are put before the name's suffix.
        """
        stem, suffix = posixpath.splitext(name)
        path = posixpath.join(self.checkpoints.folder, f"{stem}-step={step:08d}-rank={self.rank}{suffix}")
        system, inner = fsspec.core.url_to_fs(path)
        system.makedirs(posixpath.dirname(inner), exist_ok=True)
        system.pipe_file(inner, content)
        return path
