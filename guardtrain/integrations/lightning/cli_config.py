"""Letting LightningCLI overwrite the `config.yaml` that this same job has saved, and no other."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint.seal import seal_of
from guardtrain.common.file_tree import absolute, exists
from guardtrain.engine.options import Options
from guardtrain.integrations.lightning.internals import loops
from guardtrain.integrations.supervised import job_of, options_under_run
from guardtrain.resume import records
from guardtrain.resume.records import Sealed

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_SAVED = "_guardtrain_saved"


def allow_own_config(trainer: "Trainer", options: Options) -> None:
    """Step into the next `setup` of each `SaveConfigCallback`, which would refuse a restart in the same folder."""
    needed = Options(resume=options.resume, dirpath=options.dirpath, intervenes=options.intervenes)  # it can be pickled
    for saver in _config_savers(trainer):
        # This patch takes itself off. `Patches` is not used, since a spawned rank has to get it in a pickle.
        vars(saver)["setup"] = partial(_setup, saver, needed)


def saved_config(trainer: "Trainer") -> Sealed | None:
    """Return the config that LightningCLI has saved for this fit, if it has."""
    return next((vars(saver).get(_SAVED) for saver in _config_savers(trainer)), None)


def _config_savers(trainer: "Trainer") -> list[Any]:
    return [saver for saver in loops.callbacks_of(trainer, "SaveConfigCallback") if hasattr(saver, "overwrite")]


def _setup(saver: Any, options: Options, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
    """Run the callback's own `setup`, which may overwrite a config of this job's, and seal what it has saved."""
    del vars(saver)["setup"]
    overwrites = saver.overwrite
    path = None
    if saver.save_to_log_dir and not saver.already_saved and not overwrites:
        path = absolute(os.path.join(str(trainer.log_dir), saver.config_filename))
        saver.overwrite = trainer.strategy.broadcast(trainer.is_global_zero and _is_own(path, trainer, options))
    try:
        saver.setup(trainer, pl_module, stage)
    finally:
        saver.overwrite = overwrites
    if path is not None and trainer.is_global_zero and exists(path):
        vars(saver)[_SAVED] = Sealed(path, seal=seal_of(path))


def _is_own(path: str, trainer: "Trainer", options: Options) -> bool:
    """Tell whether the file is a config that an earlier start of this job has saved, and is unchanged."""
    options = options_under_run(options)
    job = job_of(options, loops.guards_folder(trainer, options.dirpath))
    if not exists(path):
        return False
    configs = [Sealed(*fit.config) for fit in job.earlier_fits if fit.config]
    configs += [record.config for record in records.records_in(job.folder) if record.config and job.owns(record)]
    # A folder that is named by the time is a link to the first attempt's.
    found = (os.path.realpath(path), seal_of(path))
    return any((os.path.realpath(config.path), config.seal) == found for config in configs)
