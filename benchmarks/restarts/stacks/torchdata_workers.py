"""A StatefulDataLoader of torchdata has two workers, which add random noise to the samples."""

import random

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, make_data, val_loader, write
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

MAY_BE_REFUSED = True


class Augmented(Dataset):
    def __init__(self):
        self.data = make_data(512, 1)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * random.random() * torch.randn(16), y


if __name__ == "__main__":
    L.seed_everything(0, workers=True)
    model = Base()
    loader = StatefulDataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=2)
    trainer = L.Trainer(max_epochs=4, **QUIET)
    trainer.fit(model, loader, val_loader())
    write(weights=digest(model), step=trainer.global_step)
