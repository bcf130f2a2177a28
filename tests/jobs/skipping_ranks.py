"""Two ranks under DDP, of which the last fails to allocate. Each writes what it saw to rankN.json."""

import json
import os
import sys
from pathlib import Path

import lightning.pytorch as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from guardtrain import MemoryGuard
from tests.training import batches, make_trainer


def run_out(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


class Failing(L.LightningModule):
    """`failures` has the phase by batch. Its gradients fill several of DDP's buckets."""

    def __init__(self, failures, *, syncs=False, has_unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(16, 600), nn.BatchNorm1d(600), nn.Linear(600, 600))
        self.last = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 16))
        self.unused = nn.Linear(1, 1) if has_unused else None
        self.failures, self.syncs, self.sums = failures, syncs, []

    def training_step(self, batch, batch_idx):
        phase = self.failures.get(batch_idx) if self.global_rank == self.trainer.world_size - 1 else None
        hidden = self.first(batch + self.global_rank)
        if phase == "forward":
            run_out()
        elif phase == "backward":
            hidden.register_hook(run_out)
        loss = self.last(hidden).square().mean()
        self.log("loss", loss, sync_dist=self.syncs)
        return loss

    def on_train_batch_end(self, *_):
        self.sums.append(sum(each.double().sum().item() for each in self.parameters()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


FAILURES = {1: "backward", 2: "forward", 4: "backward", 7: "forward", 8: "forward", 9: "backward"}
CASES = {
    "plain": ({}, {}, {}),
    "accumulated": ({}, {"gradient_as_bucket_view": True}, {"accumulate_grad_batches": 2}),
    "unused": ({"has_unused": True}, {"find_unused_parameters": True}, {}),
}


def train(model, guard, strategy, options):
    ddp = DDPStrategy(bucket_cap_mb=1, **strategy)
    make_trainer(guard, devices=2, strategy=ddp, max_epochs=1, **options).fit(model, batches(24))


if __name__ == "__main__":
    seen = {}
    for name, (of_model, *options) in CASES.items():
        train(model := Failing(FAILURES, **of_model), guard := MemoryGuard(on_oom="skip"), *options)
        seen[name] = {"sums": model.sums, "skips": [(e.rank, e.message) for e in guard.events if e.kind == "skip"]}
    try:
        train(Failing({3: "forward"}, syncs=True), guard := MemoryGuard(on_oom="skip"), {}, {})
    except RuntimeError:
        seen["syncs"] = [(each.kind, each.message) for each in guard.events]
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    sys.stdout.flush()
    os._exit(0)  # the other rank is waiting in a collective, until this one's sockets close
