"""Seeded jobs that fill the stand-in card in every way, run by a real Trainer on torch's real allocator.

    tests/gpu/stand_in/run PYTHON -m tests.gpu.made_up_jobs FIRST_SEED COUNT

A run without the guard tells whether a job fits, and how far it gets. The guard then has to keep these promises:

- A job that fits finishes, with no stop. Many end on the very last step that fits.
- A doomed job has a checkpoint with 90% of the steps that it ran, and of those that fit.
- A steady leak, which keeps as much on every step or every few, is stopped before an allocation fails. That is
  asked only if the job runs for eight steps, and would not have failed there without its leak.
- What the card of a failed allocation advises gets the job past the step that failed.

Where the lengths of the batches are random, the last of the second promise and the third are counted but not required.
"""

import collections
import ctypes
import json
import logging
import math
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import lightning.pytorch as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.integrations.lightning import stage  # noqa: F401 (or each fork would import it anew)
from guardtrain.sensing.allocator.look_ahead import LookAhead
from tests.training import MIB, QUIET

KIB, GIB = 2**10, 2**30
CONTEXT = 520 * MIB
BATCH, LENGTH = 32, 64
STEPS_TO_SHOW = 8
BY_LUCK = ", at random lengths"


@dataclass(frozen=True)
class Job:
    """What to run.

    Attributes:
        activations: The bytes of each layer's output, for a full batch of the greatest length.
        shapes: "fixed", "buckets" (a few lengths in turn) or "random".
        graphs: None, "by hand" (a pool beside the step) or "compiled" (the layers run as CUDA graphs).
        keeps: None, "blocks", "joined" (one tensor, by `torch.cat`) or "queue" (the latest blocks only).
        keeps_in: The layer after which blocks are kept, or -1 for the end of the batch.
    """

    seed: int
    activations: tuple
    shapes: str
    is_expandable: bool
    graphs: str | None
    ballast: int
    keeps: str | None
    block: int
    blocks: int
    every: int
    keeps_in: int
    steps: int = 6
    card: int = 1024 * GIB
    batch_size: int = BATCH

    @property
    def rate(self):
        return self.block * self.blocks / self.every if self.keeps else 0

    @property
    def is_steady_leak(self):
        return self.keeps in ("blocks", "joined")

    def length(self, step):
        if self.shapes == "buckets":
            return LENGTH * (4 - step % 3) // 4
        return random.Random(self.seed * 100_000 + step).randint(8, LENGTH) if self.shapes == "random" else LENGTH


