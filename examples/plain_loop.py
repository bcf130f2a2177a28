"""`Guard` monitors a loop without Lightning, and names the leak among the loop's own variables.

If the guard stops it, the loop resumes on its next start, and ends with the weights of an uninterrupted run. It uses
only torch's CPU random generator, so it saves no other. docs/how-to/plain-loop.md shows how to save the others.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import Guard, latest_checkpoint

EPOCHS = 4
FOLDER = "runs/plain_loop"


def train():
    torch.manual_seed(0)  # Every start has to build the same data.
    loader = DataLoader(torch.randn(25_600, 64), batch_size=256, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Dropout(0.1), nn.Linear(512, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    features = []

    place = {"global_step": 0, "epoch": 0, "batches": 0, "before_epoch": torch.get_rng_state()}
    if path := latest_checkpoint(FOLDER):
        place = torch.load(path, weights_only=True)
        model.load_state_dict(place.pop("model"))
        optimizer.load_state_dict(place.pop("optimizer"))

    def save(path):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **place}, path)

    steps_left = EPOCHS * len(loader) - place["global_step"]
    with Guard(model, save=save, total_steps=steps_left or None, dirpath=FOLDER) as guard:
        for epoch in range(place["epoch"], EPOCHS):
            torch.set_rng_state(place["before_epoch"])  # An interrupted epoch is shuffled as it was before.
            for number, batch in enumerate(loader, start=1):
                if number == place["batches"]:
                    torch.set_rng_state(place["after_step"])
                if number <= place["batches"]:
                    continue
                hidden = model[:2](batch)
                features.append(hidden.detach())  # the leak: meant for one epoch, and never cleared
                optimizer.zero_grad()
                F.mse_loss(model[2:](hidden), batch).backward()
                optimizer.step()
                place["global_step"] += 1
                place.update(batches=number, after_step=torch.get_rng_state())
                guard.step()
            guard.epoch_end()
            place.update(epoch=epoch + 1, batches=0, before_epoch=torch.get_rng_state())

    for diagnosis in guard.diagnoses:
        print("held by:", diagnosis.holder)
    return model


if __name__ == "__main__":
    train()
