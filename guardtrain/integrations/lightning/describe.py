"""Describing a Trainer's stage to the engine, as a `TrainingLoop`."""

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
from guardtrain.integrations.lightning.internals import loading, loops, saving
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.findings import RootKind
from guardtrain.policy.observations import Schedule
from guardtrain.ranks.store import AgreementEnded, JobStore, read

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.integrations.lightning.resume.resumer import FitResumer

_DEFAULT_EPOCHS = 1000  # Lightning's `max_epochs` where the script gives no end
_LOG_FOLDER = "log_folder"  # a key in the job's store
_UNDER_RUN = "the job's next start resumes from there"
_RESTART = "start the job again, and it resumes from there"
_PASS_IT = "trainer.fit(..., ckpt_path=guardtrain.latest_checkpoint({folder!r}))"


def describe(
    trainer: "Trainer",
    options: Options,
    stage: str,
    saved_state: object,
    writer: CheckpointWriter | None,
    resumer: "FitResumer | None",
    notices: list[str],
) -> TrainingLoop:
    """Describe the stage that is about to run. `notices` are for the session to give as it opens."""
    folder = resumer.job.folder if resumer else loops.guards_folder(trainer, options.dirpath)
    checkpoints = _describe_checkpoints(trainer, options, folder, writer, resumer)
    if writer is not None and checkpoints.writer is None and options.stops:
        advice = "Give dirpath a folder that all nodes share."
        notices = [*notices, f"no checkpoint will be saved: {checkpoints.why_no_writer}, such as {folder}. {advice}"]
    is_fit = stage == "fit"
    loop = TrainingLoop(
        program=Program(
            trainer.lightning_module, partial(_roots, trainer, stage), lambda: list(trainer.optimizers), trainer
        ),
        stage=stage,
        first_step=loops.current_step(trainer) if is_fit else 0,
        schedule=partial(_fit_schedule, trainer) if is_fit else partial(_evaluation_schedule, trainer, stage),
        checkpoints=checkpoints,
        open_log=_log_opener(trainer, options, stage, folder),
        name=partial(_name_in_logger, trainer),
        device=trainer.strategy.root_device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_ranks=trainer.num_devices,
        notices=tuple(notices),
        saved_state=saved_state,
    )
    if resumer is None:
        return loop
    return replace(
        loop,
        checkpoints=replace(
            checkpoints,
            why_no_resume=resumer.why_no_resume,
            resume_caveat=resumer.caveat,
            note_saved=resumer.note_own_checkpoint,
        ),
        can_recycle=resumer.data.can_recycle,
        recycle=resumer.data.recycle,
        fit_name=resumer.name,
        resumes_itself=resumer.job.resumes,
        is_branch=resumer.is_branch,
        log_job=resumer.log_job,
    )


def _describe_checkpoints(
    trainer: "Trainer", options: Options, folder: str, writer: CheckpointWriter | None, resumer: "FitResumer | None"
) -> CheckpointBackend:
    if writer is not None and "://" in folder and saving.saves_to_paths_only(trainer):
        writer = None
    slurm_folders = []
    if options.stops and loading.is_under_slurm():
        slurm_folders.append(absolute(trainer.default_root_dir))
    return CheckpointBackend(
        folder,
        writer=writer,
        why_no_writer=f"{type(trainer.strategy).__name__} cannot save to a URL",
        saves_anyway=bool(trainer.checkpoint_callbacks),
        resume_hint=_resume_hint(resumer),
        pointer=Pointer(loops.checkpoint_folders(trainer), slurm_folders),
    )


def _resume_hint(resumer: "FitResumer | None") -> str:
    if resumer is None or not resumer.job.resumes:
        return _PASS_IT
    return _UNDER_RUN if resumer.job.supervised else _RESTART


# The log


def _name_in_logger(trainer: "Trainer") -> str | None:
    """Name the run as its logger does. Runs with a logger other than TensorBoard's share the guard's folder."""
    logger = trainer.logger
    if logger is None or loops.tensorboard_logger(trainer):
        return None
    return "/".join(str(name) for name in (logger.name, logger.version) if name is not None)


