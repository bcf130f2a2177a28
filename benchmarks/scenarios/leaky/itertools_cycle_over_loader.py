"""Draws unlabelled batches from itertools.cycle(loader). The cycle saves every batch that it yields, and the loader is
far too long ever to wrap round. The fix is a generator that restarts the loader.
"""

import itertools

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "unlabelled", "mib_per_step": 0.5}
STEPS = 600


def make_batch(index):
    return torch.randn(128, 64), torch.randn(128, 64)


def make_unlabelled(index):
    return torch.randn(32, 4096)


def forever(loader):
    while True:
        yield from loader


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        loader = DataLoader(range(1_000_000), batch_size=None, collate_fn=make_unlabelled)
        self.unlabelled = forever(loader) if fixed else itertools.cycle(loader)

    def training_step(self, batch, batch_idx):
        x, y = batch
        crop = next(self.unlabelled)[:, :64]
        consistency = F.mse_loss(self.net(crop), self.net(crop + 0.1 * torch.randn_like(crop)))
        return F.mse_loss(self.net(x), y) + consistency

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(100), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
