"""Spilling a holder at once, with no Trainer."""

import os

import torch

from guardtrain.diagnosis.program import Program
from guardtrain.policy.actions import Spill
from guardtrain.policy.findings import HolderPath
from guardtrain.spill import spiller

KEPT = HolderPath("model", ("model", ".kept"))


class Keeper(torch.nn.Module):
    def __init__(self, kept=None):
        super().__init__()
        self.kept = [] if kept is None else kept


def spill(keeper, folder=".", optimizers=(), grown=0, **options):
    """The outcome of spilling `keeper.kept`."""
    return spiller.spill(
        Program(keeper, optimizers=lambda: list(optimizers)), Spill((KEPT,), grown, grown, False, **options), folder
    )


def moved_by(outcome):
    return sum(size for _, size in outcome.moved)


def spill_files(folder="."):
    """The size of each mapping of a file with no name in that folder, as the kernel lists them."""
    with open("/proc/self/maps") as maps:
        lines = [
            line.split() for line in maps if line.endswith("(deleted)\n") and f" {os.path.realpath(folder)}/" in line
        ]
    ranges = (fields[0].split("-") for fields in lines)
    return [int(end, 16) - int(start, 16) for start, end in ranges]
