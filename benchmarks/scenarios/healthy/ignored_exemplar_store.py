"""A continual learner keeps exemplars of every task on purpose, 200 MiB by the end, and says so with `ignore`.

The store grows through every epoch. It may be forecast, but is never to be called a leak.
"""

from collections import defaultdict

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 800


def make_batch(index):
    return torch.randn(512, 64), torch.randn(512, 64)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        self.exemplars = defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.exemplars[self.current_epoch].append(torch.stack(batch))
        old_x, old_y = self.exemplars[self.current_epoch // 2][batch_idx][:, :32]
        x, y = batch
        return F.mse_loss(self.net(x), y) + F.mse_loss(self.net(old_x), old_y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(160), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
        "guard": {"ignore": ["model.exemplars*"]},
    }
