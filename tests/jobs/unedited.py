"""Two ranks with workers. Under `guardtrain run` the second passes its limit, and then leaks until it is killed."""

import hashlib
import os
import random
import signal

import torch
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard
from guardtrain.supervisor.protocol import supervision
from tests.resume.position.jobs import Job, Samples, seed
from tests.training import MIB, block, make_trainer, of_this_process, used_now

OWN = of_this_process(attempt=supervision().attempt if supervision() else None)


class Faulty(Job):
    def on_train_start(self):
        OWN.kept = []
        torch.manual_seed(self.global_rank)
        random.seed(self.global_rank)  # a fork has seeded it by chance

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and OWN.attempt == 0 and self.global_step == 3:
            OWN.kept.append(block(150))
        if self.global_rank == 1 and OWN.attempt == 1:
            OWN.kept.append(block(3))
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in self.state_dict().values()))
        os.write(1, f"weights {weights.hexdigest()}\n".encode())


def die_once_saved(event):
    if (OWN.attempt, event.kind, event.rank) == (1, "checkpoint", 1):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    seed()
    guards = (
        []
        if OWN.attempt is None
        else [MemoryGuard(spill=False, host_limit=used_now() + 270 * MIB, on_event=die_once_saved)]
    )
    trainer = make_trainer(*guards, devices=2, strategy="ddp_fork", max_epochs=3, accumulate_grad_batches=2)
    trainer.fit(Faulty([]), DataLoader(Samples(200), 2, shuffle=True, num_workers=1), DataLoader(Samples(2)))
