"""Having the loggers of a resumed fit go on in the runs that the earlier attempts logged to.

A logger opens its run before it is known whether the fit carries one on, often at the script's own call. So each logger
starts as it would without the guard, in a second run. Once the fit is restored, the logger is moved to the first run,
and that is taken back to the checkpoint. The second run is removed if it is only a repeat of the first one's start.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from guardtrain.common.faults import Faults, Feature
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.resume.logger_folders import CsvRun, TensorBoardRun
from guardtrain.integrations.lightning.resume.logger_run import LoggerRun
from guardtrain.integrations.lightning.resume.logger_services import MLflowRun, WandbRun
from guardtrain.resume.job import Job

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

# W&B is first, as in Lightning, since it can only follow the TensorBoard files that are opened after its run.
_KINDS: dict[str, type[LoggerRun]] = {
    "WandbLogger": WandbRun,
    "MLFlowLogger": MLflowRun,
    "TensorBoardLogger": TensorBoardRun,
    "CSVLogger": CsvRun,
}


def before_loggers_open(trainer: "Trainer") -> None:
    """Note what can no longer be seen once Lightning has opened the loggers, which it does before any hook."""
    for name, kind in _KINDS.items():
        for logger in _loggers(trainer, name):
            Faults(lambda part, error: None).isolate(Feature.LOGGER_RUN, kind.before_opening, logger)


class LoggerRuns:
    """The runs of one fit's loggers, from the fit's `setup` to its end. Loggers of other kinds are left as they are.

    Args:
        faults: Told of a logger that fails, which does not keep the others from their runs. None raises the error.
    """

    def __init__(self, trainer: "Trainer", job: Job, faults: Faults | None = None) -> None:
        self._trainer = trainer
        self._faults = faults or Faults()
        self._runs: dict[str, LoggerRun] = {}
        for name, kind in _KINDS.items():
            for number, logger in enumerate(_loggers(trainer, name)):
                if run := self._isolate(kind, logger, job, trainer):
                    self._runs[f"{name} {number}"] = run

    def state(self) -> dict[str, Any]:
        """Flush the loggers, and return where each has got to, as plain data."""
        return {key: self._isolate(run.state) for key, run in self._runs.items()}

    def carry_on(self, state: dict[str, Any], *, is_latest: bool = True) -> None:
        """Move each logger to the run that it had, and drop what was logged there after the `state`.

        Args:
            is_latest: False if a later fit of the job has a state too, which may need what was logged after this one.
        """
        for key, run in self._runs.items():
            if earlier := state.get(key):
                self._isolate(run.carry_on, earlier, is_latest)
        for run in self._runs.values():  # only now, since two loggers may share a folder
            self._isolate(run.tidy)

    def close(self) -> None:
        """Call when the fit ends, in whatever way."""
        runs, self._runs = self._runs, {}
        if self._trainer.interrupted:
            for run in runs.values():
                self._isolate(run.give_up)

    def folders(self) -> list[str]:
        """List the absolute paths of the local folders that the loggers write to."""
        folders = (self._isolate(run.folder) for run in self._runs.values())
        return [folder for folder in folders if folder and "://" not in folder]

    def _isolate(self, call: Callable[..., T], *arguments: Any) -> T | None:
        self._faults.off.discard(Feature.LOGGER_RUN)
        return self._faults.isolate(Feature.LOGGER_RUN, call, *arguments)


def _loggers(trainer: "Trainer", class_name: str) -> list[Any]:
    return [logger for logger in trainer.loggers if lightning.is_a(logger, class_name)]
