"""When each storage was made and freed, and the peak that follows from that."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from guardtrain import torch_internals as internals

# One clock for every thread: backward runs on threads of its own on an accelerator.
tick = itertools.count(1).__next__


class Life(weakref.ref[torch.UntypedStorage]):
    """One storage at one size. A weak reference is its identity, since addresses are reused."""

    __slots__ = ("born", "device", "died", "module", "nbytes", "on_end", "role")
    born: int
    died: float
    nbytes: int
    device: torch.device
    module: str
    role: str
    on_end: Callable[[int], None] | None

    def end(self) -> None:
        if self.died == math.inf:
            self.died = tick()
            if self.on_end is not None:
                self.on_end(self.nbytes)


class Ledger:
    """The storages that have been seen so far. It keeps none of them alive."""

    def __init__(self) -> None:
        self._latest: dict[int, Life] = {}

    def find(self, storage: torch.UntypedStorage) -> Life | None:
        life = self._latest.get(internals.storage_id(storage))
        return life if life is not None and life.died == math.inf else None

    def add(self, storage: torch.UntypedStorage, born: int) -> Life:
        life = self._latest[internals.storage_id(storage)] = Life(storage, Life.end)
        life.born, life.died, life.nbytes, life.device = born, math.inf, storage.nbytes(), storage.device
        life.module, life.role, life.on_end = "", "other", None
        return life

    def note_result(self, storage: torch.UntypedStorage, *, is_new: bool) -> Life | None:
        """The life that an operator's result begins, if it took memory: it is new, or was resized."""
        earlier = self.find(storage)
        if earlier is None and not is_new:
            return None
        if earlier is not None:
            if earlier.nbytes == storage.nbytes():
                return None
            earlier.end()
        life = self.add(storage, tick())
        return life if life.nbytes else None


@dataclass(frozen=True)
class Usage:
    """The bytes that tensors held on one device at one moment, by role.

    Attributes:
        activations: Made by forward, or by its recomputation under checkpointing.
        temporaries: Made by backward or the optimizer, and neither a parameter's gradient nor optimizer state.
        other: Made outside the model, backward and the optimizer.
    """

    parameters: int = 0
    buffers: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0
    temporaries: int = 0
    other: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def usage_at(lives: Iterable[Life], moment: float) -> Usage:
    totals: Counter[str] = Counter()
    for life in lives:
        if life.born <= moment < life.died:
            totals[life.role] += life.nbytes
    return Usage(**totals)


def peak_usage(lives: list[Life]) -> Usage:
    """Worked out afterwards, because an optimizer and its state come to light only when it steps."""
    changes: list[tuple[float, int]] = [(life.born, life.nbytes) for life in lives]
    changes += [(life.died, -life.nbytes) for life in lives]
    held, highest, moment = 0, 0, 0.0
    for when, change in sorted(changes):
        held += change
        if held > highest:
            highest, moment = held, when
    return usage_at(lives, moment)
