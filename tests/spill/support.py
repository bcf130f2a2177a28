"""Spilling a holder at once, with no Trainer."""

import torch

from guardtrain.diagnosis.program import Program
from guardtrain.policy.actions import Spill
from guardtrain.policy.findings import HolderPath
from guardtrain.spill.spiller import Spiller

KEPT = HolderPath("model", ("model", ".kept"))


class Keeper(torch.nn.Module):
    def __init__(self, kept=None):
        super().__init__()
        self.kept = [] if kept is None else kept


def spill(keeper, folder=".", optimizers=(), grown=0):
    """The outcome of spilling `keeper.kept`."""
    return Spiller(Program(keeper, optimizers=lambda: list(optimizers)), folder).spill(Spill((KEPT,), grown, False))


def moved_by(outcome):
    return sum(size for _, size in outcome.moved)


def spill_files():
    """The size of each mapping of a deleted file, as the kernel lists them."""
    with open("/proc/self/maps") as maps:
        lines = [line.split() for line in maps if line.endswith("(deleted)\n") and " rw-p " in line]
    ranges = (fields[0].split("-") for fields in lines)
    return [int(end, 16) - int(start, 16) for start, end in ranges]
