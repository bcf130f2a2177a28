"""It sets no seed, and calls random_split.

The result counts the validation samples that were trained on, which is 0 in any uninterrupted run.
"""

import lightning.pytorch as L
import torch
from common import QUIET, Base, make_data, write
from torch.utils.data import DataLoader, TensorDataset, random_split


class Model(Base):
    def training_step(self, batch, batch_idx):
        with open("trained_on.txt", "a") as f:
            print(*batch[2].tolist(), file=f)
        return super().training_step(batch, batch_idx)


data = TensorDataset(*make_data(640, 1).tensors, torch.arange(640))
train, val = random_split(data, [512, 128])
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(Model(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=16))
seen = set(map(int, open("trained_on.txt").read().split()))
write(step=trainer.global_step, validation_samples_trained_on=len(seen & set(val.indices)))
