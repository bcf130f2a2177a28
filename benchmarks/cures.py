"""What the guard gives up to end a growth, on inductor, and when.

    python -m benchmarks.cures [CASE ...]

The leaks are STAND-INS for a fault in a compiled kernel's launcher: inductor's graphs malloc as they run.
"""

import argparse
import ctypes
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import lightning.pytorch as L
import psutil
import torch
from torch import nn

from benchmarks.parity import TakesTurns, compare, fit
from guardtrain import MemoryGuard

MIB = 2**20
PARTS = ("encoder", "decoder", "teacher")
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def make_inductor_leak(mib):
    """In the graphs that have a SiLU, which is the decoder's alone."""
    compile_graph = torch._TorchCompileInductorWrapper.__call__

    def compile_leaky(self, graph, inputs, **options):
        is_leaky, compiled = "silu" in graph.code, compile_graph(self, graph, inputs, **options)

        def run(*args):
            for _ in range(round(mib * 256)):
                ctypes.memset(libc.malloc(4096), 1, 4096)
            return compiled(*args)

        return run if is_leaky else compiled

    torch._TorchCompileInductorWrapper.__call__ = compile_leaky


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.norm, self.activation, self.stage = nn.Linear(64, 64), nn.LayerNorm(64), activation, 0

    def forward(self, x):
        return x + self.activation(self.norm(self.linear(x))) * torch.sigmoid(x * (1 + self.stage / 50))


class Distilled(L.LightningModule):
    def __init__(self, counts=False):
        super().__init__()
        self.counts, self.used = counts, []
        for name, activation in zip(PARTS, (nn.GELU, nn.SiLU, nn.Tanh), strict=True):
            self.add_module(name, nn.Sequential(*(Block(activation()) for _ in range(3))))
        self.counting = [self.decoder[1]]

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self.teacher(batch)
        self.counting[0].stage += self.counts and batch_idx % 3 == 2
        self.used.append(psutil.Process().memory_info().rss / MIB)
        return (self.decoder(self.encoder(batch)) - target).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def late_growth(self):
        return f"{(min(self.used[-20:]) - min(self.used[-120:-100])) / 100:+.3f} MiB a step at the end"


def outcome(model, guard):
    return f"{guard.rungs}, {model.late_growth()}"


def train_one_leaky_part(variant, turn):
    make_inductor_leak(0.5)
    model, guards = Distilled(), [MemoryGuard(compile=True, max_growth="32MiB")] * (variant == "guard")
    for name in () if guards else PARTS:
        backend = "aot_eager" if name == "decoder" else "inductor"
        setattr(model, name, torch.compile(getattr(model, name), backend=backend))
    fit(model, itertools.repeat(torch.randn(1024, 64)), *guards, TakesTurns(turn))
    return outcome(model, *guards) if guards else None


def part():
    """One of three parts leaks. The step after the cure, against the same arrangement made by hand."""
    _, text, results = compare(train_one_leaky_part, pairs=5, rounds=60, warm_up=40)
    return f"{text}; {results['guard']}"


def storm(of_shapes, by_hand):
    model, options = Distilled(counts=not of_shapes), {"dynamic": False} if of_shapes else {}
    for name in PARTS if by_hand else ():
        setattr(model, name, torch.compile(getattr(model, name), **options))
    guard = MemoryGuard(compile=None if by_hand else options or True, max_growth="24MiB")
    with torch._dynamo.config.patch(cache_size_limit=256):
        fit(model, (torch.randn(64 + of_shapes * index // 3, 64) for index in range(400)), guard)
    return outcome(model, guard)


def threshold(max_growth, mib, steps_to_pass):
    """What has leaked when the first step down comes, as a multiple of `max_growth`."""
    make_inductor_leak(mib / steps_to_pass)
    limit = {"host_limit": mib * MIB * 25} if max_growth.endswith("%") else {}
    guard, steps = MemoryGuard(compile=True, max_growth=max_growth, **limit), 2 * steps_to_pass
    fit(Distilled(), itertools.repeat(torch.randn(64, 64), steps), guard)
    step = next(each.step for each in guard.events if each.kind == "fallback")
    return f"{(step + 1) / steps_to_pass:.2f} times, and then {guard.rungs}"


CASES = {
    "part": part,
    "shapes": partial(storm, True, False),
    "shapes-by-hand": partial(storm, True, True),
    "counter": partial(storm, False, False),
    "counter-by-hand": partial(storm, False, True),
    **{
        f"threshold-{size}-in-{steps}": partial(threshold, size, mib, steps)
        for size, mib in (("32MiB", 32), ("256MiB", 256), ("4%", 128))
        for steps in (100, 1000)
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases whose name contains one of these")
    names = parser.parse_args().names
    for name in (each for each in CASES if not names or any(part in each for part in names)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"{name}: {process.submit(CASES[name]).result()}", flush=True)


if __name__ == "__main__":
    main()
