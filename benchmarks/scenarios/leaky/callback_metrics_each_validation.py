"""A callback updates a MetricCollection during validation and logs the computed numbers, so Lightning never resets it.
One of its two metrics stores every prediction. The fix resets the collection after each validation run.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CosineSimilarity, MeanAbsoluteError, MetricCollection

EXPECT = {"cause": "metric_state", "holder": "cosine", "mib_per_step": 0.75}
STEPS = 600


def make_batch(index):
    return torch.randn(128, 64), torch.randn(128, 64)


def make_val_batch(index):
    return torch.randn(2048, 64), torch.randn(2048, 64)


class Scores(L.Callback):
    def __init__(self, fixed):
        self.fixed = fixed
        self.val_scores = MetricCollection({"mae": MeanAbsoluteError(), "cosine": CosineSimilarity("mean")})

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.val_scores.update(outputs, batch[1])

    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.log("val_mae", self.val_scores["mae"].compute())
        if self.fixed:
            self.val_scores.reset()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {
            "train_dataloaders": DataLoader(range(200), batch_size=None, collate_fn=make_batch),
            "val_dataloaders": DataLoader(range(20), batch_size=None, collate_fn=make_val_batch),
        },
        "trainer": {"max_steps": STEPS, "val_check_interval": 40, "callbacks": [Scores(fixed)]},
        "compile": None,
    }
