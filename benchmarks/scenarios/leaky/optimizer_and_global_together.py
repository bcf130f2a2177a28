"""Two leaks at once. A hand-written optimizer averages its last few gradients but keeps them all in its state, and a
global dict keeps a NumPy copy of each step's errors, about a third as large. The fix bounds both.
"""

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "retained_tensors", "holder": "past_grads", "mib_per_step": 1.03}
STEPS = 500
ERRORS = {}


def make_batch(index):
    return torch.randn(256, 64), torch.randn(256, 64)


class WindowedSGD(torch.optim.Optimizer):
    def __init__(self, params, fixed):
        super().__init__(params, {"lr": 1e-3, "window": 4})
        self.fixed = fixed

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    past = self.state[param].setdefault("past_grads", [])
                    past.append(param.grad.clone())
                    if self.fixed:
                        del past[: -group["window"]]
                    for grad in past[-group["window"] :]:
                        param.sub_(grad, alpha=group["lr"] / group["window"])
        return loss


class Model(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.net = nn.Sequential(nn.Linear(64, 384), nn.Tanh(), nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 64))

    def training_step(self, batch, batch_idx):
        x, y = batch
        prediction = self.net(x)
        errors = (prediction - y).detach().numpy()
        ERRORS["last" if self.fixed else self.global_step] = np.stack([errors, np.abs(errors)]).astype(np.float64)
        return F.mse_loss(prediction, y)

    def configure_optimizers(self):
        return WindowedSGD(self.parameters(), self.fixed)


def build(fixed=False):
    torch.manual_seed(0)
    return {
        "model": Model(fixed),
        "fit": {"train_dataloaders": DataLoader(range(125), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
    }
