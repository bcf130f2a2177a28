"""This control has dropout, shuffling, a schedule and a best checkpoint, which it tests."""

import os

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), lr=1e-2)
        sched = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": opt, "lr_scheduler": {"scheduler": sched, "interval": "step"}}


L.seed_everything(0)
model = Model()
best = L.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
trainer = L.Trainer(max_epochs=4, callbacks=[best, L.callbacks.EarlyStopping("val_loss", patience=5)], **QUIET)
trainer.fit(model, train_loader(), val_loader())
final = digest(model)
loss = trainer.callback_metrics["train_loss"].item()
test = trainer.test(model, val_loader(), ckpt_path="best", verbose=False)
write(weights=final, train_loss=round(loss, 5), best=os.path.basename(best.best_model_path), test=test)
