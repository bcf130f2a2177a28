"""What agreeing costs, on gloo processes on 127.0.0.1. Run it as `python -m benchmarks.ranks`."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import lightning.pytorch as L
import torch
import torch.distributed as dist

from guardtrain import MemoryGuard
from guardtrain.ranks.store import JobStore
from tests.launchers import ENV, free_port
from tests.ranks.simulated_ranks import SimulatedRanks

WARM_UP = 500
STEPS = 2000
LARGE_JOB = 1000


def other_threads_seconds():
    """Return the CPU time of the guard's threads, and of the store's server."""
    own = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("guardtrain")}
    tasks = Path("/proc/self/task").iterdir()
    counted = (task for task in tasks if int(task.name) in own or "tcpstore" in (task / "comm").read_text())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in counted) / 1e9


class TimedGuard(MemoryGuard):
    """A guard that adds up the time of its hooks around each batch."""

    seconds = 0.0

    def on_train_batch_start(self, *arguments):
        self._timed(super().on_train_batch_start, arguments)

    def on_train_batch_end(self, *arguments):
        self._timed(super().on_train_batch_end, arguments)

    def _timed(self, hook, arguments):
        began = time.perf_counter()
        hook(*arguments)
        self.seconds += time.perf_counter() - began


class Model(L.LightningModule):
    """A small network that calls `after_step` with the index of each batch."""

    def __init__(self, after_step):
        super().__init__()
        nn = torch.nn
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        self.after_step = after_step

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.after_step(batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def fit(callbacks, after_step):
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator="cpu",
            devices=int(os.environ["WORLD_SIZE"]),
            strategy="ddp",
            callbacks=callbacks,
            default_root_dir=folder,
            max_steps=WARM_UP + STEPS + 1,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Model(after_step), torch.utils.data.DataLoader([torch.randn(32, 64)] * 100_000, batch_size=None))


def as_rank(rank, ranks, port, results, work, *arguments):
    os.environ.update(ENV, MASTER_PORT=str(port), WORLD_SIZE=str(ranks), RANK=str(rank), LOCAL_RANK=str(rank))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    work(rank, results, *arguments)


def on_ranks(ranks, work, *arguments):
    """Run `work` on each rank, and return what the ranks have put in their queue."""
    context = multiprocessing.get_context("fork")
    port = free_port()
    results = context.SimpleQueue()
    processes = [
        context.Process(target=as_rank, args=(n, ranks, port, results, work, *arguments)) for n in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [results.get() for _ in iter(results.empty, True)]


def time_the_guard(rank, results, pause):
    """Put in the queue the seconds that the guard takes of a step, and those of the whole step."""
    guard = TimedGuard()
    marks = []

    def after_step(step):
        if pause:
            time.sleep(pause)
        if step in (WARM_UP, WARM_UP + STEPS):
            marks.append((guard.seconds + other_threads_seconds(), time.perf_counter()))

    fit([guard], after_step)
    results.put(tuple((end - start) / STEPS for start, end in zip(*marks, strict=True)))


def overhead(rounds):
    """Two ranks take longer over a step, so more of the work that goes by the clock falls into each."""
    added = {"one rank": [], "one rank with as long a step": [], "two ranks": []}
    for _ in range(rounds):
        one, two = (max(on_ranks(ranks, time_the_guard, 0)) for ranks in (1, 2))
        slowed = max(on_ranks(1, time_the_guard, max(0, two[1] - one[1])))
        for figures, (seconds, _) in zip(added.values(), (one, slowed, two), strict=True):
            figures.append(seconds * 1e6)
    for name, figures in added.items():
        ratio = statistics.median(two / own for two, own in zip(added["two ranks"], figures, strict=True))
        spread = f"{min(figures):.0f} to {max(figures):.0f}"
        print(f"{name}: {statistics.median(figures):.0f} µs a step ({spread}); two ranks add {ratio:.2f} times that")


def lose_a_rank(rank, results, is_guarded):
    def after_step(step):
        if rank == 1 and step == 300:
            results.put(time.monotonic())
            os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.suppress(RuntimeError):
        fit([MemoryGuard()] if is_guarded else [], after_step)
    results.put(time.monotonic())


def killed(rounds):
    for is_guarded in (False, True):
        runs = [on_ranks(2, lose_a_rank, is_guarded) for _ in range(rounds)]
        seconds = statistics.median(ended - killed for killed, ended in runs)
        print(f"{'guarded' if is_guarded else 'unguarded'}: rank 0 ends {1000 * seconds:.0f} ms after rank 1 is killed")


def time_requests(rank, results):
    """Rank 1 asks, with as many other connections open as a large job has. Rank 0 only hosts the store."""
    dist.init_process_group("gloo")
    port = int(os.environ["MASTER_PORT"])
    value = "x" * 80
    count = 20_000
    others = [socket.create_connection(("127.0.0.1", port)) for _ in range(rank * (LARGE_JOB - 2))]
    if others:  # the server looks up each one's name, which can be slow, and has done so once it answers this one
        others.append(dist.TCPStore("127.0.0.1", port, wait_for_workers=False))
    dist.barrier()
    served = other_threads_seconds()
    began = time.perf_counter()
    with contextlib.closing(JobStore()) as store:
        for _ in range(rank * count):
            store.ask("compare_set", "schedule", value, value)
    asked = time.perf_counter() - began
    dist.barrier()
    results.put((rank, (asked if rank else other_threads_seconds() - served) / count, len(others)))


def store(rounds):
    (_, served, _), (_, trip, _) = sorted(on_ranks(2, time_requests))
    print(f"a round trip takes {trip * 1e6:.0f} µs, and {served * 1e6:.0f} µs of the server's CPU")
    for name, options in (("healthy", {}), ("near a limit", {"gap": 1})):
        short, long = (SimulatedRanks(LARGE_JOB, steps, **options).run() for steps in (100, 300))
        rate = (long.requests - short.requests) / (long.now - short.now)
        seconds_a_step = (long.now - short.now) / 200
        print(
            f"{LARGE_JOB:,} simulated ranks, {seconds_a_step:.2f} s a step, {name}: "
            f"{rate:,.0f} requests a second, {rate * served:.1%} of a core"
        )


def main():
    cases = {case.__name__: case for case in (overhead, killed, store)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=cases)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    names = [arguments.case] if arguments.case else list(cases)
    for name in names:
        cases[name](arguments.rounds)


if __name__ == "__main__":
    main()
