"""What each variant of `small_job` adds to the time of a healthy step, all threads counted.

Each variant runs beside a bare Trainer. The two are forks of one process, and take turns of a few steps on one core,
so that the machine's changes of pace fall on both. What goes by the clock, such as writing the log, is thus charged
for twice the time. Each variant has several such pairs.

With --accelerator cuda on a GPU, the step is made to take about 10 ms, and its wall time counts. On the stand-in card
the step is left as it is, and its CPU time counts. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.guard_parts import LESS_AND_LESS, rows_of
from benchmarks.small_job import VARIANTS, prepare_to_fork, train
from benchmarks.turns import alternate

SCRIPTS = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
BARE_STEP = "a bare step"
# On each kind of hardware, the most that the first of a pair may cost, as a share of the second.
TARGETS = {
    "cpu": {
        ("MemoryGuard", "DeviceStatsMonitor"): 0.04,
        ("MemoryGuard", "TraceML"): 0.25,
        ("run", "MemoryGuard"): 1.5,
        ("run, stream", "MemoryGuard, stream"): 1.5,
        ("any program", "MemoryGuard"): 1.0,
    },
    "stand-in": {("MemoryGuard", "DeviceStatsMonitor"): 0.004},
    "gpu": {("MemoryGuard", BARE_STEP): 0.01},
}
GPU_WORK_SECONDS = 0.009
TURN = 10  # steps
WARM_UP_TURNS = 20


def measure(variant, hardware, steps):
    """Return the seconds of a bare step, and what the variant adds to them."""
    is_gpu = hardware == "gpu"
    accelerator = "cpu" if hardware == "cpu" else "cuda"
    job = partial(train_one_of, {"bare": variant.bare, "varied": variant}, accelerator, is_gpu)
    how = {"warm_up": WARM_UP_TURNS, "start": "fork", "by_wall_time": is_gpu}
    times, _ = alternate(job, ["bare", "varied"], rounds=steps // TURN, steps=TURN, **how)
    bare = statistics.mean(times["bare"])
    return bare, statistics.mean(times["varied"]) - bare


def train_one_of(pair, accelerator, is_gpu, name, turn):
    train(pair[name], turn, accelerator=accelerator, busy_seconds=GPU_WORK_SECONDS if is_gpu else 0.0)


@contextlib.contextmanager
def traceml_aggregator():
    """Run TraceML's own server, on loopback, if TraceML is installed. Its CPU time is not counted."""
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


def hardware_of(accelerator):
    if accelerator == "cpu":
        return "cpu"
    return "stand-in" if os.environ.get("STAND_IN_CARD") else "gpu"


def time_parts(hardware, steps, rounds):
    """Print what each part of the guard adds."""
    tables = []
    for _ in range(rounds):
        added = [measure(variant, hardware, steps)[1] for variant in LESS_AND_LESS[:-1]]
        tables.append(rows_of([*added, 0.0]))
    for name in tables[0]:
        mean, error = mean_and_error([table[name] for table in tables])
        print(f"  {name:40} {mean * 1e6:7.1f} ± {error * 1e6:.1f} µs")


def time_variants(names, hardware, steps, rounds):
    """Print what each variant adds, and return whether a target is missed."""
    results = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            fewer = 4 if name == "DeviceStatsMonitor" else 1  # it is large enough to show in a shorter run
            results[name].append(measure(VARIANTS[name], hardware, steps // fewer))

    costs = {BARE_STEP: statistics.mean(bare for bare, _ in results[names[0]])}
    print(f"A bare step takes {costs[BARE_STEP] * 1e6:,.0f} µs. Added to it, over {rounds} rounds:")
    for name, pairs in results.items():
        costs[name], error = mean_and_error([added for _, added in pairs])
        print(f"  {name:20} {costs[name] * 1e6:7.1f} ± {error * 1e6:.1f} µs")
    has_missed = False
    for (name, other), most in TARGETS[hardware].items():
        if name in costs and other in costs:
            share = costs[name] / costs[other]
            has_missed |= share > most
            print(f"{name} / {other}: {share:.4f} (at most {most})")
    return has_missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=8, help="pairs for each variant")
    parser.add_argument("--steps", type=int, help="of each of a pair (3,000; on a GPU 500)")
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--parts", action="store_true", help="time each part of the guard, in place of the variants")
    args = parser.parse_args()
    hardware = hardware_of(args.accelerator)
    steps = args.steps or (500 if hardware == "gpu" else 3000)
    prepare_to_fork()
    if args.parts:
        return time_parts(hardware, steps, args.rounds)
    names = [name for name in args.variants if name != "TraceML" or importlib.util.find_spec("traceml_ai")]
    return time_variants(names, hardware, steps, args.rounds)


if __name__ == "__main__":
    with traceml_aggregator():
        sys.exit(main())
