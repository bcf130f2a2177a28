"""Keeps every sample's loss as a Python float for the whole run.

The list never stops growing and reaches three quarters of a million objects, but the rise stays well under 64 MiB.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1500


def make_batch(index):
    return torch.randn(512, 64), torch.randn(512, 64)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        self.sample_losses = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        losses = F.mse_loss(self.net(x), y, reduction="none").mean(dim=1)
        self.sample_losses.extend(losses.tolist())
        return losses.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(150), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
