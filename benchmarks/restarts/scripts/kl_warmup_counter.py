"""A counter on the module warms up a KL weight, as in a VAE. The leak is on the module too."""

import lightning.pytorch as L
import torch.nn.functional as F
from common import QUIET, Base, digest, leak, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.iteration = 0
        self.debug = []

    def training_step(self, batch, batch_idx):
        leak(self.debug)
        self.iteration += 1
        beta = min(1.0, self.iteration / 200)
        logits = self.net(batch[0])
        return F.cross_entropy(logits, batch[1]) + beta * logits.square().mean()


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, iteration=model.iteration)
