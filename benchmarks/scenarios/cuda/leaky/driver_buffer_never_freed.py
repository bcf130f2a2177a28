"""A stand-in for a CUDA library that takes a workspace from the driver on each call, and never frees it."""

import ctypes

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "native", "holder": None, "mib_per_step": 2.0}
STEPS = 400


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.driver = fixed, ctypes.CDLL("libcuda.so.1")
        self.net = nn.Linear(64, 64)

    def training_step(self, batch, batch_idx):
        output, workspace = self.net(batch), ctypes.c_uint64()
        assert self.driver.cuMemAlloc_v2(ctypes.byref(workspace), ctypes.c_size_t(2 * 2**20)) == 0
        if self.fixed:
            self.driver.cuMemFree_v2(workspace)
        return F.mse_loss(output, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader([torch.randn(256, 64)] * STEPS, batch_size=None)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
