"""The ledger of when each storage was made and freed, and the peak that follows from it."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from guardtrain import torch_internals as internals

# All threads share one clock, because backward runs on threads of its own on an accelerator.
tick = itertools.count(1).__next__


class Life(weakref.ref[torch.UntypedStorage]):
    """The life of one storage at one size. It is a weak reference, since an address is reused and so is no identity.

    Attributes:
        born: The tick at which the storage was made, or 0 if it was there from the start.
        died: The tick at which the storage was freed or resized, or infinity.
        on_end: A function that is told the bytes when the life ends.
    """

    __slots__ = ("born", "device", "died", "module", "nbytes", "on_end", "role")
    born: int
    died: float
    nbytes: int
    device: torch.device
    module: str
    role: str
    on_end: Callable[[int], None] | None

    def end(self) -> None:
        """End the life now, unless it has ended already."""
        if self.died == math.inf:
            self.died = tick()
            if self.on_end is not None:
                self.on_end(self.nbytes)


class StorageLedger:
    """The lives of the storages that have been seen so far. The ledger keeps no storage alive."""

    def __init__(self) -> None:
        self._latest: dict[int, Life] = {}

    def find(self, storage: torch.UntypedStorage) -> Life | None:
        """Return the current life of `storage`, or None if it has not been seen."""
        life = self._latest.get(internals.storage_id(storage))
        if life is None or life.died != math.inf:
            return None
        return life

    def add(self, storage: torch.UntypedStorage, born: int) -> Life:
        """Begin a life of `storage` at the tick `born`. The life ends by itself when the storage is freed."""
        life = Life(storage, Life.end)
        life.born = born
        life.died = math.inf
        life.nbytes = storage.nbytes()
        life.device = storage.device
        life.module = ""
        life.role = "other"
        life.on_end = None
        self._latest[internals.storage_id(storage)] = life
        return life

    def note_result(self, storage: torch.UntypedStorage, *, is_new: bool) -> Life | None:
        """Note an operator's result. Return its life if it took memory, because it is new or was resized."""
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
class TensorUsage:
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
        """The bytes of all roles together."""
        return sum(vars(self).values())


def usage_at(lives: Iterable[Life], moment: float) -> TensorUsage:
    """Return what the storages held at the tick `moment`."""
    totals: Counter[str] = Counter()
    for life in lives:
        if life.born <= moment < life.died:
            totals[life.role] += life.nbytes
    return TensorUsage(**totals)


def peak_usage(lives: list[Life]) -> TensorUsage:
    """Return what the storages held when they held the most.

    The peak is worked out afterwards, because an optimizer and its state come to light only when it steps.
    """
    changes: list[tuple[float, int]] = [(life.born, life.nbytes) for life in lives]
    changes += [(life.died, -life.nbytes) for life in lives]
    held = 0
    peak = 0
    peak_moment = 0.0
    for moment, change in sorted(changes):
        held += change
        if held > peak:
            peak = held
            peak_moment = moment
    return usage_at(lives, peak_moment)
