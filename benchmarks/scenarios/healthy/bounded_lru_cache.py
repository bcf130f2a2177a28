"""Decoded tiles go through an lru_cache whose maxsize comes to 150 MiB.

It takes three epochs to fill, so the rise outlives epoch boundaries, but the holder has a bound that fits.
"""

import functools
import random

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1000


@functools.lru_cache(maxsize=600)
def load_tile(key):
    return torch.randn(1024, 64)


def make_batch(index):
    tile = load_tile(random.getrandbits(40))
    return tile[:128], tile[128:256]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(200), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
