"""Describing a Trainer's run to the guard."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint.backend import CheckpointBackend, CheckpointWriter
from guardtrain.checkpoint.find import Pointer
from guardtrain.common.file_tree import absolute
from guardtrain.diagnosis.census.nodes import Root
from guardtrain.diagnosis.program import Program
from guardtrain.engine.options import Options
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.findings import RootKind
from guardtrain.policy.observations import Schedule
from guardtrain.ranks.store import JobStore, RanksApart, read

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.integrations.lightning.resume.resumable_fit import ResumableFit

_LOG_FOLDER = "log_folder"
_UNDER_RUN = "the job's next start carries on from there"
_RESTART = "start the job again, and it carries on from there"
_PASS_IT = "trainer.fit(..., ckpt_path=guardtrain.latest_checkpoint({folder!r}))"


def describe(
    trainer: "Trainer",
    options: Options,
    stage: str,
    state: object,
    writer: CheckpointWriter | None,
    fit: "ResumableFit | None",
) -> TrainingLoop:
    notices = fit.notices if fit else []
    folder = fit.job.folder if fit else lightning.guards_folder(trainer, options.dirpath)
    is_fit = stage == "fit"
    savers = trainer.checkpoint_callbacks
    no_urls = f"{type(trainer.strategy).__name__} cannot save to a URL"
    if writer is not None and "://" in folder and lightning_saving.saves_to_paths_only(trainer):
        text = f"no checkpoint will be saved: {no_urls}, such as {folder}. Give dirpath a folder that all nodes share."
        writer, notices = None, [*notices, text] if options.stops else notices
    checkpoints = CheckpointBackend(
        folder,
        writer=writer,
        why_no_writer=no_urls,
        saves_anyway=bool(savers),
        resume_hint=_resume_hint(fit),
        pointer=Pointer(
            [str(path) for each in savers if (path := getattr(each, "dirpath", None))],
            [absolute(trainer.default_root_dir)] if options.stops and lightning_loading.is_under_slurm() else [],
        ),
    )
    run = TrainingLoop(
        program=Program(
            trainer.lightning_module, partial(_roots, trainer, stage), lambda: list(trainer.optimizers), trainer
        ),
        stage=stage,
        first_step=lightning.current_step(trainer) if is_fit else 0,
        schedule=partial(_fit_schedule, trainer) if is_fit else partial(_evaluation_schedule, trainer, stage),
        checkpoints=checkpoints,
        open_log=_log_opener(trainer, options, stage, folder),
        name=partial(_name_in_logger, trainer),
        device=trainer.strategy.root_device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_ranks=trainer.num_devices,
        notices=tuple(notices),
        saved_state=state,
    )
    if fit is None:
        return run
    return replace(
        run,
        checkpoints=replace(checkpoints, resume_caveat=fit.caveat, note_saved=fit.note_own_checkpoint),
        can_recycle=fit.data.can_recycle,
        recycle=fit.data.recycle,
        fit_name=fit.name,
        log_job=fit.log_job,
    )


def _resume_hint(fit: "ResumableFit | None") -> str:
    if fit is None or not fit.job.resumes:
        return _PASS_IT
    return _UNDER_RUN if fit.job.supervised else _RESTART


def _name_in_logger(trainer: "Trainer") -> str | None:
    """Runs with a logger other than TensorBoard's share the guard's folder."""
    logger = None if lightning.tensorboard_logger(trainer) else trainer.logger
    return None if logger is None else "/".join(str(each) for each in (logger.name, logger.version) if each is not None)


def _log_opener(trainer: "Trainer", options: Options, stage: str, folder: str) -> Callable[[], RunLog | None]:
    # After a fit, batches of a test would overwrite the steps of its curves.
    prefix = f"{stage}/" if stage != "fit" and lightning.current_step(trainer) else ""
    if getattr(trainer, "fast_dev_run", False) or not options.tracks:
        return lambda: None
    own_folder = folder if trainer.loggers or options.dirpath is not None else ""
    if not trainer.is_global_zero:
        return partial(_open_beside_rank_zero, own_folder, prefix)
    if (logger := lightning.tensorboard_logger(trainer)) is not None:
        own_folder = logger.log_dir
    if trainer.world_size > 1:
        with contextlib.closing(JobStore()) as store, contextlib.suppress(RanksApart):
            store.ask("set", _LOG_FOLDER, json.dumps([own_folder, logger is not None]))
    return partial(RunLog, own_folder, prefix, is_beside_logger=logger is not None) if own_folder else lambda: None


def _open_beside_rank_zero(folder: str, prefix: str) -> RunLog | None:
    """For what a rank could not pass on. Only rank 0 knows the run's version, and it alone may have a logger."""
    is_beside_logger = False
    with contextlib.closing(JobStore()) as store, contextlib.suppress(RanksApart):
        folder, is_beside_logger = json.loads(read(store, _LOG_FOLDER) or json.dumps([folder, False]))
    return RunLog(folder, prefix, is_beside_logger=is_beside_logger) if folder else None


