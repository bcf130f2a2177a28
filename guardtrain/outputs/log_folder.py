"""Where the guard's log lies within the folder of a TensorBoardLogger's run.

It cannot be in the logger's own file, where a write that fails would break the user's logging. It cannot be beside
that file either: TensorBoard's Python loader follows only the last file of a folder, so one of the two would stand
still while the job runs. So it is in a subfolder, which TensorBoard's own tabs show as a further run. The report and
the Memory tab count it as part of the logger's run.
"""

import posixpath

_NAME = "guard_log"


def log_folder_in(run_folder: str) -> str:
    """Return the folder for the guard's event files in a logger's run."""
    return posixpath.join(run_folder, _NAME)


def run_folder_of(folder: str) -> str:
    """Return the run that the event files in a folder belong to. Any folder but the guard's is a run itself."""
    parent, name = posixpath.split(folder)
    return parent if name == _NAME else folder
