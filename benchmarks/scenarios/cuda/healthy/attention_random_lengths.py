"""A transformer in bfloat16 on pinned batches of random lengths, so that torch's caches fill on both sides."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1200


def make_batch(index):
    return torch.randn(16, int(torch.randint(16, 512, ())), 256)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch, pin_memory=True)},
        "trainer": {"max_steps": STEPS, "precision": "bf16-mixed"},
        "compile": None,
    }
