"""The loop's own state in a state file: what a checkpoint has too, but for this rank and this moment, and more."""

import time
from typing import TYPE_CHECKING, Any

from guardtrain.integrations.lightning.internals import counters, data, loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def read(trainer: "Trainer") -> dict[str, Any]:
    """Return the counters, the settings of the optimizers and schedulers, the batches fetched ahead, and the clocks."""
    groups = ([_settings_of(group) for group in optimizer.param_groups] for optimizer in trainer.optimizers)
    is_in_step = counters.is_in_step(trainer)  # that step is run again, so what it has fetched does not count
    now = time.monotonic()
    return {
        "fit_loop": trainer.fit_loop.state_dict(),
        "precision": trainer.precision_plugin.state_dict(),
        "param_groups": list(groups),
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "fetched_ahead": [] if is_in_step else list(data.fetched_ahead(trainer)),
        "is_fetcher_done": loops.fetcher_of(trainer).done,
        "clocks": [now - getattr(owner, name) for owner, name in _clocks(trainer)],
    }


def load_counters(trainer: "Trainer", state: dict[str, Any]) -> None:
    """Bring back the loop's counters and the gradient scaler, but not the loaders' own states."""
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
    """Bring back the time since the last timed validation or save, or a job that restarts often would reach none."""
    for (owner, name), seconds in zip(_clocks(trainer), state["clocks"], strict=False):
        setattr(owner, name, time.monotonic() - seconds)


def begin_pass(trainer: "Trainer", state: dict[str, Any]) -> None:
    """Iterate over the loaders that the fit has now, and take no batch from them yet."""
    fetcher = loops.fetcher_of(trainer)
    ahead = fetcher.prefetch_batches
    fetcher.prefetch_batches = 0
    iter(fetcher)
    fetcher.prefetch_batches = ahead
    if state["loaders"]:
        fetcher.batches = state["fetched_ahead"]
        fetcher.done = state["is_fetcher_done"]


def _clocks(trainer: "Trainer") -> list[tuple[object, str]]:
    savers = ((saver, "_last_time_checked") for saver in trainer.checkpoint_callbacks)
    clocks = [(trainer, "_last_val_time"), *savers]
    return [(owner, name) for owner, name in clocks if type(getattr(owner, name, None)) is float]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}
