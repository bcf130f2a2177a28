"""Giving memory back: a garbage collection, a trim of the heap, or an empty device cache."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from guardtrain.diagnosis import objects
from guardtrain.sensors import heap


def trim_heap() -> None:
    if libc := heap.glibc():
        libc.malloc_trim(0)


@dataclass(frozen=True)
class Release:
    """A way to give memory back that was shown to work.

    Attributes:
        generation: The oldest generation that has to be collected, or None if a trim is enough.
    """

    generation: int | None = None
    on_device: bool = False

    @property
    def name(self) -> str:
        return "malloc_trim" if self.generation is None else "gc.collect"

    def apply(self, *, first: bool = False) -> None:
        if self.generation is not None:
            gc.collect(2 if first else self.generation)
        if not self.on_device:
            trim_heap()
        elif first and torch.cuda.is_initialized():  # later the cached blocks are reused, and freeing them is slow
            torch.cuda.empty_cache()


class GarbageTrial:
    """Finds out what a collection gives back of the objects made from now on.

    Older objects are frozen meanwhile. Collecting them is slow, and would copy the pages that forked workers share.
    """

    def __init__(self) -> None:
        self._froze = gc.get_freeze_count() < 1000  # Python 3.12 starts with a few hundred; more are the user's
        if self._froze:
            gc.freeze()

    def collect(self, level: Callable[[], float], enough: float) -> tuple[int, float, str | None] | None:
        """The generation whose collection frees `enough` of `level`, what it freed, and the type that was garbage."""
        before = level()
        kinds: Counter[tuple[bool, bool, str]] = Counter()
        for generation in (1, 2):
            kinds += _collect_and_count(generation)
            if kinds and (freed := before - level()) >= enough:
                # The user's own class says more than the dicts and cells around it.
                return generation, freed, max(kinds, key=lambda kind: (kind[:2], kinds[kind]))[2]
        return None

    def close(self) -> None:
        if self._froze:
            self._froze = False
            gc.unfreeze()


def _collect_and_count(generation: int) -> Counter[tuple[bool, bool, str]]:
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect(generation)
    finally:
        gc.set_debug(flags)
    kinds: Counter[tuple[bool, bool, str]] = Counter()
    for kind, count in Counter(map(type, gc.garbage[kept:])).items():
        home, name = objects.class_module(kind), objects.class_name(kind)
        if not home.startswith("guardtrain.") and (count > 1 or objects.is_user_module(home)):
            is_telling = issubclass(kind, BaseException) or name in ("function", "generator")
            kinds[objects.is_user_module(home), is_telling, name] += count
    if not flags & gc.DEBUG_SAVEALL:
        del gc.garbage[kept:]
        gc.collect(min(2, generation + 1))  # what was saved has moved up a generation
    return kinds
