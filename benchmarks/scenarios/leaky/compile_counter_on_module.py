"""A compiled layer anneals its temperature from an integer attribute that changes every few steps. Dynamo treats the
integer as a constant, and the recompile limit was raised, so each value adds a graph. The fix keeps it in a buffer.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "compile", "holder": None, "mib_per_step": 0.14, "cure": True}
STEPS = 300


def make_batch(index):
    return torch.randn(16, 64), torch.randn(16, 64)


class AnnealedGate(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.score = nn.Linear(64, 64)
        if fixed:
            self.register_buffer("stage", torch.tensor(0))
        else:
            self.stage = 0

    def forward(self, x):
        return x + x * torch.sigmoid(self.score(x) * (1 + self.stage / 50))


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.gates = nn.Sequential(*(AnnealedGate(fixed) for _ in range(3)))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.gates(x), y)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 6 == 5:
            for gate in self.gates:
                gate.stage += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
        "guard": {"compile": {"backend": "aot_eager", "recompile_limit": 256}, "max_growth": "16MiB"},
    }
