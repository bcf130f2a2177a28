"""A job that leaks on one rank, and still reaches its last step.

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node 2 --max-restarts 10 examples/long_job.py

Near the limit, the guard saves a checkpoint and raises. torchrun restarts the job, which resumes at the same sample.
"""

import argparse
import os

import lightning.pytorch as L
import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard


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
        return DataLoader(torch.randn(100 * self.trainer.world_size, 256, 64), shuffle=True)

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
    budget = memory.rss - getattr(memory, "shared", 0) + 250 * 2**20
    # This leak could be moved to disk. spill=False shows what happens to one that cannot.
    guard = MemoryGuard(host_limit=budget, spill=False, resume=True, dirpath=args.dirpath)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        callbacks=[guard],
        default_root_dir=args.dirpath,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder())
    trainer.print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
