"""training_step takes dataloader_iter. The result counts the distinct samples of each epoch."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, make_data, write
from torch.utils.data import DataLoader, TensorDataset

MAY_BE_REFUSED = True


class Model(Base):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        with open(f"epoch{self.current_epoch}.txt", "a") as f:
            print(*batch[2].tolist(), file=f)
        return super().training_step(batch, batch_idx)


L.seed_everything(0)
model = Model()
data = TensorDataset(*make_data(512, 1).tensors, torch.arange(512))
L.Trainer(max_epochs=4, **QUIET).fit(model, DataLoader(data, batch_size=8))
write(weights=digest(model), distinct=[len(set(open(f"epoch{e}.txt").read().split())) for e in range(4)])
