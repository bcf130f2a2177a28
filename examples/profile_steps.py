"""Trace two steps of a fit: python examples/profile_steps.py, then tensorboard --logdir lightning_logs"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from guardtrain import MemoryProfiler


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 10))

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    data = TensorDataset(torch.randn(2560, 64), torch.randint(10, (2560,)))
    trainer = L.Trainer(max_epochs=1, callbacks=[MemoryProfiler(steps=[0, 5])])
    trainer.fit(Classifier(), DataLoader(data, batch_size=256))
