"""A compiled model is fed by a thread that reads two shards for each one used, until its queue is full.

The queue gains 125 MiB during the first epoch and then stays level, while the other thread keeps changing it.
"""

import queue
import threading

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 1050


class ReadAhead:
    def __init__(self):
        self.shards = queue.Queue(maxsize=250)
        self.requests = threading.Semaphore(2)
        threading.Thread(target=self.read, daemon=True).start()

    def read(self):
        rng = np.random.default_rng(0)
        while self.requests.acquire():
            self.shards.put(rng.random((2048, 64), dtype=np.float32))

    def __call__(self, index):
        self.requests.release(2)
        shard = self.shards.get()
        return torch.tensor(shard[:128]), torch.tensor(shard[128:256])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(350), batch_size=None, collate_fn=ReadAhead())},
        "trainer": {"max_steps": STEPS},
        "compile": None,
        "guard": {"compile": {"backend": "aot_eager"}},
    }
