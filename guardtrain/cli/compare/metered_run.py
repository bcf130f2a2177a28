"""Running a LightningModule through a real Trainer for `guardtrain compare`."""

import copy
import itertools
import tempfile
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from guardtrain.cli.compare.meter import WINDOWS, Meter
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.rungs import Rung
from guardtrain.integrations.lightning.base import Callback

_MAX_STEPS = 10_000  # never reached, but schedulers ask the Trainer how long the run is
_PASSES = 1 + WINDOWS  # the meter's warm-up, and then each of its windows, is one epoch or validation run


class _MeteredTraining(Callback):
    """A callback that puts the module on one rung, and has the meter time each training batch."""

    def __init__(self, rung: Rung, meter: Meter) -> None:
        self._rung = rung
        self._meter = meter
        self.ladder: Ladder | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for scheduler in trainer.lr_scheduler_configs:
            scheduler.strict = False  # there is no validation to give it the metric that it may follow
        if self.ladder is None:
            self.ladder = Ladder(pl_module, [self._rung])
            self.ladder.install()

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self.ladder is not None:
            self.ladder.begin_batch()
        self._meter.begin()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._meter.end()


class _MeteredValidation(_MeteredTraining):
    """A callback that puts the module on one rung, and has the meter time each validation batch."""

    on_validation_start = _MeteredTraining.on_train_start
    on_validation_batch_start = _MeteredTraining.on_train_batch_start
    on_validation_batch_end = _MeteredTraining.on_train_batch_end


class _Batches:
    """A loader that gives the same few batches in turn. It gives copies, since a step may change its batch.

    An epoch lasts from one reading of memory to the next, so that what each epoch clears is no growth.
    """

    def __init__(self, batches: list[Any], meter: Meter) -> None:
        self._batches = batches
        self._meter = meter

    def __iter__(self) -> Iterator[Any]:
        readings = self._meter.readings_taken
        for batch in itertools.cycle(self._batches):
            if self._meter.is_done or self._meter.readings_taken > readings:
                return
            yield copy.deepcopy(batch)


def run_metered(
    module: Any, batches: list[Any], rung: Rung, meter: Meter, *, device: torch.device, forward_only: bool
) -> Ladder | None:
    """Train, or validate, until `meter` is done. Return the ladder that the module ran on."""
    base = next(kind for kind in reversed(type(module).__mro__) if kind.__name__ == "LightningModule")
    namespace = import_module(base.__module__.partition(".core")[0])  # lightning.pytorch or pytorch_lightning
    callback_class = _MeteredValidation if forward_only else _MeteredTraining
    callback = callback_class(rung, meter)
    loader = _Batches(batches, meter)
    with tempfile.TemporaryDirectory() as folder:
        trainer = namespace.Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            callbacks=[callback],
            default_root_dir=folder,
            max_epochs=_PASSES,
            max_steps=_MAX_STEPS,
            limit_val_batches=None if forward_only else 0,
            inference_mode=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if forward_only:
            if type(module).validation_step is base.validation_step:  # type: ignore[attr-defined]
                module.validation_step = module.training_step
            for _ in range(_PASSES):
                if not meter.is_done:
                    trainer.validate(module, loader, verbose=False)
        else:
            trainer.fit(module, loader)
    return callback.ladder
