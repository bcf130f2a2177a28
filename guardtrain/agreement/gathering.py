"""Bringing each rank's part of a checkpoint to rank 0, with no collective that a missing rank could hold up."""

import contextlib
import json
import time
import zlib
from typing import Any

from guardtrain.agreement.store import JobStore, RanksApart, read

_PATIENCE_SECONDS = 30.0  # rank 0 would wait at the save's barrier anyway
_SHORTEST_PAUSE, _PAUSE_SHARE = 0.001, 0.1


def gather(topic: str, moment: object, own: object, rank: int, world_size: int) -> list[Any]:
    """Each rank's value, or None where it is not known. Only rank 0 waits, and hears of any other.

    Args:
        moment: Tells this gathering's values from any that came too late for an earlier one.
    """
    values: list[Any] = [own if at == rank else None for at in range(world_size)]
    with contextlib.closing(JobStore()) as store, contextlib.suppress(RanksApart):
        if rank:
            store.ask("set", f"{topic}/{rank}", zlib.compress(json.dumps([moment, own]).encode()))
            return values
        began = time.monotonic()
        for at in range(1, world_size):
            while (value := _sent(store, f"{topic}/{at}", moment)) is None:
                if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
                    break
                time.sleep(max(_SHORTEST_PAUSE, _PAUSE_SHARE * waited))
            values[at] = value
            store.ask("delete_key", f"{topic}/{at}")
    return values


def _sent(store: JobStore, key: str, moment: object) -> Any:
    sent = read(store, key)
    its_moment, value = json.loads(zlib.decompress(sent)) if sent else (None, None)
    return value if its_moment == moment else None
