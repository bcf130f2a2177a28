"""Saving a Trainer's checkpoint in no more memory than the guard has kept free for it."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import fsspec
import torch

from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.diagnosis.program import TrainingState
from guardtrain.profiling.storages import storages_of
from guardtrain.sizes import MIB

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def save(trainer: "Trainer", path: str) -> None:
    """Save between steps. Lightning builds the file in memory, so one that outgrew the estimate is streamed."""
    writer = trainer.strategy.checkpoint_io
    if type(writer).__name__ != "TorchCheckpointIO" or "save_checkpoint" in vars(writer):
        lightning.save_between_steps(trainer, path)
        return
    foreseen = TrainingState(trainer.lightning_module, list(trainer.optimizers)).checkpoint_bytes
    save_as_usual = writer.save_checkpoint

    def save_checkpoint(checkpoint: dict[str, Any], path: str, **options: Any) -> None:
        if _tensor_bytes(checkpoint) <= foreseen + 4 * MIB:
            save_as_usual(checkpoint, path, **options)
            return
        system, inner = fsspec.core.url_to_fs(os.fspath(path))
        with system.open(inner, "wb") as file:
            torch.save(checkpoint, file)

    vars(writer)["save_checkpoint"] = save_checkpoint
    try:
        lightning.save_between_steps(trainer, path)
    finally:
        del vars(writer)["save_checkpoint"]


def last_checkpoint_bytes(trainer: "Trainer") -> int:
    """The size of the user's own checkpoints so far, which shows what callbacks and hooks add to them."""
    names = ("best_model_path", "last_model_path")
    paths = [trainer.ckpt_path, *(getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in names)]
    sizes = [0]
    for path in filter(None, paths):
        with contextlib.suppress(OSError):  # pruned, or remote
            sizes.append(os.path.getsize(path))
    return max(sizes)


def _tensor_bytes(checkpoint: dict[str, Any]) -> int:
    storages = {id(storage): storage for tensor in _tensors(checkpoint, set()) for storage in storages_of(tensor)}
    return sum(storage.nbytes() for storage in storages.values())


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not torch.nn.parameter.is_lazy(value):
            yield value
    elif id(value) not in seen:
        if isinstance(value, torch.nn.Module):
            yield from (*value.parameters(), *value.buffers())
        elif isinstance(value, (Mapping, list, tuple, deque)):
            seen.add(id(value))
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from _tensors(each, seen)
