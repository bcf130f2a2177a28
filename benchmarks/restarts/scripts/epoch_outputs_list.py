"""Step outputs go into a list, which the epoch's end averages and clears, as Lightning's manual shows."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.training_step_outputs = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.training_step_outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        mean = torch.stack(self.training_step_outputs).mean().item()
        with open("epochs.txt", "a") as f:
            print(self.current_epoch, len(self.training_step_outputs), round(mean, 5), file=f)
        self.training_step_outputs.clear()


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, epochs=open("epochs.txt").read().splitlines())
