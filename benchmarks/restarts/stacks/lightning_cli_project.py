"""A LightningCLI project writes to a dated root folder, stops early, and tests its best checkpoint."""

import time
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from project.classifier import Classifier, Data
from project.results import test_and_write

CONFIG = Path(__file__).parent / "project/configs/lightning_cli.yaml"
ROOT = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
LOGGERS = [
    {"class_path": "CSVLogger", "init_args": {"save_dir": ROOT, "name": "csv"}},
    {"class_path": "TensorBoardLogger", "init_args": {"save_dir": ROOT, "name": "tensorboard"}},
]


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.set_defaults({"checkpoint.dirpath": f"{ROOT}/checkpoints"})

    def after_fit(self):
        test_and_write(self.trainer, self.model, self.datamodule)


if __name__ == "__main__":
    defaults = {"default_root_dir": ROOT, "logger": LOGGERS}
    CLI(Classifier, Data, trainer_defaults=defaults, args=["fit", f"--config={CONFIG}"])
