"""Asks for a logger named after each sample. The logging module keeps every logger ever made in a registry of its own,
so nothing in the program holds the memory. The fix uses one logger and puts the name in the message.
"""

import logging
import random

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "python_objects", "holder": "loggerDict", "mib_per_step": 0.3}
STEPS = 500


class Reader:
    def __init__(self, fixed):
        self.fixed = fixed

    def __call__(self, index):
        for _ in range(512):
            sample = f"{random.getrandbits(128):032x}"
            logging.getLogger("reader" if self.fixed else f"reader.{sample}").debug("decoded %s", sample)
        return torch.randn(512, 64), torch.randn(512, 64)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(125), batch_size=None, collate_fn=Reader(fixed))},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
