"""It stops early, and keeps the best weights in a folder of their own. It has no state of its own."""

import os

import lightning.pytorch as L
import torch.nn.functional as F
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def validation_step(self, batch, batch_idx):  # shifted labels, so that it overfits from the start
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), (batch[1] + 1) % 4))


L.seed_everything(0)
model = Model()
best = L.callbacks.ModelCheckpoint("ckpts", monitor="val_loss", save_weights_only=True)
trainer = L.Trainer(max_epochs=10, callbacks=[best, L.callbacks.EarlyStopping("val_loss", patience=3)], **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(
    weights=digest(model),
    step=trainer.global_step,
    best=os.path.basename(best.best_model_path),
    files=sorted(os.listdir("ckpts")),
)