def _log_opener(trainer: "Trainer", options: Options, stage: str, folder: str) -> Callable[[], RunLog | None]:
    """Return the function that opens this rank's log. Rank 0 tells the others where its own is."""
    if getattr(trainer, "fast_dev_run", False) or not options.tracks:
        return lambda: None
    # After a fit, batches of a test would overwrite the steps of its curves.
    prefix = f"{stage}/" if stage != "fit" and loops.current_step(trainer) else ""
    if not trainer.loggers and options.dirpath is None:
        folder = ""  # `logger=False` means no log
    if not trainer.is_global_zero:
        return partial(_open_beside_rank_zero, folder, prefix)
    logger = loops.tensorboard_logger(trainer)
    if logger is not None:
        folder = logger.log_dir
    if trainer.world_size > 1:
        with contextlib.closing(JobStore()) as store, contextlib.suppress(AgreementEnded):
            store.ask("set", _LOG_FOLDER, json.dumps([folder, logger is not None]))
    if not folder:
        return lambda: None
    return partial(RunLog, folder, prefix, is_beside_logger=logger is not None)


def _open_beside_rank_zero(folder: str, prefix: str) -> RunLog | None:
    """Open a log for what a rank could not pass on. Only rank 0 knows the run's version, and may have a logger."""
    is_beside_logger = False
    with contextlib.closing(JobStore()) as store, contextlib.suppress(AgreementEnded):
        if told := read(store, _LOG_FOLDER):
            folder, is_beside_logger = json.loads(told)
    return RunLog(folder, prefix, is_beside_logger=is_beside_logger) if folder else None


# What a diagnosis looks through


def _roots(trainer: "Trainer", stage: str) -> list[Root]:
    """Name the objects besides the model in which a leak may be."""
    loaders = loops.evaluation_loaders(trainer, stage)
    validation_loaders = []
    if stage == "fit":
        validation_loaders = loaders
        loaders = loops.train_loaders(trainer)
    return [
        Root("data", "datamodule", getattr(trainer, "datamodule", None)),
        *_numbered("data", "dataset", _attribute_of_loaders("dataset", loaders)),
        *_numbered("data", "val_dataset", _attribute_of_loaders("dataset", validation_loaders)),
        *_numbered("data", "collate_fn", _attribute_of_loaders("collate_fn", loaders)),
        *(Root("component", type(callback).__name__, callback) for callback in loops.callbacks_of(trainer)),
        *_numbered("component", "optimizer", list(trainer.optimizers)),
        *_numbered("component", "logger", list(trainer.loggers)),
    ]


def _numbered(kind: RootKind, name: str, values: list[Any]) -> Iterator[Root]:
    for index, value in enumerate(values):
        yield Root(kind, name if len(values) == 1 else f"{name}s[{index}]", value)


def _attribute_of_loaders(name: str, loaders: list[Any]) -> list[Any]:
    """Return each loader's attribute, or the loader itself if it has none. No property is run."""
    return [getattr(loader, "__dict__", {}).get(name, loader) for loader in loaders]


# How far the stage has to go


def _fit_schedule(trainer: "Trainer") -> Schedule:
    epochs = math.inf if trainer.max_epochs is None or trainer.max_epochs < 0 else trainer.max_epochs
    epochs_to_go = epochs - trainer.current_epoch - 1
    to_go = _steps_to_stop(trainer)
    batches = trainer.num_training_batches
    accumulation = trainer.accumulate_grad_batches
    to_validation = loops.batches_to_validation(trainer)
    if math.isfinite(to_validation):
        to_validation //= accumulation
    if math.isinf(batches):
        # A stream with no count of epochs is taken to be endless, until it has ended once. One with a count has
        # epochs from the start, or a list that each epoch clears would be called a leak in the first.
        has_epochs = epochs_to_go > 0 and (trainer.current_epoch > 0 or epochs < _DEFAULT_EPOCHS)
        known_to_go = to_go if math.isfinite(to_go) or math.isinf(epochs) else None
        return Schedule(known_to_go, None if has_epochs else math.inf, to_validation, loops.is_last_batch(trainer))
    in_epoch = math.ceil(max(0, batches - loops.batches_this_epoch(trainer)) / accumulation)
    steps_an_epoch = max(1, math.ceil(batches / accumulation))
    to_go = min(to_go, in_epoch + max(0, epochs_to_go) * steps_an_epoch)
    shortfall = -batches % accumulation / accumulation
    return Schedule(to_go, in_epoch if in_epoch < to_go else math.inf, to_validation, shortfall=shortfall)


def _steps_to_stop(trainer: "Trainer") -> float:
    """Count the steps until `max_steps` or an early stop ends the fit, whatever its epochs."""
    if loops.stops_early(trainer):
        return 0
    if trainer.max_steps < 0:
        return math.inf
    return max(0, trainer.max_steps - trainer.global_step) / loops.optimizer_steps_a_step(trainer)


def _evaluation_schedule(trainer: "Trainer", stage: str) -> Schedule:
    to_go = loops.evaluation_batches_to_go(trainer, stage)
    return Schedule(to_go if math.isfinite(to_go) else None, math.inf)
