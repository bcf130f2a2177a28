"""What `LoggerRuns` needs of each kind of logger."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from guardtrain.resume.job import Job

State = dict[str, Any]


class LoggingRank(NamedTuple):
    """The process that has the loggers. Only rank 0 writes, and a spawned rank's parent may own its runs."""

    is_zero: bool
    is_spawned: bool


class LoggerRun(ABC):
    """The run of one logger during one fit."""

    def __init__(self, logger: Any, job: Job, rank: LoggingRank) -> None:
        self._logger = logger
        self._job = job
        self._is_spawned = rank.is_spawned
        self._writes = rank.is_zero
        self._start = self._extent() if self._writes else 0

    @staticmethod
    def before_opening(logger: Any) -> None:
        """Look at the logger as a stage begins, before Lightning has asked for its `experiment`."""
        return

    def flush(self) -> None:
        """Wait for what the logger writes to its folder in the background."""
        return

    @abstractmethod
    def state(self) -> State | None:
        """Flush the run, and describe it as plain data with no secret in it."""

    @abstractmethod
    def resume(self, earlier: State, *, is_latest: bool) -> None:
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
