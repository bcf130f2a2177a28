"""The jobs of kill_at_cap.py, which runs each as ``capped_jobs.py NAME CAP_MIB``. With a cap of 0 it is unguarded.

Sizes are shares of the room that the cap leaves as training starts, so that a job is doomed, or fits, on any machine.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as L
import torch
from kill_at_cap import CAP_MIB, MIB, MID_SAVE, memory_of
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from guardtrain import MemoryGuard, MemoryLimitReached


def nothing(model):
    pass


@dataclass
class Job:
    step: Callable = nothing
    validate: Callable = nothing
    end_validation: Callable = nothing
    end_epoch: Callable = nothing
    epoch: int = 5000
    epochs: int = 1
    validation: int = 0
    weights_mib: int = 40
    is_async: bool = False


def keep(share, every=1):
    return lambda model: (model.global_step + 1) % every or model.kept.append(model.block(share))


def steady(mib, **options):
    step = lambda model: model.kept.append(torch.ones(int(mib * MIB) // 4))  # noqa: E731
    return Job(step, **{"weights_mib": CAP_MIB // 2, **options})


def leak_with_a_peak(model):
    keep(0.001)(model)
    if model.global_step % 150 == 149:
        model.block(0.3)


def fill_a_table(model):
    model.table.update(dict.fromkeys(range(len(model.table), len(model.table) + 30_000)))


def join(model):
    torch.cat(model.kept)


def clear(model):
    model.kept.clear()


DOOMED = {
    **{f"steady_{mib}_mib": steady(mib) for mib in (0.5, 2, 10)},
    **{f"steady_{mib}_mib": steady(mib, weights_mib=CAP_MIB // 4) for mib in (40, 100)},
    "asynchronous_writer": steady(2, is_async=True),
    "speeding_up": Job(lambda model: keep(1e-4 * 1.02**model.global_step)(model)),
    "late_start": Job(lambda model: model.global_step > 500 and keep(0.02)(model)),
    "periodic_peak": Job(leak_with_a_peak),
    "large_stairs": Job(keep(0.28, every=120)),
    "table_that_doubles": Job(fill_a_table),
    "a_jump_each_epoch": Job(end_epoch=keep(0.3), epoch=60, epochs=50),
    "joined_at_the_epochs_end": Job(keep(0.004), end_epoch=join, epoch=150, epochs=2),
    "a_jump_each_validation": Job(validate=keep(0.01), epoch=60, epochs=50, validation=27),
    "joined_at_each_validation": Job(validate=keep(0.003), end_validation=join, epoch=30, epochs=50, validation=12),
    "one_long_validation": Job(validate=keep(0.002), epoch=60, epochs=2, validation=2000),
}
FITTING = {
    "cleared_each_epoch": Job(keep(0.009), end_epoch=clear, epoch=100, epochs=3),
    "cleared_each_validation": Job(validate=keep(0.003), end_validation=clear, epoch=30, epochs=3, validation=300),
    "cache_that_fills": Job(lambda model: model.global_step < 300 and keep(0.003)(model), epoch=600),
    "cache_that_fills_in_chunks": Job(lambda model: len(model.kept) < 4 and keep(0.22, every=50)(model), epoch=600),
    "leak_that_ends_with_the_run": Job(keep(0.003), epoch=300),
    "flat_with_a_high_peak": Job(lambda model: model.global_step % 20 or model.block(0.9), epoch=100),
}
JOBS = {**DOOMED, **FITTING, MID_SAVE: Job(keep(0.28, every=20), weights_mib=200)}


class Model(L.LightningModule):
    def __init__(self, job, progress):
        super().__init__()
        self.job, self.progress, self.kept, self.table = job, progress, [], {}
        self.net = torch.nn.Linear(16, 16)
        self.register_buffer("weights", torch.ones(job.weights_mib * MIB // 4))

    def note(self, **fields):
        print(json.dumps(fields), file=self.progress, flush=True)

    def block(self, share):
        return torch.ones(int(share * self.room) // 4)

    def on_train_start(self):
        self.room = CAP_MIB * MIB - memory_of("self")[0]
        self.on_train_batch_end()

    def training_step(self, batch, batch_idx):
        self.job.step(self)
        return self.net(batch).square().mean()

    def on_train_batch_end(self, *_):
        self.note(used=memory_of("self")[0])

    def validation_step(self, batch, batch_idx):
        self.job.validate(self)

    def on_validation_epoch_end(self):
        self.job.end_validation(self)

    def on_train_epoch_end(self):
        self.job.end_epoch(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=1e-3)


def train(job, cap_mib):
    torch.set_num_threads(1)
    with open("progress", "w") as progress:
        model = Model(job, progress)
        guards = (
            [MemoryGuard(spill=False, host_limit=cap_mib * MIB, on_event=lambda e: model.note(event=e.kind))]
            if cap_mib
            else []
        )
        trainer = L.Trainer(
            accelerator="cpu",
            callbacks=guards,
            plugins=[AsyncCheckpointIO()] if job.is_async else None,
            max_epochs=job.epochs,
            limit_val_batches=job.validation,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        try:
            trainer.fit(model, torch.randn(job.epoch, 4, 16), torch.randn(job.validation or 1, 4, 16))
        except MemoryLimitReached:
            return "stopped"
    return "finished"


if __name__ == "__main__":
    Path("end").write_text(train(JOBS[sys.argv[1]], int(sys.argv[2])))