def _roots(trainer: "Trainer", stage: str) -> list[Root]:
    def numbered(kind: RootKind, name: str, values: list[Any]) -> Iterator[Root]:
        return (Root(kind, name if len(values) == 1 else f"{name}s[{at}]", value) for at, value in enumerate(values))

    def parts(name: str, loaders: list[Any]) -> list[Any]:
        return [getattr(loader, "__dict__", {}).get(name, loader) for loader in loaders]

    loaders, others = lightning.train_loaders(trainer), lightning.evaluation_loaders(trainer, stage)
    if stage != "fit":
        loaders, others = others, []
    return [
        Root("data", "datamodule", getattr(trainer, "datamodule", None)),
        *numbered("data", "dataset", parts("dataset", loaders)),
        *numbered("data", "val_dataset", parts("dataset", others)),
        *numbered("data", "collate_fn", parts("collate_fn", loaders)),
        *(Root("component", type(each).__name__, each) for each in trainer.callbacks),  # type: ignore[attr-defined]
        *numbered("component", "optimizer", list(trainer.optimizers)),
        *numbered("component", "logger", list(trainer.loggers)),
    ]


def _fit_schedule(trainer: "Trainer") -> Schedule:
    epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs >= 0 else math.inf
    epochs_to_go = epochs - trainer.current_epoch - 1
    to_go = math.inf
    if trainer.max_steps >= 0:
        to_go = max(0, trainer.max_steps - trainer.global_step) / lightning.optimizer_steps_a_step(trainer)
    if lightning.stops_early(trainer):
        to_go = 0
    batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
    to_validation = lightning.batches_to_validation(trainer)
    to_validation = to_validation // accumulation if math.isfinite(to_validation) else math.inf
    if math.isinf(batches):
        # A stream with no count of epochs is taken to be endless, until it has ended once.
        has_epochs = epochs_to_go > 0 and (trainer.current_epoch > 0 or 1 < epochs < 1000)
        known_to_go = to_go if math.isfinite(to_go) or math.isinf(epochs) else None
        return Schedule(known_to_go, None if has_epochs else math.inf, to_validation, lightning.is_last_batch(trainer))
    in_epoch = math.ceil(max(0, batches - lightning.batches_this_epoch(trainer)) / accumulation)
    to_go = min(to_go, in_epoch + max(0, epochs_to_go) * max(1, math.ceil(batches / accumulation)))
    return Schedule(to_go, in_epoch if in_epoch < to_go else math.inf, to_validation)


def _evaluation_schedule(trainer: "Trainer", stage: str) -> Schedule:
    to_go = lightning.evaluation_batches_to_go(trainer, stage)
    return Schedule(to_go if math.isfinite(to_go) else None, math.inf)
