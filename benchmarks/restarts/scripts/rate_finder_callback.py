"""Lightning's LearningRateFinder searches again whenever a fit starts."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.lr = 1e-3

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


L.seed_everything(0)
model = Model()
finder = L.callbacks.LearningRateFinder(min_lr=1e-4, max_lr=0.1, num_training_steps=25)
trainer = L.Trainer(max_epochs=3, callbacks=[finder], **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, lr=model.lr)