class Layer(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(max(1, activation // (4 * BATCH * LENGTH))))

    def forward(self, batch):
        return (batch.unsqueeze(-1) * self.weight).tanh().amax(-1)


class Model(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.layers = nn.ModuleList(map(Layer, job.activations))
        self.kept = collections.deque(maxlen=5 * job.blocks if job.keeps == "queue" else None)

    def on_train_start(self):
        self.ballast = block(self.job.ballast)
        self.joined = block(0)
        if self.job.graphs == "by hand":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                block(max(self.job.activations)).zero_()

    def training_step(self, batch, batch_idx):
        for index, layer in enumerate(self.layers):
            batch = layer(batch)
            self.keep(index)
        return batch.mean()

    def on_train_batch_end(self, *_):
        self.keep(-1)

    def keep(self, place):
        job = self.job
        if place != job.keeps_in or self.trainer.fit_loop.total_batch_idx % job.every or not job.keeps:
            return
        if job.keeps == "joined":
            self.joined = torch.cat([self.joined, block(job.block * job.blocks)])
        else:
            self.kept.extend(block(job.block) for _ in range(job.blocks))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def between(dice, least, most):
    """Each order of magnitude is as likely as another."""
    return int(math.exp(dice.uniform(math.log(least), math.log(most))))


def made_up(seed):
    dice = random.Random(seed)
    largest = between(dice, 4 * MIB, GIB)
    activations = [largest, *(between(dice, max(KIB, largest / 300), largest) for _ in range(dice.randint(1, 5)))]
    dice.shuffle(activations)
    graphs = dice.choice([None] * 6 + ["by hand", "compiled"])
    keeps = dice.choice(["blocks"] * 6 + ["joined", "queue", None, None, None])
    size = between(dice, KIB, GIB)
    job = Job(
        seed,
        tuple(activations),
        shapes="fixed" if graphs == "compiled" else dice.choice(["fixed", "fixed", "buckets", "random"]),
        is_expandable=dice.random() < 0.4,
        graphs=graphs,
        ballast=between(dice, MIB, 4 * GIB),
        keeps=keeps,
        block=size,
        blocks=min(150, max(1, between(dice, MIB, 16 * MIB) // size)),
        every=dice.choice([1, 1, 1, 3]) if keeps == "blocks" else 1,
        keeps_in=dice.randrange(-1, len(activations)),
    )
    peak = run(replace(job, keeps=job.keeps == "queue" and "queue", shapes="fixed"))["peak"]
    if job.is_steady_leak:
        steps = dice.randint(30, 200)
        room = (2 if keeps == "joined" else 1) * job.rate * steps + dice.uniform(0, 1) * largest
        return replace(job, card=int(CONTEXT + peak + room), steps=int(1.5 * room / job.rate) + 50)
    # The card is too small, or so nearly large enough that the allocator's pieces decide.
    swing = peak - job.ballast
    share = dice.choice([dice.uniform(0.3, 1), dice.uniform(1, 1.3), dice.uniform(1, 1.3)])
    return replace(job, card=int(CONTEXT + job.ballast + share * swing + 100 * MIB), steps=100)


def run(job, **guard_options):
    """In a process of its own, since an allocator cannot be made new. Without options, there is no guard."""
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
                Path("outcome.json").write_text(json.dumps(_train(job, guard_options)))
            except BaseException:
                traceback.print_exc()
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        outcome = Path(folder, "outcome.json")
        assert outcome.exists(), f"{job}\n{Path(folder, 'stderr').read_text()[-3000:]}"
        return json.loads(outcome.read_text())


def _timed_looks():
    seconds, usual = [], LookAhead.end_step

    def timed(*arguments):
        began = time.process_time()
        usual(*arguments)
        seconds.append(time.process_time() - began)

    LookAhead.end_step = timed
    return seconds


def _train(job, guard_options):
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    ctypes.CDLL("libcuda.so.1").card_set_size(ctypes.c_size_t(job.card))
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{job.is_expandable}")
    looking = _timed_looks()
    model = Model(job)
    if job.graphs == "compiled":
        for layer in model.layers:
            layer.compile(backend="cudagraphs", dynamic=False)
    guards = [MemoryGuard(**guard_options)] if guard_options else []
    trainer = L.Trainer(accelerator="cuda", devices=1, max_epochs=1, callbacks=guards, **QUIET)
    batches = DataLoader(range(job.steps), None, collate_fn=lambda step: torch.ones(job.batch_size, job.length(step)))
    try:
        trainer.fit(model, batches)
        end = "finished"
    except MemoryLimitReached:
        end = "stopped"
    except RuntimeError as error:  # Lightning's teardown may then fail too, on a gradient of a CUDA graph
        if not any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__context__)):
            raise
        end = "ran out"
    saved = latest_checkpoint("guardtrain") if guards and os.path.exists("guardtrain") else None
    return {
        "end": end,
        "steps": trainer.fit_loop.epoch_loop.batch_progress.total.completed,
        "seconds looking": sum(looking),
        "peak": torch.cuda.max_memory_reserved(),
        "saved": torch.load(saved, map_location="cpu")["global_step"] if saved else 0,
        "cards": {event.kind: event.message for guard in guards for event in guard.events},
    }


def judge(seed):
    """Return the promises that were put to the test by this seed's job, each with its fault or None.

    With them comes the CPU time that looking ahead took, if the job is a doomed leak.
    """
    job = made_up(seed)
    bare = run(job)
    if bare["end"] == "finished":
        return {"fits": _fault_of_fitting(job)}, None
    reached = bare["steps"]
    verdicts = {}
    if reached and job.is_steady_leak:
        verdicts["fits"] = _fault_of_fitting(replace(job, steps=reached))
    guarded = run(job, on_limit="stop")
    # With random lengths it is luck which batch is the first not to fit, so the guard cannot be held to that step.
    by_luck = BY_LUCK if job.shapes == "random" else ""
    if reached:
        told = f"{guarded['end']} after {guarded['steps']} of {reached}, with {guarded['saved']} saved"
        verdicts["has 90% of the steps that it ran"] = told if guarded["saved"] < 0.9 * guarded["steps"] else None
        verdicts[f"has 90% of the steps that fit{by_luck}"] = told if guarded["saved"] < 0.9 * reached else None
    has_shown = job.is_steady_leak and reached >= STEPS_TO_SHOW
    if has_shown and run(replace(job, keeps=None, steps=reached + 1))["end"] == "finished":
        verdicts[f"is stopped{by_luck}"] = None if guarded["end"] == "stopped" else told
    failed = guarded if guarded["end"] == "ran out" else run(job, on_limit="warn")
    blame, fault = _try_the_advice(replace(job, steps=reached + 1), failed["cards"].get("oom", ""))
    return {**verdicts, f"is explained: {blame}": fault}, guarded["seconds looking"] if has_shown else None


def _fault_of_fitting(job):
    outcome = run(job, on_limit="stop")
    is_untouched = outcome["end"] == "finished" and not outcome["cards"].keys() & {"stop", "fallback", "oom"}
    return None if is_untouched else f"{outcome['end']} after {outcome['steps']} of {job.steps}"


def _try_the_advice(job, card):
    if "ran out: fragmentation" in card:
        blame, mended = "fragmentation", replace(job, is_expandable=True)
    elif "ran out: a leak" in card:
        blame, mended = "a leak", replace(job, keeps=None)
    elif advised := re.search(r"batch size from \d+ to about (\d+)", card):
        blame, mended = "the batch", replace(job, batch_size=int(advised[1]))
    else:  # it says that no batch will do
        is_right = card and run(replace(job, batch_size=1))["end"] == "ran out"
        return "no batch fits", None if is_right else f"a batch of 1 fits. {card}"
    return blame, None if run(mended)["end"] == "finished" else f"it still runs out. {card}"


def main(first, count):
    seeds = range(first, first + count)
    tried, faults, costs = collections.Counter(), collections.Counter(), []
    with ProcessPoolExecutor(2) as pool:
        for seed, (verdicts, cost) in zip(seeds, pool.map(judge, seeds), strict=True):
            costs += [] if cost is None else [cost]
            for promise, fault in verdicts.items():
                tried[promise] += 1
                if fault:
                    faults[promise] += 1
                    print(f"{'luck' if BY_LUCK in promise else 'FAIL'} {seed} {promise}: {fault}", flush=True)
    for promise in sorted(tried):
        print(f"{promise}: {tried[promise] - faults[promise]} of {tried[promise]}")
    if costs:
        print(f"looking ahead in a doomed leak: {statistics.median(costs):.1f} s, and at most {max(costs):.0f} s")
    return int(any(BY_LUCK not in promise for promise in faults))


if __name__ == "__main__":
    os.environ["GUARDTRAIN_STRICT"] = "1"
    sys.exit(main(*map(int, sys.argv[1:])))
