"""A callback journals every batch to an SQLite database that was opened in memory. The pages belong to the C library,
so no Python object or tensor multiplies. The fix deletes all but the last few rows.
"""

import sqlite3

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "native", "holder": None, "mib_per_step": 0.42}
STEPS = 600


def make_batch(index):
    return torch.randn(768, 64), torch.randn(768, 64)


class Journal(L.Callback):
    def __init__(self, fixed):
        self.fixed = fixed
        self.database = sqlite3.connect(":memory:")
        self.database.execute("CREATE TABLE batches (step INTEGER PRIMARY KEY, content BLOB)")

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        with self.database:
            content = torch.cat(batch).numpy().tobytes()
            self.database.execute("INSERT INTO batches VALUES (?, ?)", (trainer.global_step, content))
            if self.fixed:
                self.database.execute("DELETE FROM batches WHERE step < ?", (trainer.global_step - 8,))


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
        "fit": {"train_dataloaders": DataLoader(range(150), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS, "callbacks": [Journal(fixed)]},
        "compile": None,
    }
