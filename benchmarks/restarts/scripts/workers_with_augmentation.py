"""Two persistent workers augment at random. It has no state of its own."""

import random

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, make_data, val_loader, write
from torch.utils.data import DataLoader, Dataset


class Augmented(Dataset):
    def __init__(self):
        self.data = make_data(512, 1)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, i):
        x, y = self.data[i]
        return x + 0.1 * torch.randn(16) * random.random(), y


L.seed_everything(0, workers=True)
model = Base()
loader = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
L.Trainer(max_epochs=3, **QUIET).fit(model, loader, val_loader())
write(weights=digest(model))
