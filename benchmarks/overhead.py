"""The CPU time that each callback adds to a healthy step, all threads counted.

The variants take turns, and each round is compared with the bare Trainer's turn in that round.
"""

import argparse
import contextlib
import importlib.util
import logging
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial

from benchmarks.turns import alternate

SCRIPTS = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
VARIANTS = ["bare", "empty callback", "MemoryMonitor", "MemoryGuard", "DeviceStatsMonitor", "TraceML"]


def make_callback(variant):
    import lightning.pytorch as L

    import guardtrain

    if variant == "TraceML":
        from traceml_ai.integrations import lightning as traceml

        traceml.init()
        return traceml.TraceMLCallback()
    if variant == "DeviceStatsMonitor":
        return L.callbacks.DeviceStatsMonitor(cpu_stats=True)
    return L.Callback() if variant == "empty callback" else getattr(guardtrain, variant)()


def train(accelerator, variant, turn):
    import lightning.pytorch as L
    import torch

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

        def training_step(self, batch, batch_idx):
            return self.net(batch).square().mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = not turn.end_step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=accelerator,
            callbacks=[] if variant == "bare" else [make_callback(variant)],
            log_every_n_steps=1 if variant == "DeviceStatsMonitor" else 50,
            default_root_dir=folder,
            max_epochs=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Model(), torch.utils.data.DataLoader([torch.randn(32, 64)] * 100_000, batch_size=None))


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--turn", type=int, default=200, help="steps a turn")
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    variants = [each for each in VARIANTS if each != "TraceML" or importlib.util.find_spec("traceml_ai")]
    times, _ = alternate(partial(train, args.accelerator), variants, rounds=args.rounds, steps=args.turn)
    print(f"a bare step takes {statistics.mean(times['bare']) * 1e6:.0f} µs; added to it, over {args.rounds} rounds:")
    for variant in variants[1:]:
        added = [(mine - bare) * 1e6 for mine, bare in zip(times[variant], times["bare"], strict=True)]
        error = statistics.stdev(added) / len(added) ** 0.5
        print(f"  {variant:20} {statistics.mean(added):6.0f} ± {error:.0f} µs")


if __name__ == "__main__":
    with traceml_aggregator():
        main()
