"""Step outputs are stacked at the epoch's end. An epoch has two steps, so a restart is likely to come at its edge."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("epoch_loss", torch.stack(self.outputs).mean())
        self.outputs.clear()


L.seed_everything(0)
model = Model()
L.Trainer(max_epochs=128, enable_checkpointing=False, **QUIET).fit(model, train_loader(16))
write(weights=digest(model))
