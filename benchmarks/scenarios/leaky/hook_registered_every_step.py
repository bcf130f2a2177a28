"""Registers a forward hook in every step to compare the backbone's output with that step's target, and never removes
it. Each stale hook's closure keeps its target. The fix removes the hook after the forward pass.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "backbone", "mib_per_step": 0.71}
STEPS = 600


def make_batch(index):
    return torch.randn(256, 64), torch.randn(256, 64)


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.backbone = nn.Sequential(nn.Linear(64, 512), nn.Tanh())
        self.head = nn.Linear(512, 64)
        self.register_buffer("projection", torch.randn(64, 512) / 8)

    def training_step(self, batch, batch_idx):
        x, y = batch
        target = y @ self.projection
        gaps = {}

        def compare(module, inputs, output):
            if "backbone" not in gaps:
                gaps["backbone"] = F.mse_loss(output, target).item()

        handle = self.backbone.register_forward_hook(compare)
        loss = F.mse_loss(self.head(self.backbone(x)), y)
        if self.fixed:
            handle.remove()
        self.log("gap", gaps["backbone"])
        return loss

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
