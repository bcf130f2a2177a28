"""Saving a Trainer's checkpoint: streamed to its file, and only while the weights are those of a finished step."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from guardtrain.checkpoint import consistency, streaming
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.diagnosis.program import TrainingState
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import saving as lightning_saving

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.integrations.lightning.resume.resumable_fit import ResumableFit

_SAMPLED_PARAMETERS, _SAMPLED_VALUES = 4, 64


class TrainerWriter:
    """One fit's.

    Attributes:
        is_updating: Whether an optimizer has begun to update the weights in this batch.
    """

    def __init__(self, trainer: "Trainer", fit: "ResumableFit | None") -> None:
        self._trainer, self._fit = trainer, fit
        self.is_updating = False
        self._trained: list[torch.Tensor] | None = None

    def describe(self) -> CheckpointWriter:
        trainer = self._trainer
        is_replicated = lightning_saving.is_replicated(trainer)
        is_gathered = lightning_saving.gathers_checkpoint(trainer)
        return CheckpointWriter(
            partial(self._save, alone=False),
            partial(self._save, alone=True) if is_replicated else None,
            self._obstacle,
            streams=is_replicated and lightning_saving.has_default_writer(trainer),
            is_sharded=lightning_saving.shards_the_model(trainer) and not is_gathered,
            size_factor=trainer.world_size if is_gathered else 1,
            last_bytes=self._last_checkpoint_bytes,
            steps_since_users=partial(lightning_saving.steps_since_users_checkpoint, trainer),
        )

    def note_weights(self) -> None:
        """Call before a validation run, for which a callback or an optimizer may swap averaged weights in."""
        can_save_there = lightning_saving.is_replicated(self._trainer)
        self._trained = self._sample_weights() if can_save_there else None

    def _obstacle(self, error: BaseException | None) -> str | None:
        trainer = self._trainer
        if lightning_saving.is_tuning(error):
            return "the weights are those of the Tuner's search"
        if trainer.validating:
            with self._without_averaged_weights():
                return "other weights are swapped in for validation" if self._has_other_weights() else None
        if error is None or not lightning_saving.is_in_step(trainer):
            return None
        model = trainer.lightning_module
        # In automatic optimization the whole step is the optimizer's closure.
        is_by_hand = not model.automatic_optimization and consistency.is_from_an_optimizer(error)
        is_mixed = self.is_updating or is_by_hand or consistency.updates_in_backward(model)
        return consistency.MID_UPDATE if is_mixed else None

    def _save(self, path: str, *, alone: bool) -> None:
        trainer = self._trainer
        size = TrainingState(trainer.lightning_module, list(trainer.optimizers)).checkpoint_bytes * trainer.world_size
        stream = partial(streaming.stream, size=size)
        with (
            self._without_averaged_weights(),
            self._fit.saving(path, alone=alone) if self._fit else contextlib.nullcontext(),
            lightning_saving.writing_with(trainer, stream, path),
        ):
            lightning_saving.save_finished_steps(trainer, path, alone=alone)

    @contextlib.contextmanager
    def _without_averaged_weights(self) -> Iterator[None]:
        """Lightning's own `WeightAveraging` can be asked to swap back. Nothing is known of any other callback."""
        trainer = self._trainer
        averagers = [each for each in trainer.callbacks if lightning.is_a(each, "WeightAveraging")]  # type: ignore[attr-defined]
        with contextlib.ExitStack() as restore:
            if averagers and trainer.validating and self._has_other_weights():
                averagers[0].on_validation_epoch_end(trainer, trainer.lightning_module)
                restore.callback(averagers[0].on_validation_epoch_start, trainer, trainer.lightning_module)
            yield

    def _has_other_weights(self) -> bool:
        return self._trained is not None and not all(map(torch.equal, self._trained, self._sample_weights()))

    def _sample_weights(self) -> list[torch.Tensor]:
        """Copies on the device, so that nothing is waited for until they are compared."""
        trained = [each for each in self._trainer.lightning_module.parameters() if _is_plain_and_trained(each)]
        flat = (each.detach().view(-1) for each in trained[:: -(len(trained) // _SAMPLED_PARAMETERS or 1)])
        return [each[:: len(each) // _SAMPLED_VALUES or 1].clone() for each in flat]

    def _last_checkpoint_bytes(self) -> int:
        """The size of the user's own checkpoints so far, which shows what callbacks and hooks add to them."""
        trainer, names = self._trainer, ("best_model_path", "last_model_path")
        paths = [getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in names]
        sizes = [0]
        for path in filter(None, (trainer.ckpt_path, *paths)):
            with contextlib.suppress(OSError):  # pruned, or remote
                sizes.append(os.path.getsize(path))
        return max(sizes)


def _is_plain_and_trained(parameter: Any) -> bool:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return is_plain and parameter.requires_grad and parameter.is_contiguous()
