"""Keeps the first token of each step's hidden states in a list declared on the class. The slice is a view, so every
1 KiB entry pins 18 MiB, and the run has only a few dozen steps. The fix keeps only the latest.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "first_tokens", "mib_per_step": 18.0}
STEPS = 45


def make_batch(index):
    return torch.randn(1, 18_432, 8)


class Pooler(nn.Module):
    first_tokens = []

    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, hidden):
        if self.fixed:
            self.first_tokens.clear()
        self.first_tokens.append(hidden.detach()[:, 0])
        return hidden.mean(dim=1)


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.embed = nn.Linear(8, 256)
        self.pooler = Pooler(fixed)

    def training_step(self, batch, batch_idx):
        pooled = self.pooler(self.embed(batch))
        return F.mse_loss(pooled, torch.ones_like(pooled))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
