"""Describing a program that has no guard to the engine, and taking the session through its steps."""

import contextlib
import logging
import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from guardtrain.checkpoint.backend import CheckpointBackend
from guardtrain.common import console, user_code
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import notice
from guardtrain.compiling.rungs import USER
from guardtrain.diagnosis.census.nodes import Root
from guardtrain.diagnosis.census.roots import user_frames, user_variables
from guardtrain.diagnosis.program import Program
from guardtrain.engine.options import Options, check_options
from guardtrain.engine.session import Session
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Results
from guardtrain.integrations.any_program.epochs import Epochs
from guardtrain.integrations.any_program.processes import Place, place_among_ranks
from guardtrain.integrations.any_program.steps import StepCounter
from guardtrain.integrations.any_program.trained import Trained
from guardtrain.integrations.supervised import options_under_run
from guardtrain.log.write.run_log import RunLog
from guardtrain.patching import lookup
from guardtrain.policy.observations import Schedule
from guardtrain.supervisor.protocol import Supervision

_CANNOT_SAVE = "The guard cannot save this loop, so it never stops or restarts it. For that, use guardtrain.Guard."
_HANDED_OVER = "the script's Trainer or Guard takes over from here."


class Watch:
    """Watches the program from an optimizer's first step on. It is made within that step's hook.

    Args:
        given: The options of the config file, by name.

    Raises:
        ValueError: If an option is not valid.
        MissingNames: If the installed torch lacks a private name that this needs.
    """

    def __init__(self, run: Supervision, given: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> None:
        lookup.require(Feature.ANY_PROGRAM, Faults())
        options = _options_for_watching(given)
        user_code.adopt(["__main__"])
        self._place = place_among_ranks()
        self._is_over = False
        self._steps = StepCounter()
        self._trained = Trained()
        self._trained.note(optimizer, step=0)
        self._epochs = Epochs()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._epochs.close)
            folder = posixpath.join(options.dirpath or run.default_dirpath, f"run-{run.run}")
            self._session = Session(self._describe(folder, optimizer), options, Results())
            on_failure.callback(self._session.close)
            self._session.start()
            on_failure.pop_all()
        self._tell(f"monitoring the training{_at_users_line()}. {_CANNOT_SAVE}")

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Take in a call of an optimizer's `step`, from within its hook."""
        leader = self._steps.usual()
        if optimizer is not leader:
            if leader is not None:  # its own steps are not noted, to keep them cheap
                self._trained.note(leader, self._steps.count)
            self._trained.note(optimizer, self._steps.count)
        if not self._steps.ends_step(optimizer):
            return
        step = self._steps.count - 1
        if self._epochs.has_ended(steps_before=step):
            self._session.end_cycle(is_epoch=True)
        if not self._session.end_calm_step(step):
            self._session.end_step(step)  # nothing is ever due, since nothing is saved

    def close(self, error: BaseException | None) -> None:
        """End the watch, since the loop has ended, perhaps with an exception."""
        self._is_over = True
        self._epochs.close()
        self._session.close(error)

    def hand_over(self) -> None:
        """End the watch, since the script has made a guard of its own."""
        self.close(None)
        self._tell(_HANDED_OVER)

    def abandon(self) -> None:
        """End the watch after a fault, while the loop goes on."""
        self._epochs.close()
        self._session.tell(notice("the log ends here, though training does not."))
        self._session.close(None)

    def _describe(self, folder: str, optimizer: torch.optim.Optimizer) -> TrainingLoop:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return TrainingLoop(
            program=Program(None, self._roots, self._trained.optimizers, find_models=self._trained.models),
            stage="fit",
            first_step=0,
            schedule=self._schedule,
            checkpoints=CheckpointBackend(folder),
            open_log=partial(RunLog, _log_folder(folder, self._place)),
            device=next((parameter.device for parameter in parameters), None),
            rank=self._place.rank,
            world_size=self._place.world_size,
            local_ranks=self._place.local_ranks,
            is_only_watched=True,
        )

    def _schedule(self) -> Schedule:
        return self._epochs.final_schedule() if self._is_over else self._epochs.schedule(self._steps.count)

    def _roots(self) -> list[Root]:
        """List the datasets, which a diagnosis tells from other holders. One that a variable has goes by that name."""
        datasets = self._epochs.datasets()
        variables = user_variables(is_routine=True) if datasets else []
        roots = []
        for index, dataset in enumerate(datasets):
            unnamed = Root("data", "dataset" if len(datasets) == 1 else f"datasets[{index}]", dataset)
            variable = next((root for root in variables if root.value is dataset), unnamed)
            roots.append(variable._replace(kind="data"))
        return roots

    def _tell(self, text: str) -> None:
        if self._place.rank == 0:
            console.show(text, logging.INFO)


def _options_for_watching(given: Mapping[str, Any]) -> Options:
    """Check the options as a guard's, and switch off all that would save, stop or compile the program."""
    options = options_under_run(check_options(given))
    return replace(
        options, stops=False, skips=False, resume=False, compiles=False, rungs=[USER], tries_smallest_cure=False
    )


def _at_users_line() -> str:
    """Name the user's line that has led to this step, if there is one."""
    frame = next(iter(user_frames()), None)
    return f" at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _log_folder(folder: str, place: Place) -> str:
    """Give each rank a folder, or TensorBoard would mix their curves. Rank 0's holds the others."""
    return posixpath.join(folder, f"rank-{place.rank}") if place.rank else folder
