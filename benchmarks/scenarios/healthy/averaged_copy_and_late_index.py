"""Two unrelated one-off jumps of about 90 MiB, each in the middle of an epoch.

A callback first builds a retrieval index, and much later an averaged copy of it. Memory is flat otherwise.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1000


def make_batch(index):
    return torch.randn(128, 64), torch.randn(128, 64)


class Retrieval(L.Callback):
    def __init__(self):
        self.tables = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.global_step == 290:
            self.tables.append(torch.randn(360_000, 64))
        if trainer.global_step == 810:
            self.tables.append(self.tables[0].clone())
        if len(self.tables) == 2:
            live, averaged = self.tables
            averaged[batch_idx].lerp_(live[batch_idx], 0.01)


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
        "fit": {"train_dataloaders": DataLoader(range(125), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS, "callbacks": [Retrieval()]},
        "compile": None,
    }
