"""An ordinary training script that leaks, and knows nothing of guardtrain.

    guardtrain run --config examples/small_budget.yaml -- python examples/train.py

Near the limit, the guard moves the leaked tensors to disk, and the process continues. It ends with the same weights as
`python examples/train.py`, which needs 2.5 GiB.
"""

import hashlib

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 1024), nn.Dropout(0.1), nn.Tanh())
        self.decoder = nn.Linear(1024, 8)
        self.codes = []

    def training_step(self, batch, batch_idx):
        code = self.encoder(batch[0])
        self.codes.append(code.detach())  # the leak: 4 MiB a step
        return F.mse_loss(self.decoder(code), batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(model, folder):
    loader = DataLoader(TensorDataset(torch.randn(2560, 64, 8)), batch_size=16, shuffle=True)
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, default_root_dir=folder, enable_model_summary=False)
    trainer.fit(model, loader)
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    print(f"Finished at step {trainer.global_step}, with the weights {hashlib.sha256(weights).hexdigest()[:12]}.")


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    train(Autoencoder(), "runs/train")
