"""The record of a plain loop under `guardtrain run`. The loop loads its own checkpoint, so the guard can only watch."""

from typing import Any

import torch

from guardtrain.checkpoint import find
from guardtrain.checkpoint.state import SavedState
from guardtrain.position.digests import digest
from guardtrain.resume.job import Job, JobRefused
from guardtrain.resume.journal import Journal
from guardtrain.resume.values import Values

_SAMPLED_PARAMETERS = 16
_SAMPLED_VALUES = 64


class LoopJournal:
    """Claims the job's name, lists the loop's checkpoints, and works out whether it carried on from one.

    Attributes:
        name: The fit's.
        state: The guard's state, as a Trainer's checkpoint would have brought it back.

    Raises:
        JobRefused: If the job's name is in use, or the job has changed within one `guardtrain run`.
    """

    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        self._journal = journal = Journal(job, is_keeper=True)
        self._model = model
        values = Values()
        values.add_command()
        values.add_model(model)
        values.add_variables()
        try:
            choice = journal.chooser(values.identity(), None).choose()
        except JobRefused as refusal:
            journal.note_refusal(refusal)
            raise
        journal.follow(choice)
        self.name = choice.record.name
        self.state = SavedState(self.name, tuple(journal.guards_checkpoints))
        weights = _weights_digest(model)
        earlier = [fit for fit in job.supervised.earlier_fits if fit.name == self.name] if job.supervised else []
        loaded = (fit for fit in earlier if weights == fit.saved_weights and weights != fit.first_weights)
        self._first_step = max((fit.saved_step for fit in loaded), default=0)
        journal.begin(log_job=self.name, first_step=self._first_step)
        journal.tell(first_weights=weights)

    def note_checkpoint(self, path: str, steps_run: int) -> None:
        """List it. If it has a `global_step`, that tells better than the weights where this start began."""
        self._journal.check_claim()
        step = find.step_of(path)
        if step is not None and step >= steps_run - 1:  # one that is lower counts something else, such as epochs
            self._first_step = max(0, step - steps_run)
        self._journal.note_checkpoint(path, self._first_step + steps_run, is_sealed=False)
        self._journal.tell(first_step=self._first_step, saved_weights=_weights_digest(self._model))

    def close(self, *, has_finished: bool) -> None:
        if has_finished:
            self._journal.finish()
        else:
            self._journal.give_up()
        self._journal.release()


def _weights_digest(model: torch.nn.Module) -> str:
    trained: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    known = [parameter for parameter in trained if not torch.nn.parameter.is_lazy(parameter)]
    shards = (getattr(parameter, "to_local", parameter.detach)() for parameter in known[-_SAMPLED_PARAMETERS:])
    return digest([shard.detach().flatten()[:_SAMPLED_VALUES].cpu().contiguous() for shard in shards])
