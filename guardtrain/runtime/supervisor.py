"""Keeping `guardtrain run` informed, so that it knows why the job ended even after a kill."""

import re
from dataclasses import asdict
from typing import Any

from guardtrain.events import Event, MemoryLimitReached, Results
from guardtrain.faults import Faults, Part
from guardtrain.runtime.run import Run
from guardtrain.supervisor.protocol import StageReporter

# What is raised here when a worker or another rank has been killed.
_LOST_A_PROCESS = re.compile(
    r"DataLoader worker \(pid.*(is killed by signal: Killed|exited unexpectedly)"
    r"|Connection (closed|reset) by peer|remote process exited|Socket closed|Broken pipe"
)


class Supervisor:
    def __init__(self, folder: str, run: Run, results: Results, faults: Faults) -> None:
        self._results, self._faults, self._diagnoses = results, faults, list[Any]()
        about = {"stage": run.stage, "folder": run.folder, "first_step": run.first_step}
        fit = {"fit": run.record and asdict(run.record), "first_global_step": run.first_global_step}
        self._reporter = faults.attempt(Part.SUPERVISOR, StageReporter, folder, **about, **fit)

    def note_step(self, step: int, *, is_growing: bool) -> None:
        if self._reporter is not None:
            self._faults.attempt(Part.SUPERVISOR, self._reporter.note_step, step + 1, is_growing=is_growing)
            self._tell_of_diagnoses()

    def note_event(self, event: Event) -> None:
        if event.checkpoint and event.kind != "resume":
            self._tell(checkpoint=event.checkpoint)
        if event.kind == "leak":
            self._tell(has_leaked=True)
        if event.kind in ("stop", "oom"):  # at once, since another rank's end may kill this one
            self._tell(ending=event.kind)

    def note_hopeless(self) -> None:
        self._tell(is_hopeless=True)

    def close(self, error: BaseException | None, *, is_out_of_memory: bool) -> None:
        self._tell_of_diagnoses()
        self._tell(ending="oom" if is_out_of_memory else _ending(error))
        reporter, self._reporter = self._reporter, None
        if reporter is not None:
            reporter.close()

    def _tell_of_diagnoses(self) -> None:
        diagnoses = self._results.diagnoses
        if (keys := [(each.cause, each.holder, each.location) for each in diagnoses]) != self._diagnoses:
            self._diagnoses = keys
            self._tell(diagnoses=list(map(asdict, diagnoses)))

    def _tell(self, **fields: object) -> None:
        if self._reporter is not None:
            self._faults.attempt(Part.SUPERVISOR, self._reporter.tell, **fields)


def _ending(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, MemoryLimitReached):
        return "stop"
    return "lost a process" if isinstance(error, RuntimeError) and _LOST_A_PROCESS.search(str(error)) else "error"
