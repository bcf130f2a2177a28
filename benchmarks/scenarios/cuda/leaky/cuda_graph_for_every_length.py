"""Under "reduce-overhead" each new input length records another CUDA graph, with no recompile to show for it.
The fix pads to one length.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"cause": "compile", "holder": None, "mib_per_step": 0.3, "cure": True, "rung": "inductor"}
STEPS = 1200


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build(fixed=False):
    def make_batch(index):
        return torch.randn(512 if fixed else 512 + index // 3, 128)

    return {
        "model": Model(),
        "fit": {"train_dataloaders": DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch)},
        "trainer": {"max_steps": STEPS},
        "compile": None,
        "guard": {"compile": {"mode": "reduce-overhead", "dynamic": True}, "max_growth": "24MiB"},
    }
