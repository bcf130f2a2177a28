"""Half precision, cuDNN's autotuner and pinned batches from workers, on images of a dozen sizes."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS = 600


def make_batch(index):
    side = 64 + 8 * (index * 7 % 12)
    return torch.randn(32, 3, side, side), torch.randint(10, (32,))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4))
        self.net = nn.Sequential(
            nn.Conv2d(3, 64, 3, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
        )

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def build():
    loader = DataLoader(range(STEPS // 3), batch_size=None, collate_fn=make_batch, num_workers=2, pin_memory=True)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": loader},
        "trainer": {"max_steps": STEPS, "precision": "16-mixed", "benchmark": True},
        "compile": None,
    }
