"""Turns automatic collection off and collects every 120 steps, as large jobs do to keep their ranks in step.

Each step leaves a cycle, so memory is a sawtooth about 35 MiB high, in one long epoch, with a floor that does not rise.
"""

import gc

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1190


def make_batch(index):
    return torch.randn(512, 64), torch.randn(512, 64)


class ScheduledCollection(L.Callback):
    def on_train_start(self, trainer, pl_module):
        gc.disable()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        context = {"inputs": torch.cat(batch)}
        context["root"] = context
        if trainer.global_step % 120 == 0:
            gc.collect()

    def teardown(self, trainer, pl_module, stage):
        gc.enable()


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
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS, "callbacks": [ScheduledCollection()]},
        "compile": None,
    }
