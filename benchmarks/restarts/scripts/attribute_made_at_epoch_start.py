"""It keeps running sums, which on_train_epoch_start creates."""

import lightning.pytorch as L
import torch.nn.functional as F
from common import QUIET, Base, digest, leak, train_loader, val_loader, write


class Model(Base):
    def on_train_epoch_start(self):
        self.correct = self.total = 0

    def training_step(self, batch, batch_idx):
        leak()
        logits = self.net(batch[0])
        self.correct += (logits.argmax(1) == batch[1]).sum().item()
        self.total += len(logits)
        return F.cross_entropy(logits, batch[1])


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, last_accuracy=model.correct / model.total)
