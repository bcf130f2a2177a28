"""The model and its data are laid out as the common project templates do it."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import leak, make_data
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class Classifier(L.LightningModule):
    """It overfits within a few epochs, so its best checkpoint is older than the first restart."""

    def __init__(self, width: int = 64, dropout: float = 0.1, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 4))
        self.train_loss = MeanMetric()
        self.train_acc = MulticlassAccuracy(4, average="micro")
        self.val_loss = MeanMetric()
        self.val_acc = MulticlassAccuracy(4, average="micro")
        self.val_acc_best = MaxMetric()
        self.test_loss = MeanMetric()
        self.test_acc = MulticlassAccuracy(4, average="micro")

    def on_train_start(self):
        # The sanity check has updated these.
        self.val_loss.reset()
        self.val_acc.reset()
        self.val_acc_best.reset()

    def measure(self, batch, stage, mean_loss, accuracy):
        """Log the stage's metrics for the epoch, and return the batch's loss."""
        features, labels = batch
        logits = self.net(features)
        loss = F.cross_entropy(logits, labels)
        mean_loss(loss)
        accuracy(logits, labels)
        self.log(f"{stage}/loss", mean_loss, on_step=False, on_epoch=True)
        self.log(f"{stage}/acc", accuracy, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        leak()
        loss = self.measure(batch, "train", self.train_loss, self.train_acc)
        self.log("train/batch_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.measure(batch, "val", self.val_loss, self.val_acc)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute())

    def test_step(self, batch, batch_idx):
        self.measure(batch, "test", self.test_loss, self.test_acc)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.save_hyperparameters()
        self.splits = None

    def setup(self, stage):
        if self.splits is None:
            generator = torch.Generator().manual_seed(42)
            parts = random_split(make_data(640, 1), [256, 256, 128], generator)
            self.splits = dict(zip(["train", "val", "test"], parts, strict=True))

    def train_dataloader(self):
        return DataLoader(self.splits["train"], batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.splits["val"], batch_size=64)

    def test_dataloader(self):
        return DataLoader(self.splits["test"], batch_size=64)
