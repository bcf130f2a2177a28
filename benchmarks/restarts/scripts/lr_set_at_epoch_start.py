"""The learning rate is halved by hand in on_train_epoch_start. It has no state of its own."""

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def on_train_epoch_start(self):
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] *= 0.5


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, lr=trainer.optimizers[0].param_groups[0]["lr"])
