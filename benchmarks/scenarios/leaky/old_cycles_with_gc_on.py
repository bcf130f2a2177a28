"""Keeps the last few search trees, whose nodes point back at their parents. The collector is on, but a tree reaches the
oldest generation before it is dropped, and full collections are rare in a large process. The fix makes the link to the
parent weak.
"""

import gc
import weakref
from collections import deque

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "reference_cycles", "holder": "SearchNode", "mib_per_step": 0.5, "cure": True}
STEPS = 700


def make_batch(index):
    return torch.randn(128, 64), torch.randn(128, 64)


class SearchNode:
    def __init__(self, state, parent, fixed):
        self.state = state
        self.children = []
        self.parent = weakref.proxy(parent) if fixed and parent else parent
        if parent:
            parent.children.append(self)


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
        self.recent_trees = deque(maxlen=40)
        self.openings = [[move] for move in range(600_000)]  # long-lived objects put full collections further apart

    def on_train_start(self):
        gc.collect()  # tidies up after loading

    def training_step(self, batch, batch_idx):
        x, y = batch
        root = SearchNode(x, None, self.fixed)
        for _ in range(128):
            SearchNode(x[:16] + 0.1, root, self.fixed)
        self.recent_trees.append(root)
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
