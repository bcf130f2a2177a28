"""Data whose members have generators of their own, in batches that are mappings but no dicts.

The checkpoints in `stored/` were written by 27ec0d5, which saw neither. To write them again, run this file as a module,
with that commit's package on the path.
"""

import contextlib
from collections import UserDict
from pathlib import Path

import fsspec
import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset

from guardtrain import MemoryLimitReached
from tests.resume.position.jobs import Job, start, tight_guard

STORED = Path(__file__).parent / "stored"


class Augmented(Dataset):
    def __init__(self, first):
        self.first = first
        self.rng = np.random.RandomState(first)

    def __len__(self):
        return 6

    def __getitem__(self, number):
        return torch.tensor([self.first + number, self.rng.rand()])


class AugmentedStream(IterableDataset):
    def __init__(self, first):
        self.first = first
        self.rng = np.random.RandomState(first)

    def __iter__(self):
        return (torch.tensor([self.first + number, self.rng.rand()]) for number in range(6))


def encode(samples):
    return UserDict(input_ids=torch.stack(samples))


def decode(model, batch, dataloader_idx):
    """Stands in for a `Job`'s `on_after_batch_transfer`."""
    return batch["input_ids"] if isinstance(batch, UserDict) else batch


def concatenated(**options):
    return DataLoader(ConcatDataset([Augmented(0), Augmented(6)]), batch_size=2, collate_fn=encode, **options)


def chained(first=0):
    return DataLoader(ChainDataset([AugmentedStream(first), AugmentedStream(6)]), batch_size=2, collate_fn=encode)


if __name__ == "__main__":
    Job.on_after_batch_transfer = decode
    for data in (concatenated, chained):
        guard = tight_guard(resume=True, dirpath=f"memory://{data.__name__}")
        with contextlib.suppress(MemoryLimitReached):
            start(data, guard, stops={3})
        with fsspec.open(guard.events[-1].checkpoint) as written:
            (STORED / f"{data.__name__}.ckpt").write_bytes(written.read())
