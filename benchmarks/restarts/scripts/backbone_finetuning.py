"""Lightning's BackboneFinetuning unfreezes at epoch 1, and raises the backbone's rate in every epoch."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, Base, digest, leak, train_loader, val_loader, write
from torch import nn


class Model(Base):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, 16), nn.ReLU())

    def training_step(self, batch, batch_idx):
        leak()
        return F.cross_entropy(self.net(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(filter(lambda p: p.requires_grad, self.parameters()), lr=3e-3)


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, callbacks=[L.callbacks.BackboneFinetuning(1)], **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(
    weights=digest(model),
    step=trainer.global_step,
    backbone=digest(model.backbone),
    lrs=[g["lr"] for g in trainer.optimizers[0].param_groups],
)
