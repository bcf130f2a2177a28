"""What `LoggerRuns` needs of each kind of logger."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from guardtrain.resume.job import Job

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

State = dict[str, Any]


class LoggerRun(ABC):
    """The run of one logger during one fit. Only rank 0 writes to it."""

    def __init__(self, logger: Any, job: Job, trainer: "Trainer") -> None:
        self._logger = logger
        self._job = job
        self._trainer = trainer
        self._writes = trainer.is_global_zero
        self._start = self._extent() if self._writes else 0

    @staticmethod
    def before_opening(logger: Any) -> None:
        """Look at the logger as a stage begins, before Lightning has asked for its `experiment`."""
        return

    @abstractmethod
    def state(self) -> State | None:
        """Flush the run, and describe it as plain data with no secret in it."""

    @abstractmethod
    def carry_on(self, earlier: State, is_latest: bool) -> None:
        """Move the logger to the run that it had when it gave that state."""

    def tidy(self) -> None:
        """Finish with the second run, once all loggers have left theirs."""
        return

    def give_up(self) -> None:
        """Put back what the logger has deleted of an earlier attempt's, if the fit has failed before it logged."""
        return

    @abstractmethod
    def folder(self) -> str | None:
        """Return the absolute path or the URL of the folder that the logger writes to, if that is known."""

    @abstractmethod
    def _extent(self) -> int:
        """Measure how much has been logged to the run."""

    def _repeats(self, earlier: State) -> bool:
        """Tell whether the run held as much before this fit as the earlier one did, and so has nothing of its own."""
        return bool(self._start == earlier["start"])
