"""The guard's own faults. Each costs one notice and one feature of the guard, never the run."""

import os
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")


class Feature(str, Enum):
    """What a fault switches off, in the words of its notice."""

    WATCHING = "watching this Trainer"
    ANY_PROGRAM = "watching this program"
    SAVING = "saving safety checkpoints"
    SIGNALS = "saving at a signal"
    SKIPPING = "skipping a batch"
    TRACING = "tracing allocations"
    HOST = "reading host memory"
    HOST_DETAIL = "reading shared memory and descriptors"
    HOST_LIMIT = "reading the limit"
    WORKERS = "reading the workers"
    DEVICE = "reading the device"
    LOOK_AHEAD = "looking ahead in the CUDA allocator"
    CHECKPOINT_SIZE = "estimating a checkpoint's size"
    GROWTH = "tracking memory growth"  # the limits are still checked
    LIMITS = "forecasting when the limit is reached"
    DIAGNOSIS = "diagnosis"  # a trial that is under way is given up
    LARGEST_HOLDERS = "listing the largest holders"
    BETWEEN_FITS = "comparing fits"
    COMPILING = "compiling"
    BUG_REPORT = "writing the text for a bug report"
    RELEASE = "releasing memory"
    SPILLING = "spilling to disk"
    RANKS = "agreeing with the other ranks"  # each is then watched alone
    SHARING = "passing events between the ranks"
    LEAVING_RANKS = "disconnecting from the other ranks"
    CHOOSING_CHECKPOINT = "looking for this fit's latest checkpoint"
    POSITION = "keeping the position in the data"
    STATE = "reading the program's state"  # a restart is then refused
    FINISHED_FIT = "saving the finished fit"  # a restart in a later fit is then refused
    RECORD = "keeping the record of an unfinished fit"
    RECYCLING = "replacing the DataLoader workers"
    SUPERVISOR = "reporting to `guardtrain run`"
    RESUMING = "comparing the ranks' checkpoints"
    RESTART = "preparing the restart"
    WEIGHTS = "checking that the weights are a finished step's"
    LAST_SAVE = "saving after a failed allocation"
    PRUNING = "pruning checkpoints"
    POINTER = "noting the folders of your checkpoints"
    OUT_OF_MEMORY = "the out-of-memory report"
    BATCH_SIZE = "counting a batch's elements"
    SNAPSHOT = "the allocator snapshot"
    PUBLISHING = "listing diagnoses"
    LOG = "the log"
    CLOSING_LOG = "closing the log"
    CONTENTS = "measuring what the memory is made of"
    RANK_LEVELS = "logging each rank's curve"
    USERS_LOGGER = "logging to your logger"
    EVENTS_TO_USERS_LOGGER = "passing events to your logger"
    LOGGER_RUN = "keeping your logger in one run"
    CONSOLE = "the console"
    ON_EVENT = "on_event"
    SPAWN_RESULTS = "reporting to the parent process"


def is_strict() -> bool:
    """Tell whether the guard's own faults are to be raised, as they are in its tests."""
    return os.environ.get("GUARDTRAIN_STRICT") == "1"


class Faults:
    """The features of one run that have failed, and are off.

    Args:
        tell: Gives the notice of a fault. Without it, a fault is raised.
    """

    def __init__(self, tell: Callable[[Feature, Exception], None] | None = None) -> None:
        self._tell = tell
        self.off: set[Feature] = set()

    def is_off(self, feature: Feature) -> bool:
        """Tell whether the feature has failed."""
        return feature in self.off

    def isolate(self, feature: Feature, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
        """Return the result of a call, or None if its feature is off. If the call fails, switch the feature off."""
        if feature in self.off:
            return None
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self.fail(feature, error)
            return None

    def fail(self, feature: Feature, error: Exception) -> None:
        """Switch a feature off, with a notice."""
        if self._tell is None or is_strict():
            raise error
        self.off.add(feature)
        self._tell(feature, error)
