"""Describing how a Trainer's fit starts, and which job it belongs to."""

import multiprocessing
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from guardtrain.engine.options import Options
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.supervised import job_of
from guardtrain.resume.identity import Identity
from guardtrain.resume.job import Job
from guardtrain.resume.ledger import SpawnedLedger
from guardtrain.resume.values import Values, optimizer_settings

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "precision")
_CHANGED_BY_A_FIT = ("model.", "datamodule.", "the layers", "the data")

_unfinished: "weakref.WeakKeyDictionary[object, Identity]" = weakref.WeakKeyDictionary()


def job_of_fit(trainer: "Trainer", options: Options, folder: str) -> Job:
    return job_of(options, folder, SpawnedLedger(_processes_before()) if lightning.is_spawned(trainer) else None)


def identity_of(trainer: "Trainer", job: Job) -> Identity:
    """Describe the fit as it is before it has loaded anything."""
    model = trainer.lightning_module
    datamodule = getattr(trainer, "datamodule", None)
    data = lightning_loading.training_data_source(trainer)
    values = Values()
    values.add_command()
    values.add_settings("hparams", dict(model.hparams))
    values.add_model(model)
    values.add_attributes("model", model, without=lightning_loading.KEPT_BY_LIGHTNING)
    if datamodule is not None:
        values.add_settings("datamodule.hparams", dict(datamodule.hparams))
        values.add_attributes("datamodule", datamodule, without=lightning_loading.KEPT_BY_LIGHTNING)
    values.add_settings("trainer", {name: getattr(trainer, name) for name in _TRAINER_SETTINGS})
    if lightning.is_a(data, "DataLoader"):
        values.add_settings("batch_size", vars(data).get("batch_size"))
    values.add_seed_and_data(data)
    if job.resumes:
        values.add_variables()
    identity = values.identity()
    if not job.resumes:
        return identity
    if (first := _unfinished.get(model)) is not None:  # what that fit has changed in it is no new setting
        own = {name: value for name, value in identity.values.items() if not _is_changed_by_a_fit(name)}
        kept = {name: value for name, value in first.values.items() if _is_changed_by_a_fit(name)}
        return replace(identity, values={**own, **kept})
    _unfinished[model] = identity
    return identity


def is_retry(trainer: "Trainer") -> bool:
    """Tell whether this very model has been in a fit of this process that was saved, and did not finish."""
    return trainer.lightning_module in _unfinished


def forget(trainer: "Trainer") -> None:
    """Call when the fit has left nothing to carry on."""
    _unfinished.pop(trainer.lightning_module, None)


def optimizers_of(trainer: "Trainer") -> dict[str, str]:
    return optimizer_settings(trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs])


def _is_changed_by_a_fit(name: str) -> bool:
    return name.startswith(_CHANGED_BY_A_FIT) and not name.startswith("datamodule.hparams")


def _processes_before() -> int:
    """Count the processes that the script had started before this one, whose name is such as `SpawnProcess-3`."""
    number = multiprocessing.current_process().name.rpartition("-")[2].rpartition(":")[2]
    return int(number) - 1 if number.isdecimal() else 0
