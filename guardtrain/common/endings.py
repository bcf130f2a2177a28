"""How a stage has ended, by its exception. The log, the fit's record and `guardtrain run` all ask here."""

import enum
import re
import signal
import traceback

from guardtrain.events import MemoryLimitReached

PRUNED = "TrialPruned"  # Optuna's exception
SIGNALLED = 128  # a shell adds the signal's number to it

# What is raised when a worker or another rank has been killed.
_LOST_A_PROCESS = re.compile(
    r"DataLoader worker \(pid.*(is killed by signal: Killed|exited unexpectedly)"
    r"|Connection (closed|reset) by peer|remote process exited|Socket closed|Broken pipe"
)


class Ending(str, enum.Enum):
    """The ways in which a stage can end."""

    FINISHED = "finished"
    STOP = "stop"
    OUT_OF_MEMORY = "oom"
    SIGNAL = "signal"
    EXIT = "exit"  # the script's own `sys.exit`
    LOST_A_PROCESS = "lost a process"
    ERROR = "error"


class EndedBySignal(SystemExit):
    """An exit with the status that a shell gives for a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(SIGNALLED + number)
        self.number = number


def ending_of(error: BaseException | None) -> Ending:
    """Return how a stage has ended. That is never `OUT_OF_MEMORY`, which only the sensors can tell."""
    if error is None or _is_from_a_tuner(error):
        return Ending.FINISHED
    if isinstance(error, MemoryLimitReached):
        return Ending.STOP
    if signal_of(error) is not None:
        return Ending.SIGNAL
    if isinstance(error, SystemExit):
        return Ending.EXIT
    if isinstance(error, RuntimeError) and _LOST_A_PROCESS.search(str(error)):
        return Ending.LOST_A_PROCESS
    return Ending.ERROR


def signal_of(error: BaseException | None) -> int | None:
    """Return the number of the signal that the error stands for, if it does."""
    if isinstance(error, EndedBySignal):
        return error.number
    if isinstance(error, KeyboardInterrupt):
        return int(signal.SIGINT)
    if _is_a(error, "SIGTERMException"):  # Lightning's
        return int(signal.SIGTERM)
    return None


def _is_from_a_tuner(error: BaseException) -> bool:
    """Tell whether a tuner has ended the fit early: Optuna by its exception, or Ray Tune by ``sys.exit(0)``."""
    if type(error) is SystemExit and error.code == 0:
        homes = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(str(home).startswith("ray.") for home in homes[-1:])
    return _is_a(error, PRUNED)


def _is_a(error: BaseException | None, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(error).__mro__)
