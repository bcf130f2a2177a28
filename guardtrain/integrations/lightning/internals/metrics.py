"""Saving and restoring what `self.log(on_epoch=True)` has added up in an epoch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from guardtrain.patching.patches import Patches
from guardtrain.resume.position.stored import EpochSums

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def epoch_sums(trainer: "Trainer") -> EpochSums:
    """Return this epoch's sums of the plain numbers that are logged. A torchmetrics `Metric` has its own state."""
    sums: EpochSums = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.has_reset:
            sums[key] = {
                "value": float(result.value),
                "count": float(result.cumulated_batch_size) if result.meta.is_mean_reduction else None,
                "names": sorted({result.meta.name, result.meta.forked_name(False)}),
                "is_synced": result.meta.sync.should,
            }
    return sums


def add_on_to(trainer: "Trainer", patches: Patches, sums: EpochSums) -> None:
    """Have each logged number start from its saved sum, when it is first logged in this epoch."""
    results = trainer.fit_loop.epoch_loop._results
    due = dict(sums)
    epoch = trainer.current_epoch

    def update(usual: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        earlier = due.pop(key, None)
        if earlier and trainer.current_epoch == epoch and results[key].is_tensor:
            result: Any = results[key]
            result.value = torch.full_like(result.value, earlier["value"])
            if earlier["count"] is not None and result.meta.is_mean_reduction:
                result.cumulated_batch_size = torch.full_like(result.cumulated_batch_size, earlier["count"])
        usual(key, *args, **kwargs)

    patches.wrap(results, "update_metrics", update)


def conclude(trainer: "Trainer", own: EpochSums, of_all_ranks: Sequence[EpochSums]) -> None:
    """Give the means of an epoch with no batch left to the schedulers and callbacks that are waiting for them."""
    for key, saved in own.items():
        shares = [saved]
        if saved["is_synced"]:
            shares = [sums[key] for sums in of_all_ranks if key in sums]
        if saved["count"]:
            result = _total(shares, "value") / _total(shares, "count")
        elif len(shares) == 1:
            result = _total(shares, "value")
        else:
            continue  # it is not known how the ranks' values are reduced
        trainer._logger_connector._callback_metrics.update(dict.fromkeys(saved["names"], result))


def _total(shares: list[dict[str, Any]], name: str) -> torch.Tensor:
    return torch.tensor([share[name] or 0.0 for share in shares]).sum()
