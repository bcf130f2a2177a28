"""An Accuracy of torchmetrics is updated in every step and logged for the epoch, as its manual says."""

import lightning.pytorch as L
import torch.nn.functional as F
import torchmetrics
from common import QUIET, Base, digest, leak, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.acc = torchmetrics.Accuracy(task="multiclass", num_classes=4)

    def training_step(self, batch, batch_idx):
        leak()
        logits = self.net(batch[0])
        self.acc(logits, batch[1])
        self.log("train_acc", self.acc, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        with open("epochs.txt", "a") as f:
            print(self.current_epoch, round(self.trainer.callback_metrics["train_acc"].item(), 5), file=f)


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, epochs=open("epochs.txt").read().splitlines())
