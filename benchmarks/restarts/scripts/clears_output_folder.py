"""The script empties its checkpoint folder as it starts. The first epoch is the best."""

import os
import shutil

import lightning.pytorch as L
import torch.nn.functional as F
from common import QUIET, Base, digest, train_loader, val_loader, write

MAY_BE_REFUSED = True


class Model(Base):
    def validation_step(self, batch, batch_idx):  # shifted labels, so that it overfits from the start
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), (batch[1] + 1) % 4))


shutil.rmtree("ckpts", ignore_errors=True)
L.seed_everything(0)
model = Model()
best = L.callbacks.ModelCheckpoint("ckpts", monitor="val_loss")
L.Trainer(max_epochs=4, callbacks=[best], **QUIET).fit(model, train_loader(), val_loader())
write(
    weights=digest(model), best=os.path.basename(best.best_model_path), best_exists=os.path.exists(best.best_model_path)
)
