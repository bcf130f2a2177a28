"""The guard for a plain PyTorch or Fabric loop."""

import contextlib
import logging
import math
import numbers
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guardtrain.checkpoint import backend
from guardtrain.checkpoint.backend import CheckpointBackend, CheckpointWriter
from guardtrain.common import console, user_code
from guardtrain.common.endings import EndedBySignal, Ending, ending_of
from guardtrain.common.faults import Feature
from guardtrain.common.message import describe_fault
from guardtrain.compiling.ladder import refuse_compiling_twice
from guardtrain.compiling.rungs import RungSpec
from guardtrain.diagnosis.program import Program
from guardtrain.engine.options import check_options, takes_one_argument
from guardtrain.engine.session import Session
from guardtrain.engine.training_loop import Due, TrainingLoop
from guardtrain.events import Event, Results, ShowsResults
from guardtrain.integrations.any_program import hook
from guardtrain.integrations.supervised import job_of, options_under_run
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.observations import Schedule
from guardtrain.resume.attempt import current
from guardtrain.resume.plain_loop import LoopRecord, begin_loop, save_with_files
from guardtrain.resume.refusals import JobRefused
from guardtrain.resume.signals import HeldSignals, ending_signals
from guardtrain.supervisor.protocol import supervision


class Guard(ShowsResults):
    """Gives a loop of your own the tracking, diagnosis, fallback, stop and log of `MemoryGuard`.

    Args:
        model: The module that is trained.
        save: Writes a checkpoint to the path that it is given: near a limit, at a stop, and after a failed
            allocation. Every rank calls it, except where they cannot wait for each other.
        total_steps: How many times `step` will be called, so that a run that will finish is not stopped.
        compile, fallback, max_growth, host_limit, device_limit, on_limit, spill, ignore, on_event: As in `MemoryGuard`.
        on_oom, resume: Only their defaults, since it is the loop that runs a batch and loads a checkpoint.
        dirpath: For checkpoints and the log. None is ``guardtrain`` in the working folder.

    Raises:
        ValueError: If an option is not valid, or `compile` is given for a model that is compiled already.

    Example::

        with Guard(model, save=lambda path: torch.save(model.state_dict(), path)) as guard:
            for epoch in range(10):
                for batch in loader:
                    train_on(batch)
                    guard.step()
                guard.epoch_end()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        save: Callable[[str], object] | None = None,
        total_steps: int | None = None,
        compile: bool | RungSpec | None = None,
        fallback: RungSpec | Sequence[RungSpec] | None = None,
        max_growth: float | str = "10%",
        host_limit: float | str | None = None,
        device_limit: float | str | None = None,
        on_limit: str = "stop",
        on_oom: str = "raise",
        resume: bool = False,
        spill: bool | str | os.PathLike[str] = True,
        ignore: str | Sequence[str] = (),
        dirpath: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        _check_loop(model, save, total_steps)
        self._options = check_options(locals())
        if self._options.skips:
            raise ValueError("on_oom='skip' needs a Trainer. In your own loop, catch the error around the batch.")
        if resume:
            raise ValueError(
                f"resume={resume!r} needs a Trainer. In your own loop, load guardtrain.latest_checkpoint(dirpath)."
            )
        self._options = options_under_run(self._options)
        hook.give_way()
        refuse_compiling_twice(model, self._options.rungs)
        self._model: torch.nn.Module | None = model
        user_code.adopt([str(sys._getframe(1).f_globals.get("__name__"))])
        self._save = save
        self._total_steps = total_steps
        self._own_results = Results()
        self._session: Session | None = None
        self._record: LoopRecord | None = None
        self._signals: HeldSignals | None = None
        self._steps = 0
        self._epoch_began = 0
        self._epoch_length: int | None = None

    @property
    def _results(self) -> Results:
        return self._own_results

    def __enter__(self) -> "Guard":
        if self._model is None:
            raise RuntimeError("A Guard serves one `with` block. Make a new one for this loop.")
        model = self._model
        self._model = None
        is_distributed = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if is_distributed else 0
        world_size = dist.get_world_size() if is_distributed else 1
        folder = self._options.dirpath or os.path.abspath("guardtrain")
        if supervision() is not None:
            self._record = self._open_record(model, folder) if rank == 0 else None
            self._follow_files(model, world_size)
        session = Session(self._describe(model, folder, rank, world_size), self._options, self._results)
        self._session = session
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            session.start()
            session.begin_batch()
            if self._record is not None and self._save is not None and world_size == 1:
                self._signals = HeldSignals(ending_signals())
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        session = self._active()
        self._session = None
        self._save = None
        if self._signals is not None:
            if self._signals.pending is not None and error is None:
                session.note_signal(self._signals.pending)
            self._signals.close(has_finished=error is None)
        session.close(error)
        if error is None:
            session.remove_safety_checkpoints()
        current.end_training()
        record = self._record
        self._record = None
        if record is not None:
            session.faults.isolate(Feature.RECORD, record.close, has_finished=ending_of(error) is Ending.FINISHED)

    def step(self) -> None:
        """Call after each optimizer step, on every rank.

        Raises:
            MemoryLimitReached: After saving, if a limit is about to be reached.
        """
        session = self._active()
        self._steps += 1
        if not session.end_calm_step(self._steps - 1) and (due := session.end_step(self._steps - 1)):
            _do_what_is_due(session, due)
        if self._signals is not None and self._signals.pending is not None:
            self._save_for_signal(self._signals, self._signals.pending)
        session.begin_batch()

    def epoch_end(self) -> None:
        """Call after each epoch, once what it collected has been cleared: growth that outlives it is a leak."""
        self._active().end_cycle(is_epoch=True)
        self._epoch_length = self._steps - self._epoch_began
        self._epoch_began = self._steps

    def _describe(self, model: torch.nn.Module, folder: str, rank: int, world_size: int) -> TrainingLoop:
        record = self._record
        writer = _describe_save(model, self._save) if self._save else None
        return TrainingLoop(
            program=Program(model),
            stage="fit",
            first_step=0,
            schedule=self._schedule,
            checkpoints=CheckpointBackend(folder, writer=writer, note_saved=self._note_saved),
            open_log=lambda: RunLog(folder),
            device=next((parameter.device for parameter in model.parameters()), None),
            rank=rank,
            world_size=world_size,
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            saved_state=record.state.as_plain_data() if record and record.state.saved else None,
            fit_name=record.name if record else None,
            resumes_itself=record is not None,
            log_job=record.name if record else None,
        )

    def _open_record(self, model: torch.nn.Module, folder: str) -> LoopRecord | None:
        try:
            return LoopRecord(job_of(self._options, folder), model)
        except JobRefused as refusal:
            console.end_without_traceback(refusal, str(refusal))
            raise
        except OSError as error:  # the job still runs, as it does when a save fails
            console.show(describe_fault(Feature.RECORD, error), logging.WARNING)
            return None

    def _follow_files(self, model: torch.nn.Module, world_size: int) -> None:
        """Put the script's files back to the checkpoint that the loop has loaded, and mark them at each save."""
        try:
            begin_loop(model, self._record, world_size)
        except current.FilesDiffer as refusal:
            console.end_without_traceback(refusal, str(refusal))
            raise
        if self._save is not None:
            self._save = partial(save_with_files, model, self._save)

    def _note_saved(self, path: str) -> None:
        if self._record is not None:
            self._record.note_checkpoint(path, self._steps)

    def _save_for_signal(self, signals: HeldSignals, number: signal.Signals) -> None:
        """Save, and then let the signal have its usual effect."""
        session = self._active()
        session.save_for_signal(number)
        handler = signals.take(number)
        if not callable(handler):
            raise EndedBySignal(number)
        handler(number, None)
        session.note_signal(None)

    def _active(self) -> Session:
        if self._session is None:
            raise RuntimeError("This Guard is not running. Use it as `with Guard(model) as guard:`.")
        return self._session

    def _schedule(self) -> Schedule:
        """Say how far the loop has to go. The next epoch is taken to be as long as the last."""
        to_go = None
        if self._total_steps and self._steps <= self._total_steps:
            to_go = self._total_steps - self._steps
        if self._epoch_length is None:
            return Schedule(to_go, math.inf)
        to_epoch_end = self._epoch_began + self._epoch_length - self._steps
        is_ahead = to_epoch_end >= 0 and (to_go is None or to_epoch_end < to_go)
        return Schedule(to_go, to_epoch_end if is_ahead else math.inf)


