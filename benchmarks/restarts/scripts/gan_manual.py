"""A GAN has manual optimization and two optimizers, and no state of its own."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, digest, leak, train_loader, val_loader, write
from torch import nn


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.g = nn.Linear(4, 16)
        self.d = nn.Linear(16, 1)

    def training_step(self, batch, batch_idx):
        leak()
        g_opt, d_opt = self.optimizers()
        fake = self.g(torch.randn(8, 4))
        d_opt.zero_grad()
        self.manual_backward(F.softplus(-self.d(batch[0])).mean() + F.softplus(self.d(fake.detach())).mean())
        d_opt.step()
        g_opt.zero_grad()
        self.manual_backward(F.softplus(-self.d(fake)).mean())
        g_opt.step()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.g.parameters()), torch.optim.Adam(self.d.parameters())


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step)
