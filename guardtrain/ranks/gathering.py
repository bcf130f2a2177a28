"""Bringing each rank's part of a checkpoint to rank 0, with no collective that a missing rank could hold up."""

import contextlib
import json
import time
import zlib
from typing import Any

from guardtrain.ranks.store import JobStore, RanksApart, read

_PATIENCE_SECONDS = 30.0  # rank 0 would wait at the save's barrier anyway
_SHORTEST_PAUSE = 0.001
_PAUSE_SHARE = 0.1

Moment = list[Any]  # a step, and then plain data that says where in it


def gather(topic: str, moment: Moment, own: object, rank: int, world_size: int) -> list[Any]:
    """Return each rank's value, or None where it is not known. Only rank 0 waits, and hears of any other.

    A signal can make the ranks save at different moments. A rank's value is then left out, and is not waited for.

    Args:
        own: This rank's value. A rank that has none gives None, so that rank 0 does not wait for it.
    """
    values: list[Any] = [own if at == rank else None for at in range(world_size)]
    with contextlib.closing(JobStore()) as store, contextlib.suppress(RanksApart):
        if rank:
            store.ask("set", f"{topic}/{rank}", zlib.compress(json.dumps([moment, own]).encode()))
            return values
        # The moment of the last gathering that lacked a value. That value may have come since, and is no answer now.
        incomplete_key = f"{topic}/incomplete"
        incomplete = json.loads(read(store, incomplete_key) or "null")
        began = time.monotonic()
        for at in range(1, world_size):
            values[at] = _receive(store, f"{topic}/{at}", moment, incomplete, began)
            store.ask("delete_key", f"{topic}/{at}")
        if any(value is None for value in values):
            store.ask("set", incomplete_key, json.dumps(moment))
        else:
            store.ask("delete_key", incomplete_key)
    return values


def _receive(store: JobStore, key: str, moment: Moment, incomplete: Moment | None, began: float) -> Any:
    """Wait until a rank has taken part in this gathering. Return its value, if that is of the same moment."""
    while True:
        if sent := read(store, key):
            its_moment, value = json.loads(zlib.decompress(sent))
            if its_moment == moment:
                return value
            # Ranks that train together are at most a step apart. Anything else is left from an earlier save.
            if abs(its_moment[0] - moment[0]) <= 1 and its_moment != incomplete:
                return None
        waited = time.monotonic() - began
        if waited > _PATIENCE_SECONDS:
            return None
        time.sleep(max(_SHORTEST_PAUSE, _PAUSE_SHARE * waited))
