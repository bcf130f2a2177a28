"""Each step's output is kept, scored at the epoch's end and cleared. An epoch's outputs are twice the room."""

import lightning.pytorch as L
import torch.nn.functional as F
from common import QUIET, Base, digest, train_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.scores = []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.outputs.append(logits.detach().repeat(2**15, 1))
        return F.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        self.scores.append([len(self.outputs), sum(output.double().mean().item() for output in self.outputs)])
        self.outputs.clear()


L.seed_everything(0)
model = Model()
L.Trainer(max_epochs=2, **QUIET).fit(model, train_loader(2048))
write(weights=digest(model), scores=model.scores)
