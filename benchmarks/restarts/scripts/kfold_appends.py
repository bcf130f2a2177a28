"""Three folds run in one script. They append their scores to scores.csv, and the result is read from that file."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, make_data, write
from torch.utils.data import DataLoader, TensorDataset

MAY_BE_REFUSED = True


x, y = make_data(480, 1).tensors
for fold in range(3):
    L.seed_everything(fold)
    held = torch.arange(480) % 3 == fold
    model = Base()
    trainer = L.Trainer(max_epochs=1, **QUIET)
    train = TensorDataset(x[~held], y[~held])
    val = TensorDataset(x[held], y[held])
    trainer.fit(model, DataLoader(train, batch_size=5, shuffle=True), DataLoader(val, batch_size=16))
    with open("scores.csv", "a") as f:
        print(fold, round(trainer.callback_metrics["val_loss"].item(), 5), sep=",", file=f)
write(scores=open("scores.csv").read().split())
