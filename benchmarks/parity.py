"""Real architectures under `MemoryGuard(compile=True)`, against `torch.compile` by hand with no guard.

    python -m benchmarks.parity [NAME ...]

It fails if one falls back, builds other graphs, or is more than 2% slower.
"""

import argparse
import itertools
import logging
import os
import statistics
import sys
import tempfile
import warnings
from functools import partial

import lightning.pytorch as L
import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.turns import alternate
from guardtrain import MemoryGuard, torch_internals

MOST_SLOWER = 0.02
# Left alone, glibc sets these by what a process happened to free first, and one then faults in its tensors each step.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class TakesTurns(L.Callback):
    def __init__(self, turn):
        self.turn = turn

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = not self.turn.end_step()


def fit(model, batches, *callbacks, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": folder, **quiet, **options}
        L.Trainer(callbacks=list(callbacks), **options).fit(model.train(), batches)


def compare(train, *, pairs, rounds, warm_up):
    """Runs `train("hand", turn)` against `train("guard", turn)`, in several pairs of processes, as each has its luck.

    Gives how much slower the guard is, a line of figures, and what the last pair returned.
    """
    os.environ.update(STEADY_HEAP)
    shares, steps = [], []
    for _ in range(pairs):
        times, results = alternate(train, ["hand", "guard"], rounds=rounds, steps=5, warm_up=warm_up)
        shares.append(statistics.median(mine / theirs - 1 for theirs, mine in zip(*times.values(), strict=True)))
        steps += times["hand"]
    slower, spread = statistics.median(shares), f"{min(shares):+.1%} to {max(shares):+.1%}"
    return slower, f"by hand {statistics.median(steps) * 1e3:.1f} ms, guard {slower:+.1%} ({spread})", results


def train(name, variant, turn):
    torch.manual_seed(0)
    model, batch, by_hand = ARCHITECTURES[name]()
    guards = [MemoryGuard(compile=True)] if variant == "guard" else []
    for attribute in () if guards else by_hand:
        setattr(model, attribute, torch.compile(getattr(model, attribute)))
    fit(model, itertools.repeat(batch), *guards, TakesTurns(turn))
    has_fallen_back = any(each.rung != "inductor" or "fallback" in (e.kind for e in each.events) for each in guards)
    return torch_internals.graphs_compiled(), has_fallen_back


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=60)
    args, failed = parser.parse_args(), False
    print(f"torch {torch.__version__}, {args.pairs} pairs of processes, {args.rounds} rounds of 5 steps")
    for name in args.names:
        slower, text, results = compare(partial(train, name), pairs=args.pairs, rounds=args.rounds, warm_up=20)
        (theirs, _), (mine, has_fallen_back) = results.values()
        failed |= has_fallen_back or slower > MOST_SLOWER or mine != theirs
        print(f"{name:8} {text}; graphs {theirs} and {mine}" + "; FELL BACK" * has_fallen_back, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
