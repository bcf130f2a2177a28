"""Two ranks, of which the second keeps more than its limit."""

import json

from guardtrain import MemoryGuard
from tests.training import MIB, Model, block, fit, used_now


def keep_on_rank_one(model, output):
    if model.global_rank == 1:
        model.kept.append(block(2))


fit(Model(), MemoryGuard(), steps=2)
guard = MemoryGuard(host_limit=used_now() + 120 * MIB, spill="spill")
fit(Model(keep_on_rank_one), guard, steps=110, epoch=220, devices=2, strategy="ddp_fork")
print(json.dumps([event.rank for event in guard.events if event.kind == "spill"]))
