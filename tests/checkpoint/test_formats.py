"""Reading a checkpoint's step, and removing its files."""

import enum
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, fsdp

from guardtrain.checkpoint import files, find
from guardtrain.integrations.lightning.internals import saving as lightning_saving


class Outer:
    class Inner(set):
        pass

    class Kind(enum.Enum):
        A = 1


@pytest.mark.parametrize(
    ("content", "step"),
    [
        ({"ema": {"global_step": 3}, "global_step": 5000}, 5000),
        ({"ema": {"global_step": 3}}, None),
        ({"model": torch.nn.Linear(2, 2).state_dict(), "global_step": torch.tensor(5000)}, None),
        (OrderedDict(global_step=7), 7),
        ({"global_step": 7, "odd": [Outer.Inner({1}), Outer.Kind.A, Path("a"), b"bytes", torch.nn.ReLU()]}, 7),
        ({"global_step": 7, "pytorch-lightning_version": "2"}, None),
        ([7], None),
    ],
)
def test_only_an_integer_at_the_top_is_the_step(content, step):
    torch.save(content, "saved.ckpt")
    assert find.step_of("saved.ckpt") == step


def test_a_nested_checkpoint_is_removed_with_its_folders():
    path = Path(files.checkpoint_path("saved[1]", 9, "0123abcd"))
    (path / "checkpoint/inner").mkdir(parents=True)
    (path / "checkpoint/inner/states.pt").touch()
    files.remove(str(path))
    assert list(path.parent.iterdir()) == []


def test_a_lightning_that_resolves_urls_may_save_shards_to_one(monkeypatch):
    """A later Lightning is SIMULATED, by the name that it adds."""

    class Trainer:
        strategy = FSDPStrategy()

    monkeypatch.delattr(fsdp, "_resolve_path", raising=False)
    assert lightning_saving.saves_to_paths_only(Trainer)
    monkeypatch.setattr(fsdp, "_resolve_path", str, raising=False)
    assert not lightning_saving.saves_to_paths_only(Trainer)
