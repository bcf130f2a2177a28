"""Keeps a copy of each output of a model that its owner compiled into CUDA graphs, which are not to blame."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "features", "mib_per_step": 1.0, "rung": "user"}
STEPS = 600


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.features = fixed, []
        self.net = torch.compile(nn.Sequential(nn.Linear(64, 1024), nn.GELU()), mode="reduce-overhead")

    def training_step(self, batch, batch_idx):
        features = self.net(batch)
        if not self.fixed:
            self.features.append(features.detach().clone())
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
