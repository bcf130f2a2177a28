"""Spawned ranks crash in step 7, and are then given the checkpoint of step 2."""

import contextlib
import os

from lightning.pytorch.callbacks import ModelCheckpoint

from guardtrain import MemoryGuard
from tests.training import Model, batches, make_trainer


class Crashing(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if not self.batches_run:
            os.write(1, f"begins at {self.global_step}\n".encode())
        if self.global_step == 7:
            raise ZeroDivisionError


if __name__ == "__main__":
    saver = ModelCheckpoint("own", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = make_trainer(
        MemoryGuard(resume="job"), saver, enable_checkpointing=True, strategy="ddp_spawn", max_steps=9
    )
    with contextlib.suppress(Exception):
        trainer.fit(Crashing(), batches(9), ckpt_path=os.environ.get("CKPT_PATH"))
