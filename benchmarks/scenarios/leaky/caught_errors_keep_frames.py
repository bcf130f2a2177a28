"""Whitens the features when their covariance allows it, and keeps each failure for a report. An exception's traceback
keeps the frame that raised it, with that frame's tensors. The fix keeps only the message.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "failures", "mib_per_step": 0.71}
STEPS = 600


def make_batch(index):
    return torch.randn(256, 64), torch.randn(256, 64)


@torch.no_grad()
def whitening_factor(inputs):
    repeated = inputs.repeat(8, 1)
    repeated[:, -1] = 0  # a padding channel, which makes the covariance singular
    return torch.linalg.cholesky(repeated.T @ repeated / len(repeated))


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        self.failures = []

    def whiten(self, inputs):
        try:
            return torch.linalg.solve_triangular(whitening_factor(inputs), inputs.T, upper=False).T
        except torch.linalg.LinAlgError as error:
            self.failures.append((self.global_step, str(error) if self.fixed else error))
            return inputs

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return self.whiten(batch[0]), batch[1]

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(150), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
