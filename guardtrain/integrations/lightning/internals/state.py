"""Which of Lightning's objects, and which of their attributes, belong to a fit's state."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from guardtrain.integrations.lightning.internals import loops, saving
from guardtrain.resume.state import kinds
from guardtrain.resume.state.nodes import Rules
from guardtrain.resume.state.settings import TorchSettings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAINER_SETTINGS = (
    "should_stop",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "log_every_n_steps",
    "check_val_every_n_epoch",
    "val_check_interval",
    "val_check_batch",
    "reload_dataloaders_every_n_epochs",
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "_default_root_dir",
    "callbacks",
)
# What a fit or a hook may change in Lightning's own objects, by a class that they have among their ancestors.
STATE_OF = {
    "Trainer": _TRAINER_SETTINGS,
    "_FitLoop": ("max_epochs", "min_epochs", "max_batches", "_combined_loader", "_data_source"),
    "_TrainingEpochLoop": ("max_steps", "min_steps", "_results"),
    "_EvaluationLoop": ("_results", "_combined_loader", "_data_source", "_max_batches", "_last_val_dl_reload_epoch"),
    "_AutomaticOptimization": ("_skip_backward",),
    "_LoggerConnector": (
        "_callback_metrics",
        "_logged_metrics",
        "_progress_bar_metrics",
        "_first_loop_iter",
        "_current_fx",
    ),
    "Strategy": ("_optimizers", "_lightning_optimizers", "lr_scheduler_configs", "_ddp_comm_state"),
    # These show or time the process, or have their state in the checkpoint.
    "_Loop": (),
    "ProgressBar": (),
    "Timer": (),
    "ThroughputMonitor": (),
    "Profiler": (),
    "Precision": (),
    "Accelerator": (),
    "LightningCLI": (),
    "SaveConfigCallback": (),
}
_LIGHTNING = re.compile(r"(lightning|pytorch_lightning|lightning_fabric)\.")
_MOMENTARY = frozenset({"_current_fx_name"})


def rules(trainer: "Trainer") -> Rules:
    """Return the rules by which Lightning's objects are walked."""
    is_sharded = not saving.is_replicated(trainer)
    return Rules(partial(_state_of, is_sharded=is_sharded), _is_loader, _MOMENTARY, leaves_weights=is_sharded)


def _state_of(kind: type, *, is_sharded: bool) -> tuple[str, ...] | None:
    """Name the attributes that are the state of such an object, or return None if all are."""
    if kind is TorchSettings:
        return TorchSettings.NAMES
    if issubclass(kind, DistributedDataParallel):
        return ("require_forward_param_sync",)  # whether the next batch begins by taking rank 0's buffers
    if is_sharded and issubclass(kind, torch.optim.Optimizer):
        return ()
    names = [base.__name__ for base in kind.__mro__ if _LIGHTNING.match(kinds.module_of(base))]
    if "_ExperimentWriter" in names or ("Logger" in names and not kinds.is_users(kind)):
        return ()
    return next((STATE_OF[name] for name in names if name in STATE_OF), None)


def _is_loader(kind: type) -> bool:
    return any(base.__name__ in ("DataLoader", "CombinedLoader") for base in kind.__mro__)


def roots(trainer: "Trainer", settings: TorchSettings) -> dict[str, object]:
    """Name the objects from which all that a fit can change is reached."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    named = [
        ("model", trainer.lightning_module),
        ("datamodule", getattr(trainer, "datamodule", None)),
        *(("train_dataloader", loader) for loader in loops.train_loaders(trainer)),
        *(("val_dataloader", loader) for loader in loops.evaluation_loaders(trainer, "fit")),
        *(("optimizer", optimizer) for optimizer in trainer.optimizers),
        *(("scheduler", config.scheduler) for config in trainer.lr_scheduler_configs),
        *((type(callback).__name__, callback) for callback in loops.callbacks_of(trainer)),
        *((type(logger).__name__, logger) for logger in trainer.loggers),
        ("trainer", trainer),
        ("trainer.fit_loop", fit_loop),
        ("trainer.fit_loop.epoch_loop", epoch_loop),
        ("trainer.fit_loop.epoch_loop.val_loop", epoch_loop.val_loop),
        ("trainer.fit_loop.epoch_loop.automatic_optimization", epoch_loop.automatic_optimization),
        ("trainer._logger_connector", trainer._logger_connector),
        ("trainer.strategy", trainer.strategy),
        ("trainer.model", trainer.model if isinstance(trainer.model, DistributedDataParallel) else None),
        ("trainer.torch", settings),
        ("trainer.process_group", torch.distributed.group.WORLD if trainer.world_size > 1 else None),
    ]
    return dict(_numbered(named))


def _numbered(named: list[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    seen = Counter[str]()
    for name, value in named:
        yield (f"{name}[{seen[name]}]" if seen[name] else name), value
        seen[name] += 1


def is_lightnings(value: object) -> bool:
    """Tell whether the value's class is Lightning's own, and no subclass of the user's."""
    return _LIGHTNING.match(kinds.module_of(type(value))) is not None


def is_lightnings_method(owner: object, name: str) -> bool:
    """Tell whether the method is Lightning's own, and not overridden."""
    return _LIGHTNING.match(kinds.module_of(getattr(owner, name))) is not None
