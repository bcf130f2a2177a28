"""Validation keeps each batch's NumPy array in a dict until its end, and they are twice the room."""

import lightning.pytorch as L
import numpy as np
from common import QUIET, Base, digest, make_data, train_loader, write
from torch.utils.data import DataLoader


class Model(Base):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.scores = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append({"index": batch_idx, "mask": np.tile(self.net(batch[0]).numpy(), (2**15, 1))})

    def on_validation_epoch_end(self):
        self.scores.append([len(self.outputs), sum(float(output["mask"].mean()) for output in self.outputs)])
        self.outputs.clear()


L.seed_everything(0)
model = Model()
L.Trainer(max_epochs=2, **QUIET).fit(model, train_loader(), DataLoader(make_data(2048, 2), batch_size=8))
write(weights=digest(model), scores=model.scores)
