"""How a Trainer's strategy and its `CheckpointIO` save, and stepping into their writing."""

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.integrations.lightning.internals.loops import is_a, optimizer_steps_a_step
from guardtrain.patching.patches import Patches
from guardtrain.torch_internals import sharded_save_error

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Write = Callable[[Any, str], None]  # takes a checkpoint and its path

_BROADCAST_THEIR_PATH = ("FSDPStrategy", "ModelParallelStrategy")
_SHARDING = (*_BROADCAST_THEIR_PATH, "DeepSpeedStrategy")


def gathers_checkpoint(trainer: "Trainer") -> bool:
    """Tell whether a sharded model is gathered on rank 0 to be saved."""
    is_full = getattr(trainer.strategy, "_state_dict_type", "") == "full"
    return is_full or not getattr(trainer.strategy, "_save_distributed_checkpoint", True)


def is_replicated(trainer: "Trainer") -> bool:
    """Tell whether each rank has the whole checkpoint. A strategy that shards it has a `save_checkpoint` of its own."""
    saves_as_usual = _defines(trainer.strategy, "save_checkpoint").__name__ == "Strategy"
    return saves_as_usual and not any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers)


def shards_the_model(trainer: "Trainer") -> bool:
    """Tell whether the strategy is one that may give each rank only a shard of the weights."""
    return any(is_a(trainer.strategy, name) for name in _SHARDING)


def saves_to_paths_only(trainer: "Trainer") -> bool:
    """Tell whether the strategy would take a URL for the name of a local folder."""
    strategy = _defines(trainer.strategy, "save_checkpoint")
    resolves_urls = "_resolve_path" in vars(sys.modules[strategy.__module__])  # after Lightning 2.6
    return strategy.__name__ in _SHARDING and not resolves_urls


def loads_rank_zeros_path(trainer: "Trainer") -> bool:
    """Tell whether every rank loads the checkpoint that rank 0 was given, whatever it was given itself."""
    return _defines(trainer.strategy, "load_checkpoint").__name__ in _BROADCAST_THEIR_PATH


def has_default_writer(trainer: "Trainer") -> bool:
    """Tell whether only Lightning's own code writes a checkpoint."""
    kinds = (_defines(writer, "save_checkpoint").__name__ for writer in _writers(trainer))
    return all(kind in ("TorchCheckpointIO", "AsyncCheckpointIO") for kind in kinds)


def modules_of_default_writer(trainer: "Trainer") -> list[Any]:
    """List the modules of Lightning's `TorchCheckpointIO`, where the Trainer's writers are or extend that."""
    kinds = (kind for writer in _writers(trainer) for kind in type(writer).__mro__)
    names = {kind.__module__ for kind in kinds if kind.__name__ == "TorchCheckpointIO"}
    return [sys.modules[name] for name in names]


def async_writer(trainer: "Trainer") -> Any:
    """Return the Trainer's `AsyncCheckpointIO`, which calls its own `checkpoint_io` on a thread, or None."""
    return next((writer for writer in _writers(trainer) if is_a(writer, "AsyncCheckpointIO")), None)


def steps_since_users_checkpoint(trainer: "Trainer") -> float:
    """Count the steps since the user's latest checkpoint that a fit can resume from. With none, they are infinite."""
    full = (saver for saver in trainer.checkpoint_callbacks if not getattr(saver, "save_weights_only", True))
    saved = max((getattr(saver, "_last_global_step_saved", 0) for saver in full), default=0)
    if not saved:
        return math.inf
    return (trainer.global_step - saved) / optimizer_steps_a_step(trainer)


def is_tuning(error: BaseException | None) -> bool:
    """Tell whether this is within a search for a batch size or a learning rate, or `error` came out of one."""
    # From the caller on, since a frame that lists itself would keep all the others' variables until a collection.
    frames = [*traceback.walk_stack(sys._getframe(1)), *traceback.walk_tb(error.__traceback__ if error else None)]
    return any(frame.f_code.co_name in ("_scale_batch_size", "_lr_find") for frame, _ in frames)


@contextlib.contextmanager
def writing_with(trainer: "Trainer", write: Write, path: str) -> Iterator[None]:
    """Have Lightning's `TorchCheckpointIO`, which builds a file in memory, use `write` for `path`, and wait for it.

    A user's own `CheckpointIO` runs as it is. If it calls Lightning's, that streams too.
    """

    def save(usual: Write, checkpoint: Any, target: Any) -> None:
        if str(target) == path:
            write(checkpoint, target)
        else:  # a save of the user's is under way on a thread
            usual(checkpoint, target)

    with Patches() as patches:
        for module in modules_of_default_writer(trainer):
            patches.replace(module, "_atomic_save", partial(save, module._atomic_save))
        for writer in reversed(list(_writers(trainer))):
            if is_a(writer, "AsyncCheckpointIO"):
                _write_at_once(writer, patches)
        yield


def _write_at_once(async_writer: Any, patches: Patches) -> None:
    """Have an `AsyncCheckpointIO` finish its save by the time that the patches are removed."""
    if _defines(async_writer, "save_checkpoint").__name__ == "AsyncCheckpointIO":  # it would clone every tensor
        patches.replace(async_writer, "save_checkpoint", async_writer.checkpoint_io.save_checkpoint)
        return
    # The user's next save must not raise the guard's error.
    patches.on_removal(partial(setattr, async_writer, "_error", async_writer._error))
    patches.on_removal(async_writer.teardown)


def save_alone(trainer: "Trainer", path: str) -> None:
    """Save a checkpoint on this rank, with no collective. Every rank must have the whole of it."""
    trainer.strategy.checkpoint_io.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(False), path)


def save_on_all_ranks(trainer: "Trainer", path: str) -> None:
    """Save a checkpoint in the strategy's way. If that fails on this rank, the others are not left waiting."""
    try:
        trainer.save_checkpoint(path, weights_only=False)
    except (Exception, sharded_save_error()):
        trainer.strategy.barrier()  # where the ranks that did not fail are waiting
        raise


def _writers(trainer: "Trainer") -> Iterator[Any]:
    """Yield the Trainer's `CheckpointIO`, and then those that it wraps."""
    writer: Any = trainer.strategy.checkpoint_io
    while writer is not None:
        yield writer
        writer = writer.checkpoint_io if is_a(writer, "_WrappingCheckpointIO") else None


def _defines(value: object, method: str) -> type:
    """Return the class from which the value has that method."""
    return next(kind for kind in type(value).__mro__ if method in vars(kind))
