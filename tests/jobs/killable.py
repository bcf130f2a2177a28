"""A job with workers and a ModelCheckpoint, which sends KILL_WITH to its whole process group in step KILL_AT."""

import hashlib
import os
import random
import signal

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard
from tests.resume.position.jobs import Job, Samples, seed
from tests.training import make_trainer

KILL_AT = 13


class Killable(Job):
    def on_train_start(self):
        if not self.trainer.global_step:
            torch.manual_seed(self.global_rank)
            random.seed(self.global_rank)  # a fork has seeded it by chance

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0 and not batch_idx % 2:
            os.write(1, f"step {self.global_step}\n".encode())
            if self.global_step == KILL_AT and "KILL_WITH" in os.environ:
                os.killpg(0, signal.Signals[os.environ["KILL_WITH"]])
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in self.state_dict().values()))
        os.write(1, f"weights {weights.hexdigest()}\n".encode())


if __name__ == "__main__":
    seed()
    devices = int(os.environ["DEVICES"])
    guards = [MemoryGuard(resume=os.environ["NAME"])] if "NAME" in os.environ else []
    trainer = make_trainer(
        *guards,
        ModelCheckpoint(every_n_train_steps=4),
        enable_checkpointing=True,
        devices=devices,
        strategy=os.environ.get("STRATEGY", "ddp_fork" if devices > 1 else "auto"),
        max_epochs=3,
        accumulate_grad_batches=2,
    )
    trainer.fit(Killable([]), DataLoader(Samples(32 * devices), 2, shuffle=True, num_workers=1), DataLoader(Samples(2)))
