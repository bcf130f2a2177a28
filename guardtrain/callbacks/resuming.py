"""Seeing to it that a fit resumes from the right checkpoint, and from the same one on every rank."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from guardtrain import checkpoints
from guardtrain.agreement.meetings import Meetings, wait_for
from guardtrain.agreement.store import JobStore, RanksApart
from guardtrain.callbacks import lightning_loading, lightning_saving
from guardtrain.faults import Faults, Part

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def choose_checkpoint(trainer: "Trainer", folder: str, notices: list[str], path: Any) -> Any:
    """Gives `path`, unless Lightning has picked it and the guard has a later one. It adds to `notices`.

    Raises:
        ValueError: On every rank, if they would begin at different steps.
    """
    faults = Faults(lambda part, error: notices.append(f"{part.value} failed. {type(error).__name__}: {error}"))
    is_hpc = path and checkpoints.HPC_NAME.fullmatch(os.path.basename(path))
    if is_hpc and (later := faults.attempt(Part.RESUMING, _later_checkpoint, trainer, str(path), folder)):
        notices.append(f"resuming from {later}, which has come further than Lightning's {path}.")
        path = later
    if trainer.world_size > 1 and (difference := faults.attempt(Part.RESUMING, _compare_ranks, trainer, path)):
        raise ValueError(
            f"The ranks would resume from different steps: {difference}. Keep the checkpoints on storage that all "
            "nodes share, or copy the latest to each node, and start again. No checkpoint has been changed."
        )
    return path


def _later_checkpoint(trainer: "Trainer", path: str, folder: str) -> str | None:
    return (
        None if lightning_loading.was_given_a_checkpoint(trainer) else checkpoints.later_of_the_same_job(path, folder)
    )


def _compare_ranks(trainer: "Trainer", path: Any) -> str | None:
    """Lightning has just had a barrier, so a rank that does not come soon has no guard, and nothing is known."""
    step = None
    if path and not lightning_saving.loads_rank_zeros_path(trainer):
        with contextlib.suppress(Exception):  # Lightning is about to say what is wrong with it
            step = checkpoints.step_of(str(path))
    own, difference = [trainer.global_rank, str(path) if path else None, step], None
    with contextlib.closing(JobStore()) as store, contextlib.suppress(RanksApart):
        meetings = Meetings(store, trainer.global_rank, trainer.world_size)
        difference = wait_for(meetings.hold_round("resume", own, _first_difference))
        wait_for(meetings.leave())
    return difference


def _first_difference(starts: list[Any]) -> str | None:
    def words(rank: int, path: str | None, step: int | None) -> str:
        where = "no checkpoint" if path is None else path if step is None else f"step {step:,} ({path})"
        return f"rank {rank} from {where}"

    known = [each for each in starts if each[2] is not None]
    for alike, key in ((starts, lambda each: each[1] is None), (known, lambda each: each[2])):
        if other := next((each for each in alike if key(each) != key(alike[0])), None):
            return f"{words(*alike[0])}, and {words(*other)}"
    return None
