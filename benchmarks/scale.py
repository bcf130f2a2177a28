"""The guard's cost in large processes and long runs. Each case runs in a fresh process.

scale.py [CASE ...]
"""

import compileall
import ctypes
import logging
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import lightning.pytorch as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

MIB = 2**20
QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
# Timing on_train_batch_start would keep the guard from switching it off, as it does in a healthy step.
HOOKS = ("on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end")


class Model(L.LightningModule):
    def __init__(self, seconds=0.0, leak_mib=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
        self.seconds, self.leak_mib, self.kept = seconds, leak_mib, []

    def training_step(self, batch, batch_idx):
        time.sleep(self.seconds)  # stands in for a device's work, which costs the host nothing
        if self.leak_mib:
            self.leak()
        return self.net(batch).square().mean()

    def leak(self):
        self.kept.append(torch.ones(int(self.leak_mib * MIB) // 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def make_batch(index):
    return torch.randn(32, 64)


def timed_guard():
    """A guard that adds the CPU time of its hooks to `seconds`."""
    from guardtrain import MemoryGuard

    def timed(hook):
        def call(self, *args):
            began = time.thread_time()
            hook(self, *args)
            self.seconds += time.thread_time() - began

        return call

    return type(
        "MemoryGuard", (MemoryGuard,), {"seconds": 0.0, **{name: timed(getattr(MemoryGuard, name)) for name in HOOKS}}
    )()


def fit(model, callbacks, steps, workers=0):
    with tempfile.TemporaryDirectory() as folder:
        loader = DataLoader(range(steps), batch_size=None, collate_fn=make_batch, num_workers=workers)
        L.Trainer(callbacks=callbacks, max_epochs=1, default_root_dir=folder, **QUIET).fit(model, loader)


def healthy(steps=1500, mib=400, objects=1_000_000):
    """A 20 ms step with 4 workers and a fragmented heap."""
    ballast = [
        torch.ones(mib * MIB // 4),
        [[number] for number in range(objects // 2)],
        [bytes(900) for _ in range(400_000)],
    ]
    del ballast[2][::2]

    class OtherThreads(L.Callback):
        def on_train_batch_end(self, *args):
            if args[-1] == steps - 1:
                (writer,) = (each for each in threading.enumerate() if each.name == "guardtrain-log")
                self.seconds = time.clock_gettime(time.pthread_getcpuclockid(writer.ident))

    guard, others, began = timed_guard(), OtherThreads(), time.monotonic()
    fit(Model(seconds=0.02), [guard, others], steps, workers=4)
    cost, size = guard.seconds + others.seconds, psutil.Process().memory_info().rss / 2**30
    share = cost / (time.monotonic() - began)
    assert not guard.events, guard.events
    return f"{cost / steps * 1e6:.0f} µs a step, {share:.2%} of the run ({steps:,} steps, {size:.1f} GiB)"


def own_memory():
    """A million steps of `Guard`, with its log, around a step that does nothing."""
    from guardtrain import Guard
    from guardtrain.sensing.host import HostSensor

    sensor, levels, clock = HostSensor(), [], []
    with tempfile.TemporaryDirectory() as folder, Guard(nn.Linear(1, 1), dirpath=folder) as guard:
        for step in range(1, 1_000_001):
            guard.step()
            if step % 1000 == 0:
                guard.epoch_end()
            if step in (10_000, 100_000, 1_000_000):
                time.sleep(2)  # the log's thread catches up, as it would have at any real pace
                sensor.read(exact=True)
                levels.append((sensor.used, sys.getallocatedblocks()))
                clock.append(time.process_time())
    (used, blocks), (used_later, blocks_later) = levels[0], levels[-1]
    return (
        f"{(used_later - used) / 1024:+.0f} KiB and {blocks_later - blocks:+} Python objects from step 10,000 on; "
        f"{(clock[1] - clock[0]) / 0.09:.0f} µs a step up to step 100,000, then {(clock[2] - clock[1]) / 0.9:.0f} µs"
    )


def crowded(native=False):
    """A diagnosis among ten million Python objects, with two live forked workers."""
    from guardtrain.sensing.host import HostSensor

    model, guard, sensor, levels = Model(leak_mib=0.5), timed_guard(), HostSensor(), []
    model.records = [{"id": 1000 + number, "tags": [float(number)]} for number in range(2_500_000)]
    if native:
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        model.leak = lambda: ctypes.memset(libc.malloc(MIB // 2), 1, MIB // 2)

    class Witness(L.Callback):
        def on_train_batch_end(self, *args):
            if args[-1] % 20 == 0:
                sensor.read(exact=True)
                levels.append(sensor.used - args[-1] * MIB // 2 + max(0, sensor.peak_rss - sensor.rss))

    fit(model, [guard, Witness()], 500, workers=2)
    top, extra = guard.diagnoses[0], max(levels[4:]) - levels[4]
    return (
        f"{top.cause} in {guard.seconds:.1f} s of CPU, {extra / MIB:.0f} MiB ({extra / levels[4]:.1%}) of extra memory"
    )


def importing():
    """From bytecode, as after an install: the callback, and then the rest, which loads as the first run starts."""
    import guardtrain

    compileall.compile_dir(guardtrain.__path__[0], quiet=1)
    program = """
import time, lightning.pytorch
began = time.process_time()
from guardtrain import MemoryGuard
MemoryGuard()
built = time.process_time()
import guardtrain.engine.session, guardtrain.integrations.lightning.describe
print(built - began, time.process_time() - built)
"""
    runs = [map(float, subprocess.check_output([sys.executable, "-c", program]).split()) for _ in range(5)]
    first, rest = (statistics.median(times) * 1e3 for times in zip(*runs, strict=True))
    return f"{first:.0f} ms, and {rest:.0f} ms more as the first run starts"


CASES = {
    "4GiB": lambda: healthy(mib=3400),
    "base": healthy,
    "steps-x10": lambda: healthy(steps=15_000),
    "size-x10": lambda: healthy(mib=10_000),
    "objects-x10": lambda: healthy(objects=10_000_000),
    "own-memory": own_memory,
    "crowded": crowded,
    "crowded-native": lambda: crowded(native=True),
    "import": importing,
}


def run(name):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{name:15} {CASES[name]()}", flush=True)


if __name__ == "__main__":
    failures = 0
    for case in sys.argv[1:] or CASES:
        process = multiprocessing.Process(target=run, args=(case,))
        process.start()
        process.join()
        failures += process.exitcode != 0
    sys.exit(failures)
