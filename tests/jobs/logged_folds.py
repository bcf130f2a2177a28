"""Three folds that log to a folder each. The variables say how, and at which step of the second a signal comes."""

import os
import signal
import time
from pathlib import Path

import lightning.pytorch as L
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

HABITS = os.environ["HABITS"].split()


class Fold(L.LightningModule):
    def __init__(self, fold):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.tensor(fold + 1.0))

    def training_step(self, batch):
        self.log("loss", self.weight.item())
        if "appends" in HABITS:
            with open(f"logs/version_{self.hparams.fold}/steps.txt", "a") as file:
                print(self.global_step, file=file)
        if os.environ.get("SIGNAL_AT") == f"{self.hparams.fold} {self.global_step}":
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
        return self.weight.square()

    def validation_step(self, batch):
        self.log("score", self.weight.item(), batch_size=1)

    def test_step(self, batch):
        self.log("tested", self.weight.item(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run(fold):
    torch.manual_seed(fold)
    kind = TensorBoardLogger if "tensorboard" in HABITS else CSVLogger
    logger = kind("logs", name="", version=f"at{time.time_ns()}" if "timed" in HABITS else None)
    print("folder", logger.log_dir)
    trainer = L.Trainer(logger=logger, max_epochs=3, log_every_n_steps=1, enable_progress_bar=False)
    model = Fold(fold)
    data = torch.utils.data.DataLoader(range(4))
    if "validates" in HABITS:
        trainer.validate(model, data, verbose=False)
    logger.log_metrics({"fold": fold}, step=0)
    trainer.fit(model, data, data)
    trainer.test(model, data, verbose=False)
    print("event files elsewhere", list(Path("guardtrain").rglob("copies/*/*tfevents*")))


for fold in range(3):
    has_finished = Path(f"logs/version_{fold}/checkpoints/epoch=2-step=12.ckpt").exists()
    if not (has_finished and os.environ.get("SKIPS")):
        run(fold)
