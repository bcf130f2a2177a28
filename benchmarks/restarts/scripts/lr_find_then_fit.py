"""Tuner.lr_find chooses the rate before the fit."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, val_loader, write
from lightning.pytorch.tuner import Tuner


class Model(Base):
    def __init__(self, lr=1e-3):
        super().__init__()
        self.lr = lr

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=3, **QUIET)
Tuner(trainer).lr_find(model, train_loader(), val_loader(), num_training=25, min_lr=1e-4, max_lr=0.1)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, lr=model.lr)
