"""What the guard needs to know of the loop that it is in. Each adapter fills it in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from guardtrain.diagnosis.program import Program
from guardtrain.outputs.tensorboard import RunLog
from guardtrain.policy.observations import Schedule


@dataclass(frozen=True)
class Run:
    """One stage of one job, on this rank.

    Attributes:
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. Only a fit is stopped.
        folder: Where checkpoints and snapshots go.
        open_log: Opens this rank's log, or gives None if there is to be none.
        save: Writes a checkpoint to a path. Every rank calls it.
        save_factor: The host memory that a save needs, as a multiple of this rank's share of the checkpoint.
        last_checkpoint_bytes: The size of the largest checkpoint that the job is known to have written.
        saves_anyway: Whether the user's own checkpoints need that memory too.
        resume_hint: How to resume, given the folder.
        resume_caveat: What a resume from here would not restore.
        user_folders: Where the user's own checkpoints are.
        saved_state: The guard's state from the checkpoint that the run resumes, as it was stored.
    """

    program: Program
    stage: str
    first_step: int
    schedule: Callable[[], Schedule]
    folder: str
    open_log: Callable[[], RunLog | None]
    device: torch.device | None = None
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    save: Callable[[str], object] | None = None
    save_factor: float = 1.0
    last_checkpoint_bytes: Callable[[], int] = lambda: 0
    saves_anyway: bool = False
    resume_hint: str = "load guardtrain.latest_checkpoint({folder!r})"
    resume_caveat: Callable[[], str | None] = lambda: None
    user_folders: tuple[str, ...] = ()
    saved_state: object = None
