"""What saving needs to know of a training loop. Each integration fills it in."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from guardtrain import torch_internals as internals
from guardtrain.checkpoint.find import Pointer

MID_UPDATE = "the optimizer may have updated only a part of the weights"


@dataclass(frozen=True)
class CheckpointWriter:
    """How a fit is saved.

    Attributes:
        write: Writes a checkpoint to a path. Every rank calls it.
        write_alone: Writes a checkpoint on one rank of several. It is None unless each rank has the whole checkpoint.
        obstacle: Gets the error that is ending the fit, if any. Returns why the weights must not be saved, or None.
        streams: Whether `write` is known to need no copy of the checkpoint in memory.
        may_have_collectives: Whether a rank on which `write` fails may leave the others waiting in it.
        is_sharded: Whether each rank writes its own share. If not, rank 0 writes all of it.
        size_factor: What a rank writes, as a multiple of its own share of the weights and the optimizers.
        last_bytes: Returns the size of the largest checkpoint that the job is known to have written.
        steps_since_users: Returns the steps since the user's own latest checkpoint.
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
class CheckpointBackend:
    """Where a training loop's checkpoints go, what writes them, and how the user resumes from one.

    Attributes:
        folder: Where checkpoints and snapshots go.
        writer: How the loop is saved. It is None if the loop cannot be, for the reason `why_no_writer`.
        saves_anyway: Whether the user saves checkpoints too, which Lightning builds in memory.
        resume_hint: The text that tells the user how to resume, with a field for the folder.
        why_no_resume: Returns why the job will not resume from here, or None. It is shown instead of `resume_hint`.
        resume_caveat: Returns what a resume from here would not restore, or None.
        pointer: Where the job's other checkpoints are.
        note_saved: Called with each checkpoint that this rank has finished. If it raises, the save has failed.
    """

    folder: str
    writer: CheckpointWriter | None = None
    why_no_writer: str = "no `save` was given"
    saves_anyway: bool = False
    resume_hint: str = "load guardtrain.latest_checkpoint({folder!r})"
    why_no_resume: Callable[[], str | None] = lambda: None
    resume_caveat: Callable[[], str | None] = lambda: None
    pointer: Pointer = field(default_factory=Pointer)
    note_saved: Callable[[str], None] = lambda path: None


def is_from_an_optimizer(error: BaseException) -> bool:
    """Tell whether an error has passed through an optimizer's method.

    That includes an error in a closure, which LBFGS calls between updates.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(isinstance(frame.f_locals.get("self"), torch.optim.Optimizer) for frame in frames)


def updates_in_backward(model: torch.nn.Module) -> bool:
    """Tell whether the model has hooks that may update its weights within the backward pass."""
    return any(map(internals.has_gradient_hooks, model.parameters()))
