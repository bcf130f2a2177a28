"""An IterableDataset has a shuffle buffer that draws from the global `random`, and the fit has max_steps."""

import random

import lightning.pytorch as L
from common import QUIET, Base, digest, make_data, write
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        pool = []
        for sample in make_data(4000, 1):
            pool.append(sample)
            if len(pool) > 100:
                yield pool.pop(random.randrange(len(pool)))


L.seed_everything(0)
model = Base()
L.Trainer(max_steps=256, **QUIET).fit(model, DataLoader(Stream(), batch_size=8))
write(weights=digest(model))
