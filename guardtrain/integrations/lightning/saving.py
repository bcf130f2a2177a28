"""Saving a Trainer's checkpoint: streamed to its file, and only while the weights are those of a finished step."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from guardtrain.checkpoint import backend, streaming
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.diagnosis.program import TrainingState
from guardtrain.integrations.lightning.internals import counters, loops, saving

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.integrations.lightning.resume.resumer import FitResumer

# Averaged weights differ from the trained ones nearly everywhere, so a small sample tells them apart.
_SAMPLED_PARAMETERS = 4
_SAMPLED_VALUES = 64


class TrainerWriter:
    """Writes the guard's checkpoints of one fit, and knows when the weights are not fit to be saved.

    Attributes:
        is_updating: Whether an optimizer has begun to update the weights in this batch.
    """

    def __init__(self, trainer: "Trainer", resumer: "FitResumer | None") -> None:
        self._trainer = trainer
        self._resumer = resumer
        self.is_updating = False
        self._trained: list[torch.Tensor] | None = None

    def describe(self) -> CheckpointWriter:
        """Tell the engine how this Trainer's checkpoints are saved."""
        trainer = self._trainer
        is_replicated = saving.is_replicated(trainer)
        is_gathered = saving.gathers_checkpoint(trainer)
        return CheckpointWriter(
            partial(self._save, alone=False),
            partial(self._save, alone=True) if is_replicated else None,
            self._obstacle,
            streams=is_replicated and saving.has_default_writer(trainer),
            is_sharded=saving.shards_the_model(trainer) and not is_gathered,
            size_factor=trainer.world_size if is_gathered else 1,
            last_bytes=self._last_checkpoint_bytes,
            steps_since_users=partial(saving.steps_since_users_checkpoint, trainer),
        )

    def note_weights(self) -> None:
        """Sample the weights before a validation run, for which a callback or an optimizer may swap others in."""
        can_save_there = saving.is_replicated(self._trainer)
        self._trained = self._sample_weights() if can_save_there else None

    def _obstacle(self, error: BaseException | None) -> str | None:
        """Say why the weights must not be saved just now, or after that error."""
        trainer = self._trainer
        if saving.is_tuning(error):
            return "the weights are those of the Tuner's search"
        if trainer.validating:
            with self._without_averaged_weights():
                return "other weights are swapped in for validation" if self._has_other_weights() else None
        if error is None or not counters.is_in_step(trainer):
            return None
        model = trainer.lightning_module
        # In automatic optimization the whole step is the optimizer's closure.
        is_by_hand = not model.automatic_optimization and backend.is_from_an_optimizer(error)
        is_mixed = self.is_updating or is_by_hand or backend.updates_in_backward(model)
        return backend.MID_UPDATE if is_mixed else None

    def _save(self, path: str, *, alone: bool) -> None:
        trainer = self._trainer
        size = TrainingState(trainer.lightning_module, list(trainer.optimizers)).checkpoint_bytes * trainer.world_size
        with (
            self._without_averaged_weights(),
            self._resumer.saving(path, alone=alone) if self._resumer else contextlib.nullcontext(),
            saving.writing_with(trainer, partial(streaming.stream, size=size), path),
            counters.as_lightning_resumes(trainer),
        ):
            if alone:
                saving.save_alone(trainer, path)
            else:
                saving.save_on_all_ranks(trainer, path)

    @contextlib.contextmanager
    def _without_averaged_weights(self) -> Iterator[None]:
        """Have Lightning's own `WeightAveraging` swap the trained weights back meanwhile. No other callback can."""
        trainer = self._trainer
        averagers = loops.callbacks_of(trainer, "WeightAveraging")
        with contextlib.ExitStack() as restore:
            if averagers and trainer.validating and self._has_other_weights():
                averagers[0].on_validation_epoch_end(trainer, trainer.lightning_module)
                restore.callback(averagers[0].on_validation_epoch_start, trainer, trainer.lightning_module)
            yield

    def _has_other_weights(self) -> bool:
        return self._trained is not None and not all(map(torch.equal, self._trained, self._sample_weights()))

    def _sample_weights(self) -> list[torch.Tensor]:
        """Copy a few values of a few parameters. They stay on the device, so that nothing is waited for."""
        trained = list(filter(_is_plain_and_trained, self._trainer.lightning_module.parameters()))
        stride = max(1, len(trained) // _SAMPLED_PARAMETERS)
        flat = (parameter.detach().view(-1) for parameter in trained[::-stride])
        return [values[:: max(1, len(values) // _SAMPLED_VALUES)].clone() for values in flat]

    def _last_checkpoint_bytes(self) -> int:
        """Return the size of the user's largest checkpoint, which shows what callbacks and hooks add to one."""
        paths = [self._trainer.ckpt_path]
        for saver in self._trainer.checkpoint_callbacks:
            paths += [getattr(saver, "best_model_path", None), getattr(saver, "last_model_path", None)]
        sizes = [0]
        for path in filter(None, paths):
            with contextlib.suppress(OSError):  # pruned, or remote
                sizes.append(os.path.getsize(path))
        return max(sizes)


def _is_plain_and_trained(parameter: Any) -> bool:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return is_plain and parameter.requires_grad and parameter.is_contiguous()
