"""After a long flat warm-up, starts tracking feature drift with a moving average that lives in a closure. The average
is updated with gradients enabled, which chains each step's graph to it. The fix detaches the value.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "autograd_graph", "holder": "smooth_drift", "mib_per_step": 1.08}
STEPS = 1200
WARM_UP = 700


def make_batch(index):
    return torch.randn(256, 64), torch.randn(256, 64)


def make_smoother(decay):
    average = 0.0

    def smooth(value):
        nonlocal average
        average = decay * average + (1 - decay) * value
        return average

    return smooth


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.encoder = nn.Sequential(nn.Linear(64, 512), nn.Tanh())
        self.head = nn.Linear(512, 64)
        self.smooth_drift = make_smoother(0.99)

    def training_step(self, batch, batch_idx):
        x, y = batch
        features = self.encoder(x)
        if self.global_step >= WARM_UP:
            drift = (features - features.mean(dim=0)).square().mean()
            self.log("drift", self.smooth_drift(drift.detach() if self.fixed else drift).item())
        return F.mse_loss(self.head(features), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(100), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
