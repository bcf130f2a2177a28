"""Its CSVLogger has the default version, and it reads metrics.csv from the logger's folder, as most tutorials do."""

import csv
import os

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write
from lightning.pytorch.loggers import CSVLogger

L.seed_everything(0)
model = Base()
trainer = L.Trainer(max_epochs=4, logger=CSVLogger("logs"), **QUIET)
trainer.fit(model, train_loader(), val_loader())
rows = list(csv.DictReader(open(f"{trainer.logger.log_dir}/metrics.csv")))
write(
    weights=digest(model),
    val_loss={r["epoch"]: r["val_loss"] for r in rows if r["val_loss"]},
    checkpoint_beside_log=os.path.isdir(f"{trainer.logger.log_dir}/checkpoints"),
)
