"""One of two gloo ranks with a loop of their own. It runs the function that it is given the name of."""

import contextlib
import errno
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guardtrain import Guard, MemoryLimitReached, torch_internals
from guardtrain.checkpoint import cost as save_cost
from guardtrain.engine.publish.findings_exchange import FindingsExchange
from guardtrain.policy import thresholds
from guardtrain.policy.actions import Checkpoint
from guardtrain.policy.observations import Reading
from guardtrain.ranks import polls
from guardtrain.ranks.store import JobStore
from guardtrain.sensing import limits
from tests.sensing.fake_cgroup import mount, write_v2
from tests.training import MIB, block, used_now

RANK = int(os.environ["RANK"])
kept = []


def make_model():
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    train(model)
    return model


def train(model):
    model(torch.ones(4)).sum().backward()


def save(model):
    return lambda path: torch.save(model.module.state_dict(), path)


def save_on_rank_0(model):
    return lambda path: RANK or torch.save(model.module.state_dict(), path)


def told(guard):
    return [(event.kind, event.rank, event.message) for event in guard.events]


def run_to_the_end(guard, model, each_step, steps=400):
    try:
        with guard:
            for step in range(steps):
                train(model)
                each_step(step)
                guard.step()
    except (MemoryLimitReached, RuntimeError) as error:
        return {"error": type(error).__name__, "checkpoint": getattr(error, "checkpoint", None), "told": told(guard)}
    return {"error": None, "told": told(guard)}


def healthy():
    """Twice, as a sweep would. The polls' clock stands still, so only the room sets their pace."""
    requests, ask, model, keys = [], JobStore.ask, make_model(), []
    JobStore.ask = lambda *request: requests.append(request) or ask(*request)
    polls.Polls.__init__.__defaults__ = (lambda: False, lambda: 0.0)
    for _ in range(2):
        with Guard(model, save=save_on_rank_0(model)) as guard:
            for step in range(600):
                train(model)
                if step == 200:
                    requests.clear()
                with torch_internals.CollectivesRefused():
                    guard.step()
            asked = len(requests)
        dist.barrier()
        keys.append(torch_internals.default_store().num_keys())
        dist.barrier()
    return {"asked": asked, "keys": keys, "told": told(guard)}


def uneven():
    """With the guard around `join()`, and within it, where a rank leaves it first."""
    polls.PATIENCE_SECONDS = 0.2
    model, events = make_model(), []
    with Guard(model, save=save_on_rank_0(model)) as guard:
        for _ in range(3):
            with model.join():
                for _ in range(7 if RANK else 3):
                    train(model)
                    guard.step()
            guard.epoch_end()
    events += told(guard)
    with model.join(), Guard(model) as guard:
        for _ in range(7 if RANK else 3):
            train(model)
            guard.step()
    return {"told": events + told(guard)}


def uneven_and_leaking():
    polls.PATIENCE_SECONDS = 0.2
    model = make_model()
    guard = Guard(model, save=save(model), spill=False, host_limit=used_now() + 80 * MIB)
    with contextlib.suppress(RuntimeError), guard, model.join():
        for _ in range(400 if RANK else 3):
            train(model)
            kept.append(block(1))
            guard.step()
    return {"told": told(guard)}


def uneven_epochs_and_a_save_on_rank_0():
    polls.PATIENCE_SECONDS = 0.2
    model = make_model()

    def save_and_wait(path):
        save_on_rank_0(model)(path)
        dist.barrier()

    guard = Guard(model, save=save_and_wait, spill=False, host_limit=used_now() + 100 * MIB)
    with contextlib.suppress(RuntimeError), guard:
        for _ in range(100):
            with model.join():
                for _ in range(12 if RANK else 9):
                    train(model)
                    RANK and kept.append(block(0.5))
                    guard.step()
    return {"told": told(guard)}


def sudden_leak():
    """It starts just after a poll, far faster than the ranks allow for, and ends before the limit."""
    model = make_model()
    polls.Polls.__init__.__defaults__ = (lambda: False, lambda: 0.0)
    thresholds.GAPS_OF_ROOM = 0.1
    guard = Guard(model, save=save(model), spill=False, host_limit=used_now() + 400 * MIB)

    def leak(step):
        if RANK and step >= 94 and len(kept) < 18:
            kept.append(block(20))

    return run_to_the_end(guard, model, leak, steps=125)


