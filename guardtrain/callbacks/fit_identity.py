"""Telling a fit from the other folds and trials that may share its folder, before it has loaded anything."""

import hashlib
import multiprocessing
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.callbacks import lightning_loading
from guardtrain.position.digests import digest
from guardtrain.position.selections import selections
from guardtrain.resume.records import Identity

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TIMES_AND_ADDRESSES = re.compile(
    r"\b0x[0-9a-f]{6,}|20\d\d[-_/]?[01]\d[-_/]?[0-3]\d(?:[-_ T/:.]?\d{2,})*|\b1\d{9}\b[.\d]*"
)
_NAMES_A_FIT = re.compile(r"fold(?!er)|split|trial|seed|^opt|sched")
_NAMES_A_RUN = re.compile(r"(\w*_)?(run|exp|experiment)_?(name|id)")
_LARGEST_SEED = 2**32  # torch's own, where the script sets none, has 64 bits
_DEPTH, _HEAD = 4, 4

_over: Counter[tuple[str, ...]] = Counter()  # this process's fits that are over, by folder, command, model and settings


def identity_of(trainer: "Trainer", folder: str) -> Identity:
    model, source = trainer.lightning_module, lightning_loading.training_data_source(trainer)
    owners = (model, getattr(trainer, "datamodule", None))
    settings: list[object] = [(_plain(getattr(each, "hparams", None), _DEPTH), _numbers_of(each)) for each in owners]
    batch_size = getattr(source, "__dict__", {}).get("batch_size")
    settings.append(_plain([batch_size, trainer.accumulate_grad_batches, trainer.gradient_clip_val], _DEPTH))
    parts = (_digest(_command()), _digest(_layers(model)), _digest(settings))
    order = _processes_before() if lightning.is_spawned(trainer) else _over[(folder, *parts)]
    seed = torch.initial_seed() if torch.initial_seed() < _LARGEST_SEED else None
    picked = list(selections(source)) if seed is not None else []  # or they differ with each start
    if not picked:
        return Identity(*parts, order, seed, None, None, None)
    lists = [each.items for each in picked if not each.is_indices]
    data, head = _digest([digest(each.items) for each in picked]), _digest([digest(each[:_HEAD]) for each in lists])
    return Identity(*parts, order, seed, data, head, sum(map(len, lists)))


def note_over(identity: Identity, folder: str) -> None:
    _over[(folder, identity.command, identity.model, identity.settings)] += 1


def _processes_before() -> int:
    """A spawned rank has no memory of the script's earlier fits, but its name counts the script's processes."""
    number = re.search(r"\d+$", multiprocessing.current_process().name)
    return int(number[0]) - 1 if number else 0


def _command() -> list[object]:
    if "ipykernel" in sys.modules or not sys.argv:  # a notebook's has the kernel's own file
        return []
    arguments = [each for each in sys.argv[1:] if not each.startswith(("--local-rank=", "--local_rank="))]
    return [os.path.basename(sys.argv[0]), arguments, os.environ.get("SLURM_ARRAY_TASK_ID")]


def _layers(model: torch.nn.Module) -> list[object]:
    layers = [
        (name, type(each).__qualname__, getattr(each, "__dict__", {}).get("p")) for name, each in model.named_modules()
    ]
    parameters = (each for each in model.parameters() if not torch.nn.parameter.is_lazy(each))
    return [_plain(layers, _DEPTH), [tuple(each.shape) for each in parameters]]


def _numbers_of(owner: object) -> list[tuple[str, str]]:
    """Such as a learning rate that is not among the hyperparameters. Other integers are mostly counters."""
    public = ((name, each) for name, each in getattr(owner, "__dict__", {}).items() if not name.startswith("_"))
    numbers = (
        (name, each)
        for name, each in public
        if (type(each) is float and "time" not in name) or (type(each) in (int, str) and _NAMES_A_FIT.search(name))
    )
    return sorted((name, _TIMES_AND_ADDRESSES.sub("", repr(each))) for name, each in numbers)


def _plain(value: Any, depth: int) -> object:
    """Without what changes from one start to the next, such as the time in a run's name."""
    if isinstance(value, str | os.PathLike | int | float | None):
        return _TIMES_AND_ADDRESSES.sub("", str(value))
    if not depth or isinstance(value, torch.nn.Module | torch.Tensor | Dataset):
        return type(value).__name__
    if type(value).__module__.startswith("omegaconf."):  # its interpolations may fail, or give the time
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping):
        return sorted(
            (str(key), repr(_plain(each, depth - 1)))
            for key, each in value.items()
            if not _NAMES_A_RUN.fullmatch(str(key))
        )
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    is_options = type(value).__name__.endswith("Namespace") or hasattr(value, "__dataclass_fields__")
    if is_options:
        return _plain(getattr(value, "__dict__", None), depth - 1)
    return value.name if isinstance(value, Enum) else getattr(value, "__name__", type(value).__name__)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
