"""A bucket sampler calls random.shuffle on its own list. The result counts the distinct samples of every epoch."""

import random

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, make_data, write
from torch.utils.data import DataLoader, Sampler, TensorDataset


class Buckets(Sampler):
    def __init__(self, n):
        self.batches = [list(range(i, i + 8)) for i in range(0, n, 8)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class Model(Base):
    def training_step(self, batch, batch_idx):
        with open(f"epoch{self.current_epoch}.txt", "a") as f:
            print(*batch[2].tolist(), file=f)
        return super().training_step(batch, batch_idx)


L.seed_everything(0)
model = Model()
data = TensorDataset(*make_data(512, 1).tensors, torch.arange(512))
L.Trainer(max_epochs=4, **QUIET).fit(model, DataLoader(data, batch_sampler=Buckets(512)))
write(weights=digest(model), distinct=[len(set(open(f"epoch{e}.txt").read().split())) for e in range(4)])
