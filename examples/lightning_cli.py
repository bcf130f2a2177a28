"""A LightningCLI script that knows nothing of the guard, to try the files in configs/ on.

python examples/lightning_cli.py fit --config configs/long_job.yaml --trainer.max_steps 200
"""

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

if __name__ == "__main__":
    LightningCLI(DemoModel, BoringDataModule)
