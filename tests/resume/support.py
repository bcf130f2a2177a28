"""Interrupting a fit, and starting it again as a new process or a new attempt would."""

from pathlib import Path

import lightning.pytorch as L
import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.resume import job, keeper, signals
from guardtrain.supervisor.protocol import VARIABLE, Supervision
from tests.training import Model, fit, of_this_process

STEPS = 9
QUIET = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory", "ignore:Be aware that when", "ignore:.*last.*is set", "ignore:You're resuming"
)


def new_process():
    """Forget all that a process remembers of its fits."""
    job._process_ledgers.clear()
    keeper._process_name.cache_clear()
    signals._outrun.clear()


def interrupt(model=None, *callbacks, resume=True, **options):
    """Run one step in a process of its own, and return the checkpoint."""
    with pytest.raises(MemoryLimitReached) as stop:
        fit(model or Model(), MemoryGuard(host_limit="2MiB", resume=resume), *callbacks, steps=STEPS, **options)
    new_process()
    return stop.value.checkpoint


def steps_run(model=None, *callbacks, resume=True, **options):
    model = model or Model()
    fit(model, MemoryGuard(resume=resume), *callbacks, steps=STEPS, **options)
    return model.batches_run


def with_hparams(**hparams):
    model = Model()
    model.hparams.update(hparams)
    return model


def guards_files(folder="."):
    return sorted(path.name for path in Path(folder).rglob("guard-*"))


class CrashAt(L.Callback):
    def __init__(self, step):
        self.own = of_this_process(step=step)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.own.step:
            raise ZeroDivisionError


def crash(model, step, *callbacks, resume=True, **options):
    with pytest.raises(ZeroDivisionError):
        steps_run(model, CrashAt(step), *callbacks, resume=resume, enable_checkpointing=bool(callbacks), **options)
    new_process()


class Run:
    """Gives this process the environment of one attempt after another, as a `guardtrain run` would."""

    def __init__(self, monkeypatch, run="run", **flags):
        self._monkeypatch = monkeypatch
        self._flags = {"run": run, "root": str(Path(f"supervisor-{run}").absolute()), **flags}
        self._attempts = 0
        self.next_attempt()

    def next_attempt(self):
        self.supervision = Supervision(attempt=self._attempts, **self._flags)
        self.supervision.folder.mkdir(parents=True)
        self._monkeypatch.setenv(VARIABLE, self.supervision.as_variable())
        self._attempts += 1
        new_process()

    def end(self):
        for claim in Path().rglob("guard-*.claim"):
            claim.unlink()
        self._monkeypatch.delenv(VARIABLE)
