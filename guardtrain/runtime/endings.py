"""How a run has ended, by the exception that ended it."""

import traceback

from guardtrain.events import MemoryLimitReached
from guardtrain.outputs.stage_log import PRUNED


def ending_of(error: BaseException | None) -> str:
    if error is None or _is_from_a_tuner(error):
        return "finished"
    return "stopped" if isinstance(error, MemoryLimitReached) else "crashed"


def _is_from_a_tuner(error: BaseException) -> bool:
    """Optuna ends a trial by an exception of its own, and Ray Tune by ``sys.exit(0)``."""
    if type(error) is SystemExit and error.code == 0:
        homes = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(str(each).startswith("ray.") for each in homes[-1:])
    return any(kind.__name__ == PRUNED for kind in type(error).__mro__)
