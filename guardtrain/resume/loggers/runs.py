"""The runs of all of a fit's loggers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from guardtrain.common.faults import Faults, Feature
from guardtrain.resume.job import Job
from guardtrain.resume.loggers.base import LoggerRun, LoggingRank
from guardtrain.resume.loggers.folders import CsvRun, TensorBoardRun
from guardtrain.resume.loggers.services import MLflowRun, WandbRun

T = TypeVar("T")

# W&B is first, as in Lightning, since it can only follow the TensorBoard files that are opened after its run.
_KINDS: dict[str, type[LoggerRun]] = {
    "WandbLogger": WandbRun,
    "MLFlowLogger": MLflowRun,
    "TensorBoardLogger": TensorBoardRun,
    "CSVLogger": CsvRun,
}


def before_loggers_open(loggers: Sequence[Any]) -> None:
    """Note what can no longer be seen once Lightning has opened the loggers, which it does before any hook."""
    for name, kind in _KINDS.items():
        for logger in _of_class(loggers, name):
            Faults(lambda feature, error: None).isolate(Feature.LOGGER_RUN, kind.before_opening, logger)


class LoggerRuns:
    """The runs of one fit's loggers, from the fit's `setup` to its end. Loggers of other kinds are left as they are.

    Args:
        faults: Told of a logger that fails, which does not keep the others from their runs. None raises the error.
    """

    def __init__(self, loggers: Sequence[Any], job: Job, rank: LoggingRank, faults: Faults | None = None) -> None:
        self._faults = faults or Faults()
        self._runs: dict[str, LoggerRun] = {}
        for name, kind in _KINDS.items():
            for number, logger in enumerate(_of_class(loggers, name)):
                if run := self._isolate(kind, logger, job, rank):
                    self._runs[f"{name} {number}"] = run

    def flush(self) -> None:
        """Wait until the loggers' folders have all that was logged, so that the files can be measured or put back."""
        for run in self._runs.values():
            self._isolate(run.flush)

    def state(self) -> dict[str, Any]:
        """Flush the loggers, and return where each has got to, as plain data."""
        return {key: self._isolate(run.state) for key, run in self._runs.items()}

    def resume(self, state: dict[str, Any], *, is_latest: bool = True) -> None:
        """Move each logger to the run that it had, and drop what was logged there after the `state`.

        Args:
            is_latest: False if a later fit of the job has a state too, which may need what was logged after this one.
        """
        for key, run in self._runs.items():
            if earlier := state.get(key):
                self._isolate(run.resume, earlier, is_latest=is_latest)
        for run in self._runs.values():  # only now, since two loggers may share a folder
            self._isolate(run.tidy)

    def close(self, *, has_failed: bool) -> None:
        """Let go of the runs as the fit ends. After a failure, put back the rows that a logger has deleted."""
        if has_failed:
            for run in self._runs.values():
                self._isolate(run.give_up)
        self._runs = {}

    def folders(self) -> list[str]:
        """List the absolute paths of the local folders that the loggers write to."""
        folders = (self._isolate(run.folder) for run in self._runs.values())
        return [folder for folder in folders if folder and "://" not in folder]

    def _isolate(self, call: Callable[..., T], *arguments: Any, **options: Any) -> T | None:
        """Call one logger's method, even after another logger has failed."""
        self._faults.off.discard(Feature.LOGGER_RUN)
        return self._faults.isolate(Feature.LOGGER_RUN, call, *arguments, **options)


def _of_class(loggers: Sequence[Any], class_name: str) -> list[Any]:
    return [logger for logger in loggers if class_name in (base.__name__ for base in type(logger).__mro__)]
