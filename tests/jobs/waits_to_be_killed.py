"""A fit that waits at step 40 for the file `go`, then fills memory in its validation, and waits there for good."""

import time
from pathlib import Path

from guardtrain import MemoryGuard
from tests.training import MIB, Model, block, fit, used_now


def pause(name, until):
    guard._session._events.log.flush()  # as its thread would within a second
    Path(name).touch()
    while not Path(until).exists():
        time.sleep(0.02)


class Job(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 40:
            pause("training", until="go")

    def validation_step(self, batch, batch_idx):
        if batch_idx == 30:
            pause("validating", until="never")
        if not self.trainer.sanity_checking:
            self.kept.append(block(8))


fit(Model(), steps=1)  # so that what a first fit loads is not counted
guard = MemoryGuard(host_limit=used_now() + 4000 * MIB)
fit(Job(), guard, steps=100, epoch=60, validation=40, logger=True)
