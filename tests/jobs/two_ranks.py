"""A job of two gloo ranks, of which rank 1 leaks. Each rank writes what it saw to rank<N>.json."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.runtime.ranks import ManyRanks
from tests.jobs.resumable import Resumable
from tests.training import MIB, Model, batches, block, leak_natively, leaking_backend, make_trainer, used_now

MODE = sys.argv[1]


class Job(Model):
    def training_step(self, batch, batch_idx):
        with open(f"steps{self.global_rank}.txt", "a") as steps:
            print(self.current_epoch, batch_idx, file=steps)
        if self.global_rank == 1 and MODE not in ("whole", "compile", "validation"):
            self.kept.append(block(1))
            if MODE.startswith("raise") and self.global_step == 5:
                torch.empty(2**60, dtype=torch.uint8)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        if MODE == "validation" and self.global_rank == 1 and self.global_step:
            self.kept.append(block(1))
        return super().validation_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        if MODE == "raise_and_wait":
            self.trainer.strategy.barrier()

    def configure_model(self):
        if MODE == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return Resumable(50, offset=1000 * self.global_rank)

    def val_dataloader(self):
        return batches(1 + (300 if MODE == "validation" else 3) * self.global_rank)


def leak_on_rank_one():
    if torch.distributed.get_rank() == 1:
        leak_natively(0.5)


def note(event):
    with open(f"on_event{torch.distributed.get_rank()}.txt", "a") as file:
        print(event.kind, file=file)


def main():
    options = {"max_growth": "12MiB", "dirpath": "saved", "on_event": note}
    if MODE == "compile":
        options |= {"compile": {"backend": leaking_backend(leak=leak_on_rank_one)}, "fallback": ["aot_eager", "eager"]}
    elif MODE != "whole":
        torch.optim.Adam(Job().parameters())  # loads what the first step would
        options["host_limit"] = used_now() + (170 if MODE == "fsdp" else 130) * MIB
    if MODE == "unheard":
        os.environ["GUARDTRAIN_STRICT"] = "0"
        vote, votes = ManyRanks.vote, itertools.count()
        ManyRanks.vote = lambda *args: 1 / 0 if torch.distributed.get_rank() and next(votes) == 5 else vote(*args)
    guard, model = MemoryGuard(**options), Job()
    strategy = {"spawn": "ddp_spawn", "fsdp": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}
    trainer = make_trainer(
        guard,
        devices=2,
        strategy=strategy.get(MODE, "ddp"),
        max_epochs=5 if MODE in ("fsdp", "compile", "spawn") else 4,
        accumulate_grad_batches=1 if MODE in ("fsdp", "compile") else 2,
        limit_val_batches=0 if MODE == "fsdp" else None,  # sharded ranks must validate in step
        use_distributed_sampler=False,
        logger=TensorBoardLogger("logs", name="", version=0),
    )
    error = None
    try:
        trainer.fit(model, ckpt_path=latest_checkpoint("saved"))
    except (MemoryLimitReached, torch.multiprocessing.ProcessRaisedException) as caught:
        error = caught
    seen = {
        "error": type(error).__name__,
        "rung": guard.rung,
        "events": [(event.kind, event.rank) for event in guard.events],
        "holders": [diagnosis.holder for diagnosis in guard.diagnoses],
    }
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))
    if error is None and trainer.is_global_zero and MODE != "fsdp":
        torch.save(model.state_dict(), "weights.pt")
    if error is not None and "TORCHELASTIC_RUN_ID" in os.environ and MODE in ("restart", "unheard", "validation"):
        raise error


if __name__ == "__main__":
    main()
