"""It accumulates gradients, validates twice an epoch, and lowers its rate with ReduceLROnPlateau."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
        sched = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, factor=0.5)
        return {"optimizer": opt, "lr_scheduler": {"scheduler": sched, "monitor": "val_loss"}}


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, accumulate_grad_batches=3, val_check_interval=0.5, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, lr=trainer.optimizers[0].param_groups[0]["lr"])
