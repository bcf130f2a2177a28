"""It sets no seed, and splits by np.random.permutation, as sklearn's train_test_split does.

The result counts the validation samples that were trained on.
"""

import lightning.pytorch as L
import numpy as np
import torch
from common import QUIET, Base, make_data, write
from torch.utils.data import DataLoader, TensorDataset


class Model(Base):
    def training_step(self, batch, batch_idx):
        with open("trained_on.txt", "a") as f:
            print(*batch[2].tolist(), file=f)
        return super().training_step(batch, batch_idx)


x, y = make_data(640, 1).tensors
order = torch.from_numpy(np.random.permutation(640))
train, val = (TensorDataset(x[part], y[part], part) for part in (order[:512], order[512:]))
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(Model(), DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=16))
seen = set(map(int, open("trained_on.txt").read().split()))
write(step=trainer.global_step, validation_samples_trained_on=len(seen & set(order[512:].tolist())))
