"""`Guard` in a loop without Lightning. It names the leak among the loop's own variables."""

import torch
import torch.nn.functional as F
from torch import nn

from guardtrain import Guard

EPOCHS, BATCHES = 4, 100


def train():
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    features = []

    def save(path):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    with Guard(model, save=save, total_steps=EPOCHS * BATCHES, dirpath="runs/plain_loop") as guard:
        for _ in range(EPOCHS):
            for _ in range(BATCHES):
                batch = torch.randn(256, 64)
                hidden = model[:2](batch)
                features.append(hidden.detach())  # the leak: meant for one epoch, and never cleared
                optimizer.zero_grad()
                F.mse_loss(model[2](hidden), batch).backward()
                optimizer.step()
                guard.step()
            guard.epoch_end()
    print("held by:", guard.diagnoses[0].holder)


if __name__ == "__main__":
    train()
