"""Empty a cache of your own when the guard finds it growing. Copy this file next to your script, and edit it.

Example::

    guard = MemoryGuard()
    L.Trainer(callbacks=[guard, EmptyCacheOnGrowth(guard, "cache")])
"""

from operator import attrgetter
from typing import Any

import lightning.pytorch as L

from guardtrain import MemoryGuard


class EmptyCacheOnGrowth(L.Callback):
    """The guard tells of a growth once, so the length that the cache has then becomes its bound.

    Args:
        guard: The Trainer's guard.
        attribute: Where the LightningModule keeps the cache, such as ``"encoder.cache"``. It needs `len` and `clear`.
    """

    def __init__(self, guard: MemoryGuard, attribute: str) -> None:
        self.guard, self.attribute = guard, attribute
        self.most_entries: int | None = None

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        cache = attrgetter(self.attribute)(pl_module)
        if self.most_entries is None and any(self._is_cache(each.holder) for each in self.guard.diagnoses):
            self.most_entries = len(cache)
        if self.most_entries is not None and len(cache) >= self.most_entries:
            cache.clear()

    def _is_cache(self, holder: str | None) -> bool:
        path = f"model.{self.attribute}"
        return holder is not None and (holder == path or holder.startswith((f"{path} ", f"{path}.", f"{path}[")))