def guard_on_one():
    polls.PATIENCE_SECONDS = 0
    model = make_model()
    if RANK == 0:
        return run_to_the_end(Guard(model), model, lambda step: None, steps=20)
    for _ in range(20):
        train(model)
    return {}


def killed_in_a_step():
    model, pauses = make_model(), []
    polls.time.sleep = pauses.append
    ended = run_to_the_end(Guard(model), model, lambda step: RANK and step == 50 and die())
    return {**ended, "pauses": pauses}


def killed_in_a_save():
    model = make_model()
    guard = Guard(
        model, save=lambda path: die() if RANK else save(model)(path), spill=False, host_limit=used_now() + 60 * MIB
    )
    return run_to_the_end(guard, model, lambda step: RANK and kept.append(block(1)))


def full_disk_before_collectives():
    """Three saves fail. Besides, rank 1 cannot pass its events on, and an earlier attempt has died early."""
    model, saves = make_model(), []

    def fail(rank, attempt):
        if (rank, attempt) == (RANK, len(saves)):
            raise OSError(errno.ENOSPC, "No space left")

    def save_and_wait(path):
        saves.append(path)
        fail(rank=1, attempt=1)
        dist.all_gather_object([None, None], RANK)
        save_on_rank_0(model)(path)
        fail(rank=0, attempt=2)
        dist.broadcast_object_list([path])
        dist.send(torch.ones(1), 0) if RANK else dist.recv(torch.ones(1), 1)
        fail(rank=0, attempt=3)
        dist.barrier()

    if RANK:
        os.environ["GUARDTRAIN_STRICT"], FindingsExchange.send = "0", lambda *arguments: 1 / 0
    else:
        polls.Polls(JobStore(), 0, 2).end("a crash")
    dist.barrier()
    guard = Guard(model, save=save_and_wait, spill=False, host_limit=used_now() + 60 * MIB)
    RANK or dist.barrier()  # rank 1 starts first
    with contextlib.suppress(MemoryLimitReached), guard:
        RANK and dist.barrier()
        for step in range(400):
            train(model)
            RANK and kept.append(block(1))
            if RANK and step in (5, 10, 15):
                guard._session._saves.ask_for(Checkpoint("host", Reading(0, MIB), False))
            guard.step()
    return {"told": told(guard), "checkpoint": guard.events[-1].checkpoint}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def under_slurm():
    """Rank 0 is the heavy one."""
    kept.append(block(1 if RANK else 200))
    model = make_model()
    with Guard(model) as guard:
        for _ in range(3):
            train(model)
            guard.step()
        reading = guard._session._observer.read_again("host")
        dist.barrier()
    return {"used": reading.level, "room": reading.room, "sharers": reading.sharers, "others": reading.sharers_level}


def in_cgroups():
    """Of their own, and then one for both. Rank 1 has less room than rank 0 needs for a checkpoint."""
    model, seen = make_model(), {}
    model.register_buffer("table", block(40))
    needs, reading = [], save_cost.SaveCost.reading

    def note_needs(*arguments, **options):
        needs.append((saving := reading(*arguments, **options)).needs)
        return saving

    save_cost.SaveCost.reading = note_needs
    for name, group in (("apart", f"group{RANK}"), ("shared", "group0")):
        with pytest.MonkeyPatch.context() as patch:
            mount(Path(f"{name}{RANK}").absolute(), patch, "0::/\n", [("/", Path(group).absolute(), "cgroup2 none rw")])
            if name == "apart":
                write_v2(Path(group), 1024 * MIB, (1004 if RANK else 100) * MIB)
            with Guard(model, save=save_on_rank_0(model), dirpath=name) as guard:
                for _ in range(3):
                    dist.barrier()
                    guard.step()
                foreseen = needs[-1]
                guard._session._saves.ask_for(
                    Checkpoint("host", guard._session._observer.read_again("host"), is_needed=True)
                )
                for _ in range(3):
                    dist.barrier()
                    guard.step()
        seen[name] = {"needs": foreseen, "kinds": [event.kind for event in guard.events]}
    return seen


if __name__ == "__main__":
    limits.PROC = Path("no such folder")  # this machine's own cgroups
    polls.PATIENCE_SECONDS = 600  # whatever the machine's load, and so that a wait in vain fails the test
    dist.init_process_group("gloo")
    Path(f"rank{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]]()))
