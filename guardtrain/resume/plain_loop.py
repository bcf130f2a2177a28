"""The record of a plain loop under `guardtrain run`. The loop loads its own checkpoint, so the guard can only watch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from guardtrain.checkpoint import find
from guardtrain.checkpoint.state import GuardState
from guardtrain.resume.attempt import current
from guardtrain.resume.choosing.collector import IdentityCollector
from guardtrain.resume.job import Job
from guardtrain.resume.keeper import RecordKeeper
from guardtrain.resume.position.digests import digest
from guardtrain.resume.refusals import JobRefused

# Any training step changes some of these, and reading them costs next to nothing.
_SAMPLED_PARAMETERS = 16
_SAMPLED_VALUES = 64


class LoopRecord:
    """Claims the job's name, lists the loop's checkpoints, and works out whether the loop has resumed from one.

    Attributes:
        name: The fit's name.
        state: The guard's state, as a Trainer's checkpoint would have brought it back.
        has_loaded_weights: Whether the loop starts with other weights than in this run's first attempt.

    Raises:
        JobRefused: If the job's name is in use, or the job has changed within one `guardtrain run`.
    """

    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        keeper = RecordKeeper(job, is_rank_zero=True)
        self._keeper = keeper
        self._model = model
        values = IdentityCollector()
        values.add_command()
        values.add_model(model)
        values.add_variables()
        try:
            current.before_choosing()
            choice = keeper.chooser(values.identity(), None).choose()
        except JobRefused as refusal:
            keeper.note_refusal(refusal)
            raise
        keeper.follow(choice)
        self.name = choice.record.name
        self.state = GuardState(self.name, tuple(keeper.guards_checkpoints))
        weights = _weights_digest(model)
        earlier = [fit for fit in job.earlier_fits if fit.name == self.name]
        loaded = (fit for fit in earlier if weights == fit.saved_weights and weights != fit.first_weights)
        self._first_step = max((fit.saved_step for fit in loaded), default=0)
        self.has_loaded_weights = bool(earlier) and weights != earlier[0].first_weights
        keeper.begin(log_job=self.name, first_step=self._first_step)
        keeper.tell(first_weights=weights)

    def note_checkpoint(self, path: str, steps_run: int) -> None:
        """List a checkpoint. If it has a `global_step`, that tells better than the weights where this start began."""
        self._keeper.check_claim()
        step = find.step_of(path)
        if step is not None and step >= steps_run - 1:  # one that is lower counts something else, such as epochs
            self._first_step = max(0, step - steps_run)
        self._keeper.note_checkpoint(path, self._first_step + steps_run, is_sealed=False)
        self._keeper.tell(first_step=self._first_step, saved_weights=_weights_digest(self._model))

    def close(self, *, has_finished: bool) -> None:
        """End the record, and free the job's name."""
        if has_finished:
            self._keeper.finish()
        else:
            self._keeper.give_up()
        self._keeper.release()


def begin_loop(model: torch.nn.Module, record: LoopRecord | None, world_size: int) -> None:
    """Put the script's files back, on every rank. The weights tell which checkpoint the loop has loaded.

    Raises:
        FilesDiffer: If a file cannot go back.
    """
    state = current.files_state_with_label(_weights_digest(model))
    is_resumed = bool(state) or (record is not None and record.has_loaded_weights)
    wait_for_ranks = dist.barrier if world_size > 1 else lambda: None
    current.put_back_files(state if is_resumed else None, is_finished_fit=False, wait_for_ranks=wait_for_ranks)
    current.begin_training()


def save_with_files(model: torch.nn.Module, save: Callable[[str], object], path: str) -> None:
    """Save, and then mark the script's files, so that what `save` writes beside the checkpoint belongs to it."""
    save(path)
    current.files_state(is_guards_save=True, label=_weights_digest(model))


def _weights_digest(model: torch.nn.Module) -> str:
    trained: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    known = [parameter for parameter in trained if not torch.nn.parameter.is_lazy(parameter)]
    shards = (getattr(parameter, "to_local", parameter.detach)() for parameter in known[-_SAMPLED_PARAMETERS:])
    return digest([shard.detach().flatten()[:_SAMPLED_VALUES].cpu().contiguous() for shard in shards])
