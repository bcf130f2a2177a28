"""The private Lightning names that a fit's state uses."""

import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.patching.wrapping import wrap
from guardtrain.resume.state import kinds
from guardtrain.resume.state.nodes import Rules
from guardtrain.resume.state.settings import TorchSettings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAINER_SETTINGS = (
    *("should_stop", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "val_check_batch", "reload_dataloaders_every_n_epochs"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "_default_root_dir", "callbacks"),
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
    **dict.fromkeys(("_Loop", "ProgressBar", "Timer", "ThroughputMonitor", "Profiler", "Precision"), ()),
    **dict.fromkeys(("Accelerator", "LightningCLI", "SaveConfigCallback"), ()),
}
_LIGHTNING = re.compile(r"(lightning|pytorch_lightning|lightning_fabric)\.")
_MOMENTARY = frozenset({"_current_fx_name"})


def rules(trainer: "Trainer") -> Rules:
    is_sharded = not lightning_saving.is_replicated(trainer)
    return Rules(partial(_state_of, is_sharded=is_sharded), _is_loader, _MOMENTARY, leaves_weights=is_sharded)


def _state_of(kind: type, *, is_sharded: bool) -> tuple[str, ...] | None:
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
        *(("train_dataloader", loader) for loader in lightning.train_loaders(trainer)),
        *(("val_dataloader", loader) for loader in lightning.evaluation_loaders(trainer, "fit")),
        *(("optimizer", optimizer) for optimizer in trainer.optimizers),
        *(("scheduler", config.scheduler) for config in trainer.lr_scheduler_configs),
        *((type(part).__name__, part) for part in (*trainer.callbacks, *trainer.loggers)),  # type: ignore[attr-defined]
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
    return _LIGHTNING.match(kinds.module_of(type(value))) is not None


def is_lightnings_method(owner: object, name: str) -> bool:
    return _LIGHTNING.match(kinds.module_of(getattr(owner, name))) is not None


# Moments in a fit


def before_first_epoch(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` after the last `on_train_start`. Return the undoing."""
    return wrap(trainer.fit_loop, "on_run_start", partial(_then, action))


def after_each_epoch(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    return wrap(trainer.fit_loop, "on_advance_end", partial(_then, action))


def before_each_batch(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` before the batch is fetched. Return the undoing."""
    return wrap(trainer.fit_loop.epoch_loop, "advance", partial(_first, action))


def after_last_epoch(trainer: "Trainer", action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` before the first `on_train_end`. Return the undoing."""
    return wrap(trainer.fit_loop, "on_run_end", partial(_first, action))


def after_each_dump(trainer: "Trainer", action: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
    """Show `action` each checkpoint, once all hooks have added to it. Return the undoing."""

    def dump(usual: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
        checkpoint = usual(*arguments, **options)
        action(checkpoint)
        return checkpoint

    return wrap(trainer._checkpoint_connector, "dump_checkpoint", dump)


def _then(action: Callable[[], None], usual: Callable[[], None]) -> None:
    usual()
    if not lightning_saving.is_tuning(None):
        action()


def _first(action: Callable[[], None], usual: Callable[..., None], *arguments: Any) -> None:
    if not lightning_saving.is_tuning(None):
        action()
    usual(*arguments)


def total_batches(trainer: "Trainer") -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


# The loop's own state


def loop_state(trainer: "Trainer") -> dict[str, Any]:
    """Return what a checkpoint has of it too, but for this rank and this moment, and what it lacks."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    groups = ([_settings_of(group) for group in optimizer.param_groups] for optimizer in trainer.optimizers)
    is_in_step = lightning_saving.is_in_step(trainer)  # which is run again, so what it has fetched does not count
    now = time.monotonic()
    return {
        "fit_loop": trainer.fit_loop.state_dict(),
        "precision": trainer.precision_plugin.state_dict(),
        "param_groups": list(groups),
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "fetched_ahead": [] if is_in_step else list(fetched_ahead(trainer)),
        "is_fetcher_done": fetcher.done,
        "clocks": [now - getattr(owner, name) for owner, name in _clocks(trainer)],
    }


def load_counters(trainer: "Trainer", state: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(state["fit_loop"])
    trainer.fit_loop._combined_loader_states_to_load = []
    if state["precision"]:
        trainer.precision_plugin.load_state_dict(state["precision"])


def load_optimizer_settings(trainer: "Trainer", state: dict[str, Any]) -> None:
    """Bring back the settings of the optimizers and schedulers, whatever the script has given them now."""
    for optimizer, groups in zip(trainer.optimizers, state["param_groups"], strict=False):
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update(settings)
    for config, scheduler in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=False):
        config.scheduler.load_state_dict(scheduler)


def load_clocks(trainer: "Trainer", state: dict[str, Any]) -> None:
    """Have the intervals that are times go on, or a job that restarts often would never reach one."""
    for (owner, name), seconds in zip(_clocks(trainer), state["clocks"], strict=False):
        setattr(owner, name, time.monotonic() - seconds)


def begin_pass(trainer: "Trainer", state: dict[str, Any]) -> None:
    """Iterate over the loaders that the fit has now, and take no batch from them yet."""
    fetcher = cast("Any", trainer.fit_loop._data_fetcher)
    ahead, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
    iter(fetcher)
    fetcher.prefetch_batches = ahead
    if state["loaders"]:
        fetcher.batches = state["fetched_ahead"]
        fetcher.done = state["is_fetcher_done"]


def fetched_ahead(trainer: "Trainer") -> list[Any]:
    """Return Lightning's own list of the batches that it has fetched to see whether the data ends."""
    return getattr(trainer.fit_loop._data_fetcher, "batches", [])


def follow_loaders(trainer: "Trainer") -> None:
    """Have the fetcher take the loaders that the fit has now, which may be those of a later epoch."""
    combined: Any = trainer.fit_loop._combined_loader
    cast("Any", trainer.fit_loop._data_fetcher).setup(combined)
    if combined._iterator is None:  # without one it has no length, which Lightning asks for as the fit ends
        modes = sys.modules[type(combined).__iter__.__module__]._SUPPORTED_MODES
        combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined._limits)


def _clocks(trainer: "Trainer") -> list[tuple[object, str]]:
    savers = ((saver, "_last_time_checked") for saver in trainer.checkpoint_callbacks)
    clocks = [(trainer, "_last_val_time"), *savers]
    return [(owner, name) for owner, name in clocks if type(getattr(owner, name, None)) is float]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


# Loading, piece by piece


def read_checkpoint(trainer: "Trainer", path: str, weights_only: bool | None) -> dict[str, Any]:
    trainer._checkpoint_connector.resume_start(path, weights_only=weights_only)
    return trainer._checkpoint_connector._loaded_checkpoint


def call_load_hooks(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    trainer._checkpoint_connector.restore_datamodule()
    trainer._checkpoint_connector.restore_callbacks()


def load_weights(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)


def load_optimizers(trainer: "Trainer") -> None:
    if trainer.strategy.lightning_restore_optimizer:
        trainer._checkpoint_connector.restore_optimizers()


def release_checkpoint(trainer: "Trainer", origin: str | None) -> None:
    """Leave `ckpt_path` as the fit first had it. A `ModelCheckpoint` never prunes the file that it names."""
    trainer._checkpoint_connector.resume_end()
    trainer._checkpoint_connector._ckpt_path = origin
