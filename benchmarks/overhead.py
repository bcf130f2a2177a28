"""What each callback adds to a healthy step, all threads counted.

Two processes differ by more than the guard costs, so each variant is compared with itself: its Trainer has the
callback for a few steps, and is without it for as many, again and again. What goes by the clock, such as writing the
log, is thus charged for twice the time. The variants run one after another, in several rounds of new processes.

With --accelerator cuda, the step is made to take 10 ms and its wall time counts. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import importlib.util
import logging
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise

import lightning.pytorch as L
import torch
from torch import nn

import guardtrain

SCRIPTS = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
VARIANTS = ["nothing", "empty callback", "MemoryMonitor", "MemoryGuard", "DeviceStatsMonitor", "TraceML"]
TARGETS = {"DeviceStatsMonitor": 0.04, "TraceML": 0.25}  # the most that the guard may add, as a share of what they add
GPU_STEP_SECONDS, GPU_TARGET = 0.01, 0.01
TURN, WARM_UP_TURNS = 25, 8


def make_callbacks(variant):
    if variant == "TraceML":
        from traceml_ai.integrations import lightning as traceml

        traceml.init()
        return [traceml.TraceMLCallback()]
    if variant == "DeviceStatsMonitor":
        return [L.callbacks.DeviceStatsMonitor(cpu_stats=True)]
    if variant == "nothing":
        return []
    return [L.Callback() if variant == "empty callback" else getattr(guardtrain, variant)()]


class Model(L.LightningModule):
    """A small MLP. It takes the Trainer's callbacks off, and puts them back, between two steps."""

    def __init__(self, turns, clock):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        self.turns, self.clock, self.times, self.other_threads = turns, clock, [], []

    def on_train_start(self):
        self.callbacks_in_turn = [self.trainer.callbacks, []]
        self.products = products_that_take(GPU_STEP_SECONDS, self.device) if self.device.type == "cuda" else None

    def training_step(self, batch, batch_idx):
        if self.products:
            self.products()
        return self.net(batch).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.products:
            torch.cuda.synchronize()  # or the host's time would hide behind the device's
        turn, steps = divmod(batch_idx + 1, TURN)
        if steps == 0:
            self.times.append(self.clock())
            if turn in (WARM_UP_TURNS, WARM_UP_TURNS + self.turns):
                self.other_threads.append(time.process_time() - time.thread_time())
            self.trainer.callbacks = self.callbacks_in_turn[turn % 2]
            self.trainer.should_stop = turn == WARM_UP_TURNS + self.turns

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def products_that_take(seconds, device):
    matrix = torch.randn(4096, 4096, device=device)

    def multiply(times):
        for _ in range(times):
            matrix @ matrix

    for _ in range(2):  # the first warms up
        began = time.perf_counter()
        multiply(20)
        torch.cuda.synchronize()
    times = max(1, round(seconds * 20 / (time.perf_counter() - began)))
    return lambda: multiply(times)


def measure(variant, accelerator, steps):
    """Gives the seconds of a bare step, and what the variant adds to them."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    model = Model(steps // TURN * 2, time.thread_time if accelerator == "cpu" else time.perf_counter)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=accelerator,
            devices=1,
            callbacks=make_callbacks(variant),
            log_every_n_steps=1 if variant == "DeviceStatsMonitor" else 50,
            default_root_dir=folder,
            max_epochs=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, torch.utils.data.DataLoader([torch.randn(32, 64)] * 100_000, batch_size=None))
    times = model.times[WARM_UP_TURNS - 1 :]
    turns = [(after - before) / TURN for before, after in pairwise(times)]
    with_it, without = statistics.mean(turns[::2]), statistics.mean(turns[1::2])
    threads = (model.other_threads[1] - model.other_threads[0]) / (model.turns // 2 * TURN)
    return without, with_it - without + (threads if accelerator == "cpu" else 0)


@contextlib.contextmanager
def traceml_aggregator():
    """TraceML's own server, on loopback, if TraceML is installed. Its CPU time is not counted."""
    if not importlib.util.find_spec("traceml_ai"):
        yield
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        settings = {"AGGREGATOR_HOST": "127.0.0.1", "AGGREGATOR_PORT": port, "LOGS_DIR": folder, "SESSION_ID": "bench"}
        os.environ.update({f"TRACEML_{name}": value for name, value in settings.items()})
        os.environ["TRACEML_ON_MISSING_AGGREGATOR"] = "raise"
        flags = [
            "--mode=summary",
            f"--aggregator-port={port}",
            "--aggregator-bind-host=127.0.0.1",
            f"--logs-dir={folder}",
        ]
        server = subprocess.Popen([shutil.which("traceml", path=SCRIPTS), "serve", *flags], stdout=subprocess.DEVNULL)
        try:
            yield
        finally:
            server.kill()
            server.wait()


def mean_and_error(values):
    return statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, help="with the callback, in each round (4,000; on a GPU 400)")
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    steps = args.steps or (4000 if args.accelerator == "cpu" else 400)
    variants = [each for each in args.variants if each != "TraceML" or importlib.util.find_spec("traceml_ai")]
    results = {variant: [] for variant in variants}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(args.rounds):
            for variant in variants:
                fewer = 4 if variant in TARGETS else 1  # theirs is large enough to show in a shorter run
                results[variant].append(pool.apply(measure, (variant, args.accelerator, steps // fewer)))
    bare = statistics.mean(each[0] for each in results[variants[0]])
    added = {variant: mean_and_error([each[1] for each in rounds]) for variant, rounds in results.items()}
    print(f"a bare step takes {bare * 1e6:,.0f} µs; added to it, over {args.rounds} rounds:")
    for variant, (mean, error) in added.items():
        print(f"  {variant:20} {mean * 1e6:7.1f} ± {error * 1e6:.1f} µs")
    guard = added.get("MemoryGuard", (0, 0))[0]
    shares = {f"what {name} adds": (guard / added[name][0], most) for name, most in TARGETS.items() if name in added}
    if args.accelerator == "cuda":
        shares = {"a step": (guard / bare, GPU_TARGET)}
    for whole, (share, most) in shares.items():
        print(f"MemoryGuard adds {share:.3f} of {whole} (at most {most})")
    return any(share > most for share, most in shares.values())


if __name__ == "__main__":
    with traceml_aggregator():
        sys.exit(main())
