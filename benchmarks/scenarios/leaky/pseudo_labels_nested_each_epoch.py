"""The datamodule adds fresh pseudo-labels after every epoch by wrapping its current dataset, not the labelled one, so
all earlier rounds stay alive in a chain of ConcatDatasets. The fix wraps the labelled set.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, TensorDataset

EXPECT = {"cause": "retained_tensors", "holder": "train_set", "mib_per_step": 0.59}
STEPS = 600


class SelfTraining(L.LightningDataModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.labelled = TensorDataset(torch.randn(512, 64), torch.randn(512, 64))
        self.train_set = self.labelled

    @torch.no_grad()
    def relabel(self, net):
        inputs = torch.randn(24_000, 64)
        guessed = TensorDataset(inputs, net(inputs))
        self.train_set = ConcatDataset([self.labelled if self.fixed else self.train_set, guessed])

    def train_dataloader(self):
        sampler = RandomSampler(self.train_set, replacement=True, num_samples=20 * 32)
        return DataLoader(self.train_set, batch_size=32, sampler=sampler)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 64)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def on_train_epoch_end(self):
        self.trainer.datamodule.relabel(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"datamodule": SelfTraining(fixed)},
        "trainer": {"max_steps": STEPS, "reload_dataloaders_every_n_epochs": 1},
        "compile": None,
    }
