"""The module has a bounded replay buffer, from which every step draws."""

import random
from collections import deque

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, Base, digest, leak, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.buffer = deque(maxlen=150)

    def training_step(self, batch, batch_idx):
        leak()
        self.buffer.append(batch)
        x, y = random.choice(self.buffer)
        return F.cross_entropy(self.net(torch.cat([batch[0], x])), torch.cat([batch[1], y]))


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
labels = [y.tolist() for _, y in model.buffer]
write(weights=digest(model), step=trainer.global_step, labels=labels)
