"""A metric stores every prediction, 100 MiB an epoch, and Lightning resets it because the metric object is logged.

The run stops late in its fourth epoch, on a rise that the three before it gave back.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CosineSimilarity

STEPS = 780


def make_batch(index):
    return torch.randn(1024, 64), torch.randn(1024, 64)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        self.cosine = CosineSimilarity("mean")

    def training_step(self, batch, batch_idx):
        x, y = batch
        prediction = self.net(x)
        self.cosine.update(prediction.detach(), y)
        self.log("cosine", self.cosine, on_step=False, on_epoch=True)
        return F.mse_loss(prediction, y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(200), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
