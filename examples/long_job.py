"""A job that leaks on one rank, and still reaches its last step.

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 --max-restarts 10 examples/long_job.py

Near its limit the guard saves and raises. torchrun starts the job again, and it resumes from the newest checkpoint.
"""

import argparse
import os

import lightning.pytorch as L
import psutil
import torch
import torch.nn.functional as F
from torch import nn

from guardtrain import MemoryGuard, latest_checkpoint


class Batches:
    """A stateful loader: checkpoints keep its place, so a resumed epoch carries on where it stopped."""

    def __init__(self, count, seed):
        self.count, self.seed, self.position = count, seed, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        self.position %= self.count
        while self.position < self.count:
            self.position += 1
            yield torch.randn(256, 64, generator=torch.Generator().manual_seed(self.seed + self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 1024), nn.Linear(1024, 64)
        self.codes = []

    def training_step(self, batch, batch_idx):
        code = self.encoder(batch).tanh()
        if self.global_rank == self.trainer.world_size - 1:
            self.codes.append(code.detach())  # the leak: 1 MiB a step
        return F.mse_loss(self.decoder(code), batch)

    def train_dataloader(self):
        return Batches(100, seed=1000 * self.global_rank)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--dirpath", default="runs/long_job")
    args = parser.parse_args()

    L.seed_everything(0)
    # A small budget, so that the example stops soon. Leave host_limit out, and the real limit is used.
    memory = psutil.Process().memory_info()
    guard = MemoryGuard(host_limit=memory.rss - getattr(memory, "shared", 0) + 250 * 2**20, dirpath=args.dirpath)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        callbacks=[guard],
        default_root_dir=args.dirpath,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(), ckpt_path=latest_checkpoint(args.dirpath))
    trainer.print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
