"""A streaming dataset shuffles through a pool that is a local of its running generator. It yields a random record but
forgets to take it out, so the pool holds the whole stream. The fix pops the record.
"""

import itertools

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

EXPECT = {"cause": "python_objects", "holder": "shuffle_pool", "mib_per_step": 0.5}
STEPS = 600


class Stream(IterableDataset):
    def __init__(self, fixed):
        self.fixed = fixed

    def __iter__(self):
        rng = np.random.default_rng(0)
        shuffle_pool = []
        for key in itertools.count():
            shuffle_pool.append({"key": f"shard/{key:09d}", "payload": rng.bytes(16_000)})
            if len(shuffle_pool) < 128:
                continue
            pick = rng.integers(len(shuffle_pool))
            record = shuffle_pool.pop(pick) if self.fixed else shuffle_pool[pick]
            values = np.frombuffer(record["payload"], dtype=np.uint8, count=128).astype(np.float32) / 255
            yield values[:64], values[64:]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(Stream(fixed), batch_size=32)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
