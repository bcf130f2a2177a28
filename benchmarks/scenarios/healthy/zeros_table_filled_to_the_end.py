"""A callback allocates a 250 MiB NumPy table of zeros before training and writes one row a step.

RSS rises through every epoch, up to the last step, but only by the first touch of memory allocated earlier.
"""

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1000


def make_batch(index):
    return torch.randn(512, 64), torch.randn(512, 64)


class Dynamics(L.Callback):
    def __init__(self):
        self.table = np.zeros((STEPS, 1024, 64), dtype=np.float32)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.table[trainer.global_step - 1] = torch.cat(batch).numpy()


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
        "trainer": {"max_steps": STEPS, "callbacks": [Dynamics()]},
        "compile": None,
    }
