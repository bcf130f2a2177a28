"""Two forked ranks, for which a name that the ranks' agreement needs is missing. It prints what the guard did."""

import json
import os

from guardtrain import MemoryGuard, latest_checkpoint
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup
from guardtrain.patching.table import Row
from tests.training import MIB, Model, assert_same_weights, batches, block, make_trainer, used_now


def fit(model, *callbacks, steps):
    make_trainer(*callbacks, devices=2, strategy="ddp_fork", max_steps=steps).fit(model, batches(2 * steps))
    return model


def leak_on_rank_one(model, output):
    if model.global_rank == 1:
        model.kept.append(block(4))


def note_kind(event):
    with open("kinds.txt", "a") as kinds:
        print(event.rank, event.kind, file=kinds)


if __name__ == "__main__":
    del os.environ["GUARDTRAIN_STRICT"]
    lookup.TABLE = (*lookup.TABLE, Row("torch.nn:Module", "", (Feature.RANKS,), reads="_moved"))
    guard = MemoryGuard(dirpath="healthy")
    assert_same_weights(fit(Model(), guard, steps=40), fit(Model(), steps=40))
    try:
        leaking = MemoryGuard(dirpath="leaking", spill=False, host_limit=used_now() + 250 * MIB, on_event=note_kind)
        fit(Model(leak_on_rank_one), leaking, steps=200)
    except Exception:  # either rank's: the stop, or the loss of the rank that has stopped
        print(json.dumps({"told": [event.message for event in guard.events], "saved": latest_checkpoint("leaking")}))
