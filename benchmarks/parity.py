"""Real architectures under `MemoryGuard(compile=True)`, against `torch.compile` by hand with no guard.

    python -m benchmarks.parity [NAME ...]

It fails if one falls back, builds other graphs, or is more than 2% slower.
"""

import argparse
import itertools
import logging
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


def slower_by(times):
    """The median over the rounds, and its standard error."""
    ratios = [mine / theirs - 1 for mine, theirs in zip(times["guard"], times["hand"], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    return middle, 0.93 * (high - low) / len(ratios) ** 0.5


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
    parser.add_argument("--rounds", type=int, default=150)
    args, failed = parser.parse_args(), False
    print(f"torch {torch.__version__}, {args.rounds} rounds of 5 steps")
    for name in args.names:
        times, results = alternate(partial(train, name), ["hand", "guard"], rounds=args.rounds, steps=5, warm_up=4)
        (theirs, _), (mine, has_fallen_back) = results.values()
        (slower, error), by_hand = slower_by(times), statistics.median(times["hand"]) * 1e3
        failed |= has_fallen_back or slower > MOST_SLOWER or mine != theirs
        text = f"{name:8} by hand {by_hand:5.1f} ms, guard {slower:+.1%} ± {error:.1%}; graphs {theirs} and {mine}"
        print(text + "; FELL BACK" * has_fallen_back, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
