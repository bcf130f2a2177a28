"""`trace` beside torch's MemTracker: the peak that each finds, and the CPU time of a training step under each.

python benchmarks/tracing.py
"""

import runpy
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

from guardtrain import trace

ROUNDS = 15


def transformer():
    layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=4, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(1000, 64), encoder, nn.Linear(64, 1000)), torch.randint(1000, (8, 32))


def resnet():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples/compare_models.py"))["resnet"]()


MODELS = {"transformer": transformer, "resnet": resnet}


class Job:
    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs
        self.optimizer = torch.optim.AdamW(model.parameters())
        self.step()

    def step(self):
        self.model(self.inputs).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def under_trace(self):
        with trace(self.model) as traced:
            self.step()
        return traced.peak().total

    def under_memtracker(self):
        tracker = MemTracker()
        tracker.track_external(self.model, self.optimizer)
        with tracker:
            self.step()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def main():
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, median CPU time of {ROUNDS} interleaved rounds, set-up and the peak included\n")
    print("| Model | Peak, trace | Peak, MemTracker | Difference | Step | With trace | With MemTracker |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, build in MODELS.items():
        job = Job(*build())
        ours, theirs = job.under_trace(), job.under_memtracker()
        times = {job.step: [], job.under_trace: [], job.under_memtracker: []}
        for _ in range(ROUNDS):
            for run, taken in times.items():
                began = time.process_time()
                run()
                taken.append(time.process_time() - began)
        medians = " | ".join(f"{1000 * statistics.median(taken):.1f} ms" for taken in times.values())
        print(f"| {name} | {ours:,} B | {theirs:,} B | {ours / theirs - 1:+.2%} | {medians} |")


if __name__ == "__main__":
    main()
