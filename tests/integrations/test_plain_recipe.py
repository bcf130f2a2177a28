"""The manual's recipe for a plain loop, and the example, end bit for bit as they would with no stop."""

import functools
import random
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import guardtrain
from guardtrain import Guard, MemoryLimitReached
from tests.test_docs import DOCS, blocks_of
from tests.training import MIB, ROOT, assert_same_weights, block, used_now

pytestmark = pytest.mark.slow

BATCHES = 5
STEPS = 3 * BATCHES


def noise():
    """Draw from all three global generators."""
    return random.gauss(0, 1) * np.random.randn() * torch.randn(4)


class Augmented(Dataset):
    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        return index + noise()


class Noisy(nn.Module):
    """This model has dropout and noise of its own. It passes the limit, or fails to allocate, in the given step."""

    def __init__(self, stop_in, fail_in):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, 1))
        self.stop_in = stop_in
        self.fail_in = fail_in
        self.steps = 0
        self.leak = None

    def forward(self, batch):
        self.steps += 1
        output = self.net(batch + noise())
        if self.steps == self.stop_in:
            self.leak = block(300)
        if self.steps == self.fail_in:
            raise MemoryError
        return output


def follow_recipe(*, seed, workers, stop_in=None, fail_in=None):
    """Run the manual's code on new objects, as a new process would, and return the model."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model = Noisy(stop_in, fail_in)
    names = {
        "torch": torch,
        "Guard": functools.partial(Guard, host_limit=used_now() + 200 * MIB) if stop_in else Guard,
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "loader": DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=workers),
    }
    *_, recipe = blocks_of(DOCS / "how-to/plain-loop.md")
    try:
        exec(recipe.text, names)
    finally:
        model.leak = None
    return model


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "attempts",
    [[BATCHES + 2], [BATCHES], [BATCHES + 1], [2, 2, 1, BATCHES]],
    ids=["in mid-epoch", "after an epoch's last step", "after an epoch's first step", "four times"],
)
def test_the_recipe_is_exact_after_stops(attempts, workers):
    whole = follow_recipe(seed=0, workers=workers)
    for seed, steps in enumerate(attempts):  # Only the checkpoint can bring back the first seed's numbers.
        with pytest.raises(MemoryLimitReached):
            follow_recipe(seed=seed, workers=workers, stop_in=steps)
    resumed = follow_recipe(seed=99, workers=workers)
    assert resumed.steps == STEPS - sum(attempts)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("step", [BATCHES + 1, BATCHES + 3], ids=["in an epoch's first step", "in mid-epoch"])
def test_the_recipe_is_exact_after_a_failed_allocation(step):
    whole = follow_recipe(seed=0, workers=0)
    with pytest.raises(MemoryError):
        follow_recipe(seed=0, workers=0, fail_in=step)
    resumed = follow_recipe(seed=99, workers=0)
    assert resumed.steps == STEPS - step + 1
    assert_same_weights(resumed, whole)


def load_example():
    """Return the example's function, cut down to two epochs."""
    train = runpy.run_path(str(ROOT / "examples/plain_loop.py"))["train"]
    train.__globals__["EPOCHS"] = 2
    return train


@pytest.mark.long
def test_the_example_is_exact_after_a_stop(monkeypatch):
    class Stopping(Guard):
        def __init__(self, model, **options):
            super().__init__(model, host_limit=used_now() + 200 * MIB, **options)
            self.calls = 0
            self.leak = None

        def step(self):
            self.calls += 1
            if self.calls == 130:
                self.leak = block(300)
            super().step()

    whole = load_example()()
    with monkeypatch.context() as patch, pytest.raises(MemoryLimitReached):
        patch.setattr(guardtrain, "Guard", Stopping)
        load_example()()
    checkpoint = torch.load(guardtrain.latest_checkpoint("runs"), weights_only=True)
    assert checkpoint["epoch"] == 1
    assert 0 < checkpoint["batches"] < 100
    assert_same_weights(load_example()(), whole)
