"""Keeping `guardtrain run` informed of a stage, so that it knows why the job ended even after a kill."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from guardtrain.common.endings import Ending, ending_of, signal_of
from guardtrain.common.faults import Faults, Feature
from guardtrain.events import Event, Results
from guardtrain.supervisor.protocol import StageReporter


class SupervisorClient:
    """Reports one stage of one rank to `guardtrain run`. A fault in that costs only the reports.

    Args:
        about: The fields of its `StageReport` that are known as it starts.
    """

    def __init__(self, folder: Path, results: Results, faults: Faults, **about: object) -> None:
        self._results = results
        self._faults = faults
        self._diagnoses: list[Any] = []  # what identifies those that have been told
        self._leaks: dict[str | None, bool] = {}  # whether each holder's leak still stands
        self._signal: int | None = None
        self._reporter = faults.isolate(Feature.SUPERVISOR, StageReporter, folder, **about)

    def note_step(self, step: int, *, is_growing: bool) -> None:
        """Report that a step is done, along with any new diagnosis."""
        if self._reporter is not None:
            self._faults.isolate(Feature.SUPERVISOR, self._reporter.note_step, step + 1, is_growing=is_growing)
            self._tell_of_diagnoses()

    def note_event(self, event: Event, *, withdraws_leak: bool = False) -> None:
        """Report what an event says of checkpoints, of leaks and of the stage's end."""
        if event.checkpoint and event.kind != "resume":
            self._tell(checkpoint=event.checkpoint)
        if event.kind == "checkpoint" and self._signal is None:
            self._tell(has_saved_for_safety=True)
        if event.kind == "leak" or withdraws_leak:
            self._leaks[event.diagnosis.holder if event.diagnosis else None] = not withdraws_leak
            self._tell(has_leaked=any(self._leaks.values()))
        if event.kind in ("stop", "oom"):  # This cannot wait for `close`: another rank's end may kill this one.
            self._tell(ending=Ending(event.kind))

    def note_hopeless(self) -> None:
        """Report that the first step has passed a limit already, so that a restart would not help."""
        self._tell(is_hopeless=True)

    def note_signal(self, number: int | None) -> None:
        """Report the signal that is about to end the stage, or None if the stage continues after all."""
        self._signal = number
        self._tell(signal=number)

    def close(self, error: BaseException | None, *, is_out_of_memory: bool) -> None:
        """Report how the stage has ended, and close its file."""
        self._tell_of_diagnoses()
        ending = Ending.OUT_OF_MEMORY if is_out_of_memory else ending_of(error)
        self._tell(ending=ending, signal=signal_of(error) or self._signal)
        reporter = self._reporter
        self._reporter = None
        if reporter is not None:
            reporter.close()

    def _tell_of_diagnoses(self) -> None:
        diagnoses = self._results.diagnoses
        keys = [(diagnosis.cause, diagnosis.holder, diagnosis.location) for diagnosis in diagnoses]
        if keys != self._diagnoses:
            self._diagnoses = keys
            self._tell(diagnoses=list(map(asdict, diagnoses)))

    def _tell(self, **fields: object) -> None:
        if self._reporter is not None:
            self._faults.isolate(Feature.SUPERVISOR, self._reporter.tell, **fields)
