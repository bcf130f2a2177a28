"""Finding out how much of a growth is garbage."""

import gc
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from guardtrain.diagnosis.census import classes
from guardtrain.diagnosis.program import Program
from guardtrain.remedies import collect

FULL_COLLECTION_OBJECTS = 6_000_000  # with more, a full collection would copy too many of the workers' pages
OLD_GARBAGE_SHARE = 1 / 10  # of the young garbage; with less, the cheaper young collection is enough


class Garbage(NamedTuple):
    """What a collection freed, the type that it was, and the cheapest release that would have freed it."""

    freed: float
    kind: str
    release: str


class GarbageCount:
    """Finds out how much garbage is made from now on.

    A full collection writes to every object. So in a worker, or among very many with workers alive, only the young
    generations are collected: the pages that forked processes share would be copied.
    """

    def __init__(self, program: Program) -> None:
        is_crowded = program.is_worker or sys.getallocatedblocks() >= FULL_COLLECTION_OBJECTS
        self.is_full = not (program.shares_pages and is_crowded)
        gc.collect(2 if self.is_full else 1)

    def collect(self, level: Callable[[], float], enough: float, least_objects: float = 0) -> Garbage | None:
        """None unless a collection finds that many objects, and frees `enough` of `level`."""
        before = level()
        release, kind = _collect_all(least_objects) if self.is_full else _collect_young()
        if kind is None or (freed := before - level()) < enough:
            return None
        return Garbage(freed, kind, release)


def _collect_all(least_objects: float) -> tuple[str, str | None]:
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        young, old = gc.collect(1), gc.collect(2)
    finally:
        gc.set_debug(flags)
    kind = _telling_kind(gc.garbage[kept:]) if len(gc.garbage) - kept >= least_objects else None
    if not flags & gc.DEBUG_SAVEALL:
        del gc.garbage[kept:]
        if kind:
            gc.collect()
    return collect.YOUNG if old < OLD_GARBAGE_SHARE * young else collect.ALL, kind


def _collect_young() -> tuple[str, str | None]:
    # Saving the garbage to look at it would make it old, so the young objects stand in for it.
    kind = _telling_kind([*gc.get_objects(0), *gc.get_objects(1)])
    return collect.YOUNG, kind if gc.collect(1) else None


def _telling_kind(garbage: list[object]) -> str | None:
    """Only a name, since a class that is made for one instance would keep that instance alive."""
    kinds = Counter(map(type, garbage))
    return classes.class_name(max(kinds, key=lambda each: (*_interest(each), kinds[each]))) if kinds else None


def _interest(kind: type) -> tuple[bool, bool, bool]:
    """The user's own class says most, then an exception or a closure, then a library's; a dict or a cell least."""
    is_telling = issubclass(kind, (BaseException, types.FunctionType, types.GeneratorType))
    home = classes.class_module(kind)
    return classes.is_user_module(home), is_telling, home != "builtins"
