"""A leaking script that knows nothing of guardtrain, for cases.py. It prints a digest of each fit's weights."""

import argparse
import hashlib
import os
import random

import lightning.pytorch as L
import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

SAMPLES = 600


class Augmented(Dataset):
    def __init__(self, leak_mib=0.0):
        self.inputs = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(1))
        self.leak_mib, self.kept = leak_mib, []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        self.kept.append(torch.ones(int(self.leak_mib * 2**18)))
        return number, self.inputs[number] * random.uniform(0.9, 1.1) + 0.1 * torch.randn(8)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, random.sample(range(SAMPLES), SAMPLES))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 8))
        self.kept, self.seen = [], []

    def training_step(self, batch, batch_idx):
        numbers, inputs = batch
        self.seen += numbers.tolist()
        self.kept.append(torch.ones(int(float(os.environ.get("LEAK_MIB", 0)) * 2**18) * self.trainer.world_size))
        return F.mse_loss(self.net(inputs), inputs)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.net(batch[1]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--workers", 0), ("--devices", 1), ("--folds", 1), ("--epochs", 3)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    L.seed_everything(0)
    for fold in range(args.folds):
        data = Stream() if args.stream else Augmented(float(os.environ.get("WORKER_LEAK_MIB", 0)))
        data = Subset(data, range(fold, SAMPLES, args.folds)) if args.folds > 1 else data
        loader = DataLoader(data, batch_size=4, shuffle=not args.stream, num_workers=args.workers)
        options = {"accumulate_grad_batches": 2, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator=args.accelerator, devices=args.devices, max_epochs=args.epochs, **options)
        trainer.fit(model := Model(), loader, DataLoader(Subset(Augmented(), range(16)), batch_size=4))
        weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))
        trainer.print(f"fold {fold} {weights.hexdigest()[:12]}", flush=True)
        model.kept.clear()
    memory = psutil.Process().memory_info()
    trainer.print(f"seen {len(model.seen)} {len(set(model.seen))}\nused {memory.rss - memory.shared}")


if __name__ == "__main__":
    main()
