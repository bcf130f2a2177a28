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

from guardtrain.checkpoint import consistency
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
from guardtrain.integrations.supervised import job_of, options_under_run
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.observations import Schedule
from guardtrain.resume.attempt import current
from guardtrain.resume.job import JobRefused
from guardtrain.resume.loop_journal import LoopJournal, begin_loop, save_with_files
from guardtrain.resume.signals import HeldSignals, ending_signals
from guardtrain.supervisor.protocol import supervision


class Guard(ShowsResults):
    """Gives a loop of your own the tracking, diagnosis, fallback, stop and log of `MemoryGuard`.

    Args:
        model: The module that is trained.
        save: Writes a checkpoint to the path that it is given: near a limit, at a stop, and after a failed
            allocation. Every rank calls it, except where they cannot wait for each other.
        total_steps: How many times `step` will be called, so that a run that will finish is not stopped.
        compile, fallback, max_growth, host_limit, device_limit, on_limit, ignore, on_event: As in `MemoryGuard`.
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
        ignore: str | Sequence[str] = (),
        dirpath: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"model is a {type(model).__name__}. Pass the torch.nn.Module that is trained.")
        if save is not None and not takes_one_argument(save):
            raise ValueError(f"save={save!r} is not callable with a path. Use a function that takes a path, or None.")
        is_count = isinstance(total_steps, numbers.Integral) and not isinstance(total_steps, bool)
        if total_steps is not None and not (is_count and total_steps > 0):
            raise ValueError(f"total_steps={total_steps!r} is not a number of steps. Use a positive integer, or None.")
        self._options = check_options(
            compile=compile,
            fallback=fallback,
            max_growth=max_growth,
            host_limit=host_limit,
            device_limit=device_limit,
            on_limit=on_limit,
            on_oom=on_oom,
            resume=resume,
            ignore=ignore,
            dirpath=dirpath,
            on_event=on_event,
        )
        if self._options.skips:
            raise ValueError("on_oom='skip' needs a Trainer. In your own loop, catch the error around the batch.")
        if resume:
            raise ValueError(
                f"resume={resume!r} needs a Trainer. In your own loop, load guardtrain.latest_checkpoint(dirpath)."
            )
        self._options = options_under_run(self._options)
        refuse_compiling_twice(model, self._options.rungs)
        self._model: torch.nn.Module | None = model
        user_code.adopt([str(sys._getframe(1).f_globals.get("__name__"))])
        self._save, self._total_steps = save, total_steps
        self._own_results = Results()
        self._session: Session | None = None
        self._journal: LoopJournal | None = None
        self._signals: HeldSignals | None = None
        self._steps = self._epoch_began = 0
        self._epoch_length: int | None = None

    @property
    def _results(self) -> Results:
        return self._own_results

    def __enter__(self) -> "Guard":
        if self._model is None:
            raise RuntimeError("A Guard serves one `with` block. Make a new one for this loop.")
        model, self._model = self._model, None
        is_distributed = dist.is_available() and dist.is_initialized()
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        folder = self._options.dirpath or os.path.abspath("guardtrain")
        journal = self._journal = self._open_journal(model, folder) if rank == 0 else None
        if supervision() is not None:
            self._follow_files(model, world_size)
        run = TrainingLoop(
            program=Program(model),
            stage="fit",
            first_step=0,
            schedule=self._schedule,
            checkpoints=CheckpointBackend(
                folder, writer=_describe_save(model, self._save) if self._save else None, note_saved=self._note_saved
            ),
            open_log=lambda: RunLog(folder),
            device=next((parameter.device for parameter in model.parameters()), None),
            rank=rank,
            world_size=world_size,
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            saved_state=journal.state.as_plain_data() if journal and journal.state.saved else None,
            fit_name=journal.name if journal else None,
            log_job=journal.name if journal else None,
        )
        self._session = session = Session(run, self._options, self._results)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            session.start()
            session.begin_batch()
            if journal is not None and self._save is not None and world_size == 1:
                self._signals = HeldSignals(ending_signals())
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        session, self._session, self._save = self._active(), None, None
        if self._signals is not None:
            if self._signals.pending is not None and error is None:
                session.note_signal(self._signals.pending)
            self._signals.close(has_finished=error is None)
        session.close(error)
        if error is None:
            session.remove_safety_checkpoints()
        current.end_training()
        journal, self._journal = self._journal, None
        if journal is not None:
            session.faults.isolate(Feature.RECORD, journal.close, has_finished=ending_of(error) is Ending.FINISHED)

    def step(self) -> None:
        """Call after each optimizer step, on every rank.

        Raises:
            MemoryLimitReached: After saving, if a limit is about to be reached.
        """
        session = self._active()
        self._steps += 1
        if not session.end_calm_step(self._steps - 1) and (due := session.end_step(self._steps - 1)):
            session.set_awaited(True)
            try:
                if Due.STOP in due and (error := session.stop()):
                    raise error
                if Due.CHECKPOINT in due:
                    session.checkpoint()
            finally:
                session.set_awaited(False)
        if self._signals is not None and self._signals.pending is not None:
            self._save_for_signal(self._signals, self._signals.pending)
        session.begin_batch()

    def epoch_end(self) -> None:
        """Call after each epoch, once what it collected has been cleared: growth that outlives it is a leak."""
        self._active().end_cycle(is_epoch=True)
        self._epoch_length, self._epoch_began = self._steps - self._epoch_began, self._steps

    def _open_journal(self, model: torch.nn.Module, folder: str) -> LoopJournal | None:
        if supervision() is None:
            return None
        try:
            return LoopJournal(job_of(self._options, folder), model)
        except JobRefused as refusal:
            console.end_without_traceback(refusal, str(refusal))
            raise
        except OSError as error:  # the job goes on, as it does when a save fails
            console.show(describe_fault(Feature.RECORD, error), logging.WARNING)
            return None

    def _follow_files(self, model: torch.nn.Module, world_size: int) -> None:
        try:
            begin_loop(model, self._journal, world_size)
        except current.FilesDiffer as refusal:
            console.end_without_traceback(refusal, str(refusal))
            raise
        if self._save is not None:
            self._save = partial(save_with_files, model, self._save)

    def _note_saved(self, path: str) -> None:
        if self._journal is not None:
            self._journal.note_checkpoint(path, self._steps)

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
        to_go = self._total_steps - self._steps if self._total_steps and self._steps <= self._total_steps else None
        to_epoch = self._epoch_began + (self._epoch_length or 0) - self._steps
        follows = self._epoch_length is not None and 0 <= to_epoch < (math.inf if to_go is None else to_go)
        return Schedule(to_go, to_epoch if follows else math.inf)


def _describe_save(model: torch.nn.Module, save: Callable[[str], object]) -> CheckpointWriter:
    is_replicated = any(isinstance(each, DistributedDataParallel) for each in model.modules())
    alone, obstacle = save if is_replicated else None, partial(_obstacle, model)
    return CheckpointWriter(save, alone, obstacle, may_have_collectives=True, is_sharded=_is_sharded(model))


def _is_sharded(model: torch.nn.Module) -> bool:
    kinds = {type(each) for each in (*model.modules(), *model.parameters())}
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    return bool(names & {"DTensor", "FSDPModule", "FullyShardedDataParallel"})


def _obstacle(model: torch.nn.Module, error: BaseException | None) -> str | None:
    if error is None:
        return None
    is_mixed = consistency.is_from_an_optimizer(error) or consistency.updates_in_backward(model)
    return consistency.MID_UPDATE if is_mixed else None
