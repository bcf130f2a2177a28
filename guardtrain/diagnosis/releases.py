"""Giving memory back: a garbage collection, a trim of the heap, or an empty device cache."""

import gc
import sys
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from guardtrain.diagnosis import objects
from guardtrain.events import Cause
from guardtrain.sensors import heap

_MANY_OBJECTS = 6_000_000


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

    @property
    def cause(self) -> Cause:
        return "allocator" if self.generation is None else "reference_cycles"

    def apply(self, *, first: bool = False) -> None:
        if self.generation is not None:
            gc.collect(self.generation)
        if not self.on_device:
            trim_heap()
        elif first and torch.cuda.is_initialized():  # later the cached blocks are reused, and freeing them is slow
            torch.cuda.empty_cache()


class GarbageTrial:
    """Finds out how much garbage is made from now on.

    Among very many objects, with workers alive, only the young generations are collected. A full collection writes
    to every object, and so would copy every page that forked workers share.
    """

    def __init__(self, *, has_workers: bool) -> None:
        self.is_full = not has_workers or sys.getallocatedblocks() < _MANY_OBJECTS
        gc.collect(2 if self.is_full else 1)

    def collect(self, level: Callable[[], float], enough: float) -> tuple[int, float, str | None] | None:
        """The generation whose collection frees `enough` of `level`, what it freed, and the type that was garbage."""
        before = level()
        generation, kind = _collect_all() if self.is_full else _collect_young()
        if kind is None or (freed := before - level()) < enough:
            return None
        return generation, freed, kind


def _collect_all() -> tuple[int, str | None]:
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        young, old = gc.collect(1), gc.collect(2)
    finally:
        gc.set_debug(flags)
    kind = _telling_kind(gc.garbage[kept:])
    if kind and not flags & gc.DEBUG_SAVEALL:
        del gc.garbage[kept:]
        gc.collect()
    return 1 if old < young / 10 else 2, kind


def _collect_young() -> tuple[int, str | None]:
    # Saving the garbage to look at it would make it old, so the young objects stand in for it.
    kind = _telling_kind([*gc.get_objects(0), *gc.get_objects(1)])
    return 1, kind if gc.collect(1) else None


def _telling_kind(garbage: list[object]) -> str | None:
    """Only a name, since a class that is made for one instance would keep that instance alive."""
    kinds = Counter(map(type, garbage))
    return objects.class_name(max(kinds, key=lambda each: (*_interest(each), kinds[each]))) if kinds else None


def _interest(kind: type) -> tuple[bool, bool]:
    """The user's own class, or else an exception or a closure, says more than the dicts and cells around it."""
    is_telling = issubclass(kind, (BaseException, types.FunctionType, types.GeneratorType))
    return objects.is_user_module(objects.class_module(kind)), is_telling
