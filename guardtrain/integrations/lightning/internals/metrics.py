"""Carrying what `self.log(on_epoch=True)` has added up in an epoch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from guardtrain.patching.wrapping import wrap
from guardtrain.resume.position.stored import EpochSums

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def epoch_sums(trainer: "Trainer") -> EpochSums:
    """Of plain numbers. A torchmetrics `Metric` has its own state."""
    sums: EpochSums = {}
    for key, each in trainer.fit_loop.epoch_loop._results.items():
        if each.is_tensor and each.meta.on_epoch and not each.has_reset:
            count = float(each.cumulated_batch_size) if each.meta.is_mean_reduction else None
            names = sorted({each.meta.name, each.meta.forked_name(False)})
            sums[key] = {"value": float(each.value), "count": count, "names": names, "is_synced": each.meta.sync.should}
    return sums


def add_on_to(trainer: "Trainer", sums: EpochSums) -> Callable[[], None]:
    """Each starts from its sum when it is first logged in this epoch. Returns the undoing."""
    results, due, epoch = trainer.fit_loop.epoch_loop._results, dict(sums), trainer.current_epoch

    def update(usual: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        if (earlier := due.pop(key, None)) and trainer.current_epoch == epoch and results[key].is_tensor:
            metric: Any = results[key]
            metric.value = torch.full_like(metric.value, earlier["value"])
            if earlier["count"] is not None and metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = torch.full_like(metric.cumulated_batch_size, earlier["count"])
        usual(key, *args, **kwargs)

    return wrap(results, "update_metrics", update)


def conclude(trainer: "Trainer", own: EpochSums, of_all_ranks: Sequence[EpochSums]) -> None:
    """For an epoch with no batch left: give its means to the schedulers and callbacks that are waiting for them."""
    for key, each in own.items():
        parts = [sums[key] for sums in of_all_ranks if key in sums] if each["is_synced"] else [each]
        if each["count"] or len(parts) == 1:
            value, count = (torch.tensor([part[name] or 0.0 for part in parts]).sum() for name in ("value", "count"))
            result = value / count if each["count"] else value
            trainer._logger_connector._callback_metrics.update(dict.fromkeys(each["names"], result))
