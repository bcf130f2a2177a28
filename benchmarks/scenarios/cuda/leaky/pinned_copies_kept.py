"""Keeps outputs that it copied to the host without blocking, which puts them in page-locked memory."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "features", "mib_per_step": 1.0}
STEPS = 600


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.features = fixed, []
        self.net = nn.Linear(64, 1024)

    def training_step(self, batch, batch_idx):
        features = self.net(batch)
        self.features.append(features.detach().to("cpu", non_blocking=True))
        if self.fixed:
            self.features.clear()
        return F.mse_loss(features[:, :64], batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader([torch.randn(256, 64)] * STEPS, batch_size=None)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
