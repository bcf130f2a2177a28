"""The collate function mixes each batch with an earlier one, and keeps all earlier ones to choose from. It runs in a
persistent worker, so the main process sees an empty list. The fix keeps the last few.
"""

import random

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "dataloader_workers", "holder": None, "mib_per_step": 0.5}
STEPS = 750


class Mixup:
    def __init__(self, fixed):
        self.fixed = fixed
        self.bank = []

    def __call__(self, index):
        images = torch.randn(32, 4096)
        self.bank.append(images)
        if self.fixed:
            del self.bank[:-8]
        mixed = 0.8 * images[:, :128] + 0.2 * random.choice(self.bank)[:, :128]
        return mixed[:, :64].clone(), mixed[:, 64:].clone()


def make_loader(fixed):
    return DataLoader(range(150), batch_size=None, collate_fn=Mixup(fixed), num_workers=1, persistent_workers=True)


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
        "fit": {"train_dataloaders": make_loader(fixed)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
