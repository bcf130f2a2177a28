"""A job in which everything is random, and which notes what it trains on."""

import contextlib
import math
import random
from unittest import mock

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.engine.observe.calm_steps import CalmSteps
from guardtrain.sensing.host import HostSensor
from tests.training import MIB, make_trainer, of_this_process, used_now

ROOM = 2048 * MIB


def noise():
    return torch.rand(1).item() + random.random() + np.random.rand()


class Samples(Dataset):
    """Each is its number and a random augmentation."""

    def __init__(self, length, *, is_augmented=True):
        self.length, self.is_augmented, self.loaded = length, is_augmented, []

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        self.loaded.append(number)
        return torch.tensor([number, noise() if self.is_augmented else 0.0], dtype=torch.float32)


class Stream(IterableDataset):
    """Shuffled anew in each pass, and shared out among the workers."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = get_worker_info()
        numbers = list(range(self.length))[worker.id :: worker.num_workers] if worker else list(range(self.length))
        random.Random(torch.randint(10**9, ()).item()).shuffle(numbers)
        return (torch.tensor([number, 0.0 if worker is None else noise()]).float() for number in numbers)


class Job(L.LightningModule):
    """In each step of `stops` its memory makes a SIMULATED jump, so that what workers take decides nothing."""

    def __init__(self, trail, stops=(), *, plateau=False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.trail, self.stops, self.plateau = trail, stops, plateau
        self.own = of_this_process(jump=0)

    def training_step(self, batch, batch_idx):
        if self.global_step in self.stops:
            self.own.jump = 2 * ROOM
        batch = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        self.trail.append((self.current_epoch, batch_idx, batch.tolist()))
        return self.net(batch / 10).square().mean() * noise()

    def validation_step(self, batch, batch_idx):
        self.log("score", 10.0 + self.global_step + noise() / 10, batch_size=1)

    def on_train_epoch_start(self):
        self.trail.append(("epoch", noise()))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.trail.append(("validated", self.trainer.fit_loop.epoch_loop._batches_that_stepped))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        if not self.plateau:
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}


def seed():
    for reseed in (random.seed, np.random.seed, torch.manual_seed):
        reseed(0)


def start(data, *callbacks, trail=None, stops=(), plateau=False, validation=None, ckpt_path=None, **options):
    """One start of the script."""
    seed()
    model = Job([] if trail is None else trail, stops, plateau=plateau)
    options = options if "max_steps" in options else {"max_epochs": 3, **options}
    trainer = make_trainer(*callbacks, **options)
    usual = HostSensor.read

    def read(sensor, **how):
        usual(sensor, **how)
        sensor.used, sensor.limit = sensor.used + model.own.jump, math.inf if model.own.jump else sensor.limit

    # No page fault comes with that jump, so a calm step would miss it.
    no_calm_steps = mock.patch.object(CalmSteps, "allow") if stops else contextlib.nullcontext()
    with mock.patch.object(HostSensor, "read", read), no_calm_steps:
        trainer.fit(model, data(), DataLoader(Samples(2), **validation or {}), ckpt_path=ckpt_path)
    return model


def tight_guard(**options):
    return MemoryGuard(host_limit=used_now() + ROOM, **options)


def restarted(data, stops, **options):
    """The model after as many starts as it takes, and each start's guard."""
    guards = []
    while len(guards) <= len(stops):
        guards.append(tight_guard(resume=True))
        try:
            return start(data, guards[-1], stops=stops, **options), guards
        except MemoryLimitReached:
            continue
    raise AssertionError(guards[-1].events)
