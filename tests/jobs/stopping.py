"""A job that passes its limit in each fourth step, until it has done twelve. MODE says how it trains."""

import argparse
import os
import sys

import torch

from guardtrain import Guard, MemoryGuard, latest_checkpoint
from tests.training import MIB, Model, block, fit, make_batch, used_now

STEPS = 12
MODE = os.environ["MODE"]
KEPT = []


def leak(done):
    if done % 4 == 0 and done < STEPS:
        KEPT.append(block(300))


def leak_in_step(model, output):
    leak(model.global_step + 1)


def trainer(limit, **options):
    model = Model(leak_in_step)
    model.hparams.update(args=argparse.Namespace(width=3))
    return fit(model, MemoryGuard(spill=False, host_limit=limit), steps=STEPS, **options).global_step


def loop(limit):
    model, done = Model(), 0
    key = "step" if "unnamed" in MODE else "global_step"
    if "loads" in MODE and (path := latest_checkpoint("guardtrain")):
        state = torch.load(path)
        model.load_state_dict(state["model"])
        done = state[key]
    optimizer = model.configure_optimizers()
    with Guard(
        model,
        spill=False,
        host_limit=limit,
        save=lambda path: torch.save({"model": model.state_dict(), key: done}, path),
    ) as guard:
        while done < STEPS:
            model.net(make_batch(done)).sum().backward()
            optimizer.step()
            done += 1
            leak(done)
            guard.step()
    return done


if __name__ == "__main__":
    limit = used_now() + 200 * MIB
    if MODE == "forked":
        trainer(limit, strategy="ddp_fork")
    print("done", loop(limit) if MODE.startswith("loop") else trainer(limit))
    sys.stdout.flush()
