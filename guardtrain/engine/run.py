"""What the guard needs to know of the loop that it is in. Each adapter fills it in."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from guardtrain.checkpoint.find import Pointer
from guardtrain.diagnosis.program import Program
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.observations import Schedule


class Due(enum.Flag):
    """What the adapter has to have the session do before the job goes on."""

    NOTHING = 0
    CHECKPOINT = enum.auto()
    STOP = enum.auto()
    SIGNAL = enum.auto()


@dataclass(frozen=True)
class Writer:
    """How a fit is saved.

    Attributes:
        write: Writes a checkpoint to a path. Every rank calls it.
        write_alone: The same on one rank of several. None unless each has the whole checkpoint.
        obstacle: Gives why the weights must not be saved now, if so, from the error that is ending the fit, if any.
        streams: Whether it is known to need no copy of the checkpoint in memory.
        may_have_collectives: Whether a rank on which `write` fails may leave the others waiting in it.
        is_sharded: Whether each rank writes its own share. If not, rank 0 writes all of it.
        size_factor: What a rank writes, as a multiple of its own share of the weights and the optimizers.
        last_bytes: The size of the largest checkpoint that the job is known to have written.
        steps_since_users: The steps since the user's own latest checkpoint.
    """

    write: Callable[[str], object]
    write_alone: Callable[[str], object] | None
    obstacle: Callable[[BaseException | None], str | None]
    streams: bool = False
    may_have_collectives: bool = False
    is_sharded: bool = False
    size_factor: float = 1.0
    last_bytes: Callable[[], int] = lambda: 0
    steps_since_users: Callable[[], float] = lambda: math.inf


@dataclass(frozen=True)
class Run:
    """One stage of one job, on this rank.

    Attributes:
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. Only a fit is stopped.
        folder: Where checkpoints and snapshots go.
        open_log: Opens this rank's log, or gives None if there is to be none.
        name: Gives what tells it from the other runs in its log's folder.
        local_ranks: How many ranks the launcher says that the node has. A fit counts them.
        writer: None if it cannot be saved, for the reason `why_no_writer`.
        saves_anyway: Whether the user saves checkpoints too, which Lightning builds in memory.
        resume_hint: How to resume, given the folder.
        resume_caveat: What a resume from here would not restore.
        pointer: Where the job's other checkpoints are.
        notices: What every rank has to tell as it starts.
        saved_state: The guard's state from the checkpoint that the run resumes, as it was stored.
        recycle: Replaces the DataLoader workers, and tells whether the new ones carry on their random streams.
        fit_name: That of the fit's record, if it has one.
        log_job: The job's name in the log and in checkpoints, unless the `saved_state` has one.
        note_saved: Called with each checkpoint that this rank has finished. If it raises, the save has failed.
    """

    program: Program
    stage: str
    first_step: int
    schedule: Callable[[], Schedule]
    folder: str
    open_log: Callable[[], RunLog | None]
    name: Callable[[], str | None] = lambda: None
    device: torch.device | None = None
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    writer: Writer | None = None
    why_no_writer: str = "no `save` was given"
    saves_anyway: bool = False
    resume_hint: str = "load guardtrain.latest_checkpoint({folder!r})"
    resume_caveat: Callable[[], str | None] = lambda: None
    pointer: Pointer = field(default_factory=Pointer)
    notices: tuple[str, ...] = ()
    saved_state: object = None
    can_recycle: Callable[[], bool] = lambda: False
    recycle: Callable[[], bool] = lambda: False
    fit_name: str | None = None
    log_job: str | None = None
    note_saved: Callable[[str], None] = lambda path: None
