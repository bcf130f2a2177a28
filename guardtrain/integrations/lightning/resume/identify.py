"""Describing how a Trainer's fit starts, and which job it belongs to."""

import multiprocessing
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from guardtrain.engine.options import Options
from guardtrain.integrations.lightning.internals import loading, loops
from guardtrain.integrations.supervised import job_of
from guardtrain.resume.choosing.collector import IdentityCollector, optimizer_settings
from guardtrain.resume.identity import Identity
from guardtrain.resume.job import Job
from guardtrain.resume.ledger import ProcessLedger, SpawnedLedger

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "precision")
_CHANGED_BY_A_FIT = ("model.", "datamodule.", "the layers", "the data")

_unfinished: "weakref.WeakKeyDictionary[object, Identity]" = weakref.WeakKeyDictionary()


def job_of_fit(trainer: "Trainer", options: Options) -> Job:
    """Describe the job that the fit belongs to. A `fast_dev_run` is a job of its own, which never resumes."""
    folder = loops.guards_folder(trainer, options.dirpath)
    if getattr(trainer, "fast_dev_run", False):
        return Job(folder, ProcessLedger())
    if loops.is_spawned(trainer):
        return job_of(options, folder, SpawnedLedger(_processes_before()))
    return job_of(options, folder)


def identity_of(trainer: "Trainer", job: Job) -> Identity:
    """Describe the fit as it is before it has loaded anything."""
    collector = _collect(trainer)
    if not job.resumes:
        return collector.identity()
    collector.add_variables()
    identity = collector.identity()
    first = _unfinished.setdefault(trainer.lightning_module, identity)
    if first is identity:
        return identity
    # What an earlier fit has changed in this very model is no new setting.
    own = {name: value for name, value in identity.values.items() if not _is_changed_by_a_fit(name)}
    kept = {name: value for name, value in first.values.items() if _is_changed_by_a_fit(name)}
    return replace(identity, values={**own, **kept})


def _collect(trainer: "Trainer") -> IdentityCollector:
    model = trainer.lightning_module
    datamodule = getattr(trainer, "datamodule", None)
    data = loading.training_data_source(trainer)
    collector = IdentityCollector()
    collector.add_command()
    collector.add_settings("hparams", dict(model.hparams))
    collector.add_model(model)
    collector.add_attributes("model", model, without=loading.KEPT_BY_LIGHTNING)
    if datamodule is not None:
        collector.add_settings("datamodule.hparams", dict(datamodule.hparams))
        collector.add_attributes("datamodule", datamodule, without=loading.KEPT_BY_LIGHTNING)
    collector.add_settings("trainer", {name: getattr(trainer, name) for name in _TRAINER_SETTINGS})
    if loops.is_a(data, "DataLoader"):
        collector.add_settings("batch_size", vars(data).get("batch_size"))
    collector.add_seed_and_data(data)
    return collector


def is_retry(trainer: "Trainer") -> bool:
    """Tell whether this very model has been in a fit of this process that was saved, and did not finish."""
    return trainer.lightning_module in _unfinished


def forget(trainer: "Trainer") -> None:
    """Forget how the model's fit started, once that has left nothing to resume."""
    _unfinished.pop(trainer.lightning_module, None)


def optimizers_of(trainer: "Trainer") -> dict[str, str]:
    """Name the settings of the fit's optimizers and schedulers."""
    return optimizer_settings(trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs])


def _is_changed_by_a_fit(name: str) -> bool:
    return name.startswith(_CHANGED_BY_A_FIT) and not name.startswith("datamodule.hparams")


def _processes_before() -> int:
    """Count the processes that the script had started before this one, whose name is such as `SpawnProcess-3`."""
    number = multiprocessing.current_process().name.rpartition("-")[2].rpartition(":")[2]
    return int(number) - 1 if number.isdecimal() else 0
