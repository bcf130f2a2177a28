"""Its CSVLogger has a fixed version. The result has the epochs in metrics.csv."""

import csv

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write
from lightning.pytorch.loggers import CSVLogger

L.seed_everything(0)
model = Base()
L.Trainer(max_epochs=4, logger=CSVLogger("logs", name="exp", version=0), **QUIET).fit(
    model, train_loader(), val_loader()
)
rows = list(csv.DictReader(open("logs/exp/version_0/metrics.csv")))
write(weights=digest(model), val_loss={r["epoch"]: r["val_loss"] for r in rows if r["val_loss"]})
