"""The small job whose healthy step `overhead` times and `counts` counts, and the variants in which it can run."""

import contextlib
import gc
import importlib
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import lightning.pytorch as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import guardtrain
from guardtrain.integrations.any_program import processes
from guardtrain.integrations.any_program.hook import StepHook
from guardtrain.supervisor import protocol
from tests.supervisor.forking_run import main_that_forks

MOST_STEPS = 100_000
LAZY_MODULES = (
    "torch._dynamo",
    "torch.utils.tensorboard",
    "guardtrain.integrations.lightning.stage",
    "guardtrain.integrations.lightning.resume.resumer",
)


def traceml_callback():
    from traceml_ai.integrations import lightning as traceml

    traceml.init()
    return traceml.TraceMLCallback()


@contextlib.contextmanager
def optimizer_hook():
    """Put on the hook with which `guardtrain run` monitors a program that has no guard."""
    run = protocol.Supervision("benchmark", os.getcwd(), dirpath=os.getcwd())
    run.folder.mkdir()
    os.environ[protocol.VARIABLE] = run.as_variable()
    processes.is_to_be_watched = lambda *_, **__: True  # as a fork, this process would be left alone
    with contextlib.closing(StepHook(lambda: guardtrain.Guard.__init__.__kwdefaults__)) as hook:
        hook.register(sys.modules["torch.optim.optimizer"])
        yield


class Variant(NamedTuple):
    """One way to run the job.

    Attributes:
        callback: Makes the Trainer's one callback.
        context: Makes the context in which the job trains.
        is_stream: Whether the data is an `IterableDataset` with no length.
    """

    callback: Callable | None = None
    context: Callable = contextlib.nullcontext
    log_every_n_steps: int = 50
    is_under_run: bool = False
    is_stream: bool = False

    @property
    def bare(self):
        """The same job with nothing added."""
        return Variant(is_stream=self.is_stream)


VARIANTS = {
    "nothing": Variant(),
    "empty callback": Variant(L.Callback),
    "MemoryMonitor": Variant(guardtrain.MemoryMonitor),
    "MemoryGuard": Variant(guardtrain.MemoryGuard),
    "run": Variant(is_under_run=True),
    "MemoryGuard, stream": Variant(guardtrain.MemoryGuard, is_stream=True),
    "run, stream": Variant(is_under_run=True, is_stream=True),
    "any program": Variant(context=optimizer_hook),
    "DeviceStatsMonitor": Variant(lambda: L.callbacks.DeviceStatsMonitor(cpu_stats=True), log_every_n_steps=1),
    "TraceML": Variant(traceml_callback),
}


class Model(L.LightningModule):
    """A small MLP, which calls `turn.end_step` after each step and stops once that gives False."""

    def __init__(self, turn, width, busy_seconds):
        super().__init__()
        layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)]
        self.net = nn.Sequential(*layers)
        self.turn = turn
        self.busy_seconds = busy_seconds

    def training_step(self, batch, batch_idx):
        if self.busy_seconds:
            keep_gpu_busy(self.busy_seconds)
        return self.net(batch).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = not self.turn.end_step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(32, 64)


def keep_gpu_busy(seconds):
    """Work for a fixed time, so that both of a pair take as long, and wait, or the guard's time would be hidden."""
    until = time.perf_counter() + seconds
    matrix = torch.ones(256, 256, device="cuda")
    while time.perf_counter() < until:
        matrix @ matrix
        torch.cuda.synchronize()


def prepare_to_fork():
    """Do once what each fork would otherwise do by itself."""
    for name in LAZY_MODULES:
        importlib.import_module(name)
    # The imports leave a full collection of 0.3 s pending, which would fall on whichever variant allocates first.
    gc.collect()


def train(variant, turn, *, accelerator="cpu", width=256, busy_seconds=0.0):
    """Train in a temporary folder. Call it in a process of its own."""

    def fit(*_):
        data = Stream() if variant.is_stream else [torch.randn(32, 64)] * MOST_STEPS
        with variant.context():
            trainer = L.Trainer(
                accelerator=accelerator,
                devices=1,
                callbacks=[variant.callback()] if variant.callback else [],
                log_every_n_steps=variant.log_every_n_steps,
                max_epochs=1,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(Model(turn, width, busy_seconds), DataLoader(data, batch_size=None))

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if variant.is_under_run:
            multiprocessing.current_process().daemon = False  # or it may not start the attempt
            with contextlib.redirect_stderr(io.StringIO()) as summary:
                status = main_that_forks(fit, ["run", "--", "train.py"])
            assert status == 0, summary.getvalue()
        else:
            fit()
