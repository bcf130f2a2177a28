"""A job of two gloo ranks, of which rank 1 leaks. Each rank writes what it saw to rank<N>.json."""

import errno
import itertools
import json
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.ranks import polls
from guardtrain.ranks.voting import DistributedRanks
from tests.jobs.resumable import Resumable
from tests.training import MIB, Model, batches, block, leak_natively, leaking_backend, make_trainer, used_now

MODE, RANK = sys.argv[1], int(os.environ.get("RANK", 0))
IS_SHARDED, HEALTHY = MODE.startswith("fsdp"), ("whole", "unlike", "own_folders")


class Job(Model):
    foreseen = None

    def setup(self, stage):
        if MODE == "nodes":  # the job's own group is up
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        if MODE == "parts":
            self.net[0] = torch.compile(self.net[0], backend="eager")
            self.net[3] = torch.compile(self.net[3], backend=leaking_backend(leak=leak_on_rank_one))
        if MODE == "zero":
            self.net = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((16, 8192), (8192, 16))))

    def configure_optimizers(self):
        if MODE != "zero":
            return super().configure_optimizers()
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)

    def training_step(self, batch, batch_idx):
        with open(f"steps{self.global_rank}.txt", "a") as steps:
            print(self.current_epoch, batch_idx, file=steps)
        if self.global_rank == 1 and MODE not in (*HEALTHY, "compile", "parts", "validation"):
            self.kept.append(block(1))
            if MODE.startswith("raise") and self.global_step == 5:
                torch.empty(2**60, dtype=torch.uint8)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        if MODE == "validation" and self.global_rank == 1 and self.global_step:
            self.kept.append(block(1))
        return super().validation_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        self.foreseen = self.trainer.callbacks[0]._session._observer._save_cost.checkpoint_bytes
        if MODE == "raise_and_wait":
            self.trainer.strategy.barrier()

    def configure_model(self):
        if IS_SHARDED:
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


def fail_in_a_vote():
    os.environ["GUARDTRAIN_STRICT"] = "0"
    vote, votes = DistributedRanks.vote, itertools.count()
    DistributedRanks.vote = lambda *args: 1 / 0 if RANK and next(votes) == 5 else vote(*args)


def fill_the_disk_of_rank_one():
    from torch.distributed.checkpoint import FileSystemWriter

    def write_data(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if RANK:
        FileSystemWriter.write_data = write_data


def make_guard():
    options = {"max_growth": "12MiB", "dirpath": "memory://bucket" if MODE == "fsdp_url" else "saved", "on_event": note}
    if MODE == "compile":
        options |= {"compile": {"backend": leaking_backend(leak=leak_on_rank_one)}, "fallback": ["aot_eager", "eager"]}
    elif MODE not in (*HEALTHY, "parts"):
        torch.optim.Adam(Job().parameters())  # loads what the first step would
        room = {"fsdp": 170, "fsdp_url": 1, "fsdp_full_disk": 60, "zero": 60}.get(MODE, 130)
        options["host_limit"] = used_now() + room * MIB
        options["spill"] = False
    return MemoryGuard(**options)


def main():
    polls.PATIENCE_SECONDS = 600  # whatever the machine's load
    {"unheard": fail_in_a_vote, "fsdp_full_disk": fill_the_disk_of_rank_one}.get(MODE, lambda: None)()
    guard, model, has_outputs = make_guard(), Job(), MODE != "unlike" or RANK == 0
    sharding = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = make_trainer(
        guard,
        **({"num_nodes": 2} if MODE == "nodes" else {"devices": 2}),
        strategy=sharding if IS_SHARDED else "ddp_spawn" if MODE == "spawn" else "ddp",
        max_epochs=1 if MODE == "unlike" else 5 if MODE in ("fsdp", "compile", "spawn") else 4,
        accumulate_grad_batches=1 if IS_SHARDED or MODE in ("compile", "parts") else 2,
        limit_val_batches=0 if IS_SHARDED else None,  # sharded ranks must validate in step
        use_distributed_sampler=False,
        logger=TensorBoardLogger("logs", name="", version=0) if has_outputs else False,
        enable_progress_bar=MODE == "unlike" and has_outputs,
    )
    error = None
    try:
        trainer.fit(model, ckpt_path=latest_checkpoint(f"node{RANK}" if MODE == "own_folders" else "saved"))
    except (MemoryLimitReached, ValueError, torch.multiprocessing.ProcessRaisedException) as caught:
        error = caught
    if MODE == "unlike":
        trainer.validate(model, verbose=False)
    seen = {
        "error": type(error).__name__,
        "message": str(error),
        "checkpoint": getattr(error, "checkpoint", None),
        "step": trainer.global_step,
        "rung": guard.rung,
        "rungs": guard.rungs,
        "events": [(event.kind, event.rank) for event in guard.events],
        "first_message": guard.events[0].message if guard.events else None,
        "holders": [diagnosis.holder for diagnosis in guard.diagnoses],
        "foreseen": model.foreseen,
    }
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))
    if error is None and trainer.is_global_zero and not IS_SHARDED:
        torch.save(model.state_dict(), "weights.pt")
    if error is not None and MODE in ("restart", "unheard", "validation"):
        raise error


if __name__ == "__main__":
    main()
