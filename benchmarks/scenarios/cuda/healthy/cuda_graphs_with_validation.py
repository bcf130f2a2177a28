"""The guard compiles two parts into CUDA graphs; validation and a short last batch record some more."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Dropout(0.1), nn.Linear(2048, 256))
        self.head = nn.Linear(256, 256)

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.head(self.encoder(batch)), batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def build():
    loader = DataLoader(torch.randn(10_000, 256), batch_size=128)
    return {
        "model": Model(),
        "fit": {"train_dataloaders": loader, "val_dataloaders": loader},
        "trainer": {"max_epochs": 8, "precision": "bf16-mixed"},
        "compile": None,
        "guard": {"compile": "reduce-overhead"},
    }
