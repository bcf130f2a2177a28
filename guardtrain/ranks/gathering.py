"""Gathering each rank's share of a checkpoint on rank 0, with no collective that a missing rank could hold up."""

import contextlib
import json
import time
import zlib
from typing import Any

from guardtrain.ranks.store import AgreementEnded, JobStore, read

_PATIENCE_SECONDS = 30.0  # how long rank 0 waits for all values. It would wait at the save's barrier anyway
_SHORTEST_PAUSE_SECONDS = 0.001
_PAUSE_SHARE = 0.1  # a pause is this share of the time waited

Moment = list[Any]  # a step, and then plain data that says where in it


def gather(topic: str, moment: Moment, own: object, rank: int, world_size: int) -> list[Any]:
    """Return each rank's value, or None where it is not known. Only rank 0 waits, and hears of any other.

    A signal can make the ranks save at different moments. A rank's value is then left out, and is not waited for.

    Args:
        own: This rank's value. A rank that has none gives None, so that rank 0 does not wait for it.
    """
    values: list[Any] = [None] * world_size
    values[rank] = own
    with contextlib.closing(JobStore()) as store, contextlib.suppress(AgreementEnded):
        if rank == 0:
            _fill_in_others(values, store, topic, moment)
        else:
            store.ask("set", f"{topic}/{rank}", zlib.compress(json.dumps([moment, own]).encode()))
    return values


def _fill_in_others(values: list[Any], store: JobStore, topic: str, moment: Moment) -> None:
    # This has the moment of the last gathering that lacked a value. That value may have come since, and is no answer.
    incomplete_key = f"{topic}/incomplete"
    incomplete = json.loads(read(store, incomplete_key) or "null")
    began = time.monotonic()
    for rank in range(1, len(values)):
        values[rank] = _receive(store, f"{topic}/{rank}", moment, incomplete=incomplete, began=began)
        store.ask("delete_key", f"{topic}/{rank}")
    if any(value is None for value in values):
        store.ask("set", incomplete_key, json.dumps(moment))
    else:
        store.ask("delete_key", incomplete_key)


def _receive(store: JobStore, key: str, moment: Moment, *, incomplete: Moment | None, began: float) -> Any:
    """Wait until a rank has come to this gathering. Return its value, if that is of the same moment."""
    while True:
        if sent := read(store, key):
            its_moment, value = json.loads(zlib.decompress(sent))
            if its_moment == moment:
                return value
            # Ranks that train together are within a step of each other. Anything else is left from an earlier save.
            if abs(its_moment[0] - moment[0]) <= 1 and its_moment != incomplete:
                return None
        waited = time.monotonic() - began
        if waited > _PATIENCE_SECONDS:
            return None
        time.sleep(max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SHARE * waited))