def _check_loop(model: object, save: object, total_steps: int | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Pass the torch.nn.Module that is trained.")
    if save is not None and not takes_one_argument(save):
        raise ValueError(f"save={save!r} is not callable with a path. Use a function that takes a path, or None.")
    is_count = isinstance(total_steps, numbers.Integral) and not isinstance(total_steps, bool)
    if total_steps is not None and not (is_count and total_steps > 0):
        raise ValueError(f"total_steps={total_steps!r} is not a number of steps. Use a positive integer, or None.")


def _do_what_is_due(session: Session, due: Due) -> None:
    session.set_awaited(True)
    try:
        if Due.STOP in due and (error := session.stop()):
            raise error
        if Due.CHECKPOINT in due:
            session.checkpoint()
    finally:
        session.set_awaited(False)


def _describe_save(model: torch.nn.Module, save: Callable[[str], object]) -> CheckpointWriter:
    is_replicated = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    save_alone = save if is_replicated else None
    obstacle = partial(_obstacle, model)
    return CheckpointWriter(save, save_alone, obstacle, may_have_collectives=True, is_sharded=_is_sharded(model))


def _is_sharded(model: torch.nn.Module) -> bool:
    kinds = {*map(type, model.modules()), *map(type, model.parameters())}
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    return bool(names & {"DTensor", "FSDPModule", "FullyShardedDataParallel"})


def _obstacle(model: torch.nn.Module, error: BaseException | None) -> str | None:
    """Say why the weights must not be saved after that error, if they must not."""
    if error is None:
        return None
    is_mixed = backend.is_from_an_optimizer(error) or backend.updates_in_backward(model)
    return backend.MID_UPDATE if is_mixed else None
