"""Starting a fit from its first step, in a job of `guardtrain run` whose earlier fits have finished.

The fit may have begun before, and have ended before its first checkpoint. What it wrote then has to go.
"""

from collections.abc import Callable
from typing import Any

from guardtrain.resume import refusals
from guardtrain.resume.attempt import current
from guardtrain.resume.keeper import RecordKeeper
from guardtrain.resume.loggers.runs import LoggerRuns


def undo_earlier_start(keeper: RecordKeeper, loggers: LoggerRuns, barrier: Callable[[], Any]) -> None:
    """Take the script's files back to where an earlier attempt began this fit. Every rank has to call this.

    Raises:
        JobRefused: If a file cannot go back, or if the fit would log to the folder of one that the script has skipped.
    """
    choice = keeper.choice
    if choice is None or not choice.finished_fits or (choice.earlier and choice.earlier.checkpoints):
        return
    has_skipped_fits = choice.finished_fits > choice.record.order
    if has_skipped_fits:
        for folder in filter(current.has_saved_logs, loggers.folders()):
            keeper.refuse(refusals.folder_of_skipped_fit(folder))
    try:
        current.put_back_files(current.files_state_of_unsaved_fit(), is_finished_fit=False, wait_for_ranks=barrier)
    except current.FilesDiffer as error:
        keeper.refuse(str(error))
