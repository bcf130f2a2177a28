"""What a fit asks of the attempt that it runs in. Outside `guardtrain run`, each function does nothing.

A fit calls `before_choosing`, then `put_back_files` if it resumes, and then `begin_training`. It calls `files_state`
for each checkpoint, and `end_training` last.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from guardtrain.resume.attempt.obstacles import FilesDiffer as FilesDiffer
from guardtrain.resume.attempt.setting import read_setting

if TYPE_CHECKING:
    from guardtrain.resume.attempt.entropy import Entropy
    from guardtrain.resume.attempt.script_files import ScriptFiles

_UNWATCHED = (
    "the script's Python did not load the guard's start-up code, so a restart would not be exact. "
    "Add to PYTHONPATH and do not replace it, as in PYTHONPATH=.:$PYTHONPATH, and leave out python's -E, -I and -S"
)

_has_started_up = False
_files: "ScriptFiles | None" = None
_entropy: "Entropy | None" = None


def take_over(files: "ScriptFiles | None", entropy: "Entropy | None") -> None:
    """Have the functions of this module use these objects. A process that is left alone has neither."""
    global _has_started_up, _files, _entropy
    _has_started_up = True
    _files = files
    _entropy = entropy


def before_choosing() -> None:
    """Bring back the files that the prelude has deleted. Call it before looking for a record or a checkpoint.

    Raises:
        FilesDiffer: If that fails.
    """
    if _files is not None:
        _files.before_choosing()


def begin_training() -> None:
    """Note that a fit is about to train, after any `put_back_files`."""
    if _files is not None:
        _files.begin_training()
    elif not _has_started_up and (setting := read_setting()):
        setting.report_fault(_UNWATCHED)


def end_training() -> None:
    """Note that the fit has ended, in whatever way. A second call does nothing."""
    if _files is not None:
        _files.end_training()


def files_state(*, is_guards_save: bool = False, label: str | None = None) -> dict[str, Any]:
    """Flush the script's open files, and return plain data that stands for all its files as they are now.

    Args:
        is_guards_save: Whether the checkpoint is the guard's own. Only then can Lightning's checkpoints be put back
            too, since one of those is written after the state that it holds.
        label: For `files_state_with_label`, where the checkpoint cannot hold the state.
    """
    return {} if _files is None else _files.state(is_guards_save=is_guards_save, label=label)


def files_state_with_label(label: str) -> dict[str, Any]:
    """Return this process's latest `files_state` with that label, or an empty one if there is none."""
    return {} if _files is None else _files.state_with_label(label)


def files_state_of_unsaved_fit() -> dict[str, Any] | None:
    """Return the state at which an earlier attempt began its last fit, if it has not saved since."""
    return None if _files is None else _files.state_of_unsaved_fit()


def put_back_files(
    state: dict[str, Any] | None, *, is_finished_fit: bool, wait_for_ranks: Callable[[], Any] = lambda: None
) -> None:
    """Make the script's files what they were at a `files_state`. Every rank has to call this.

    That undoes what the prelude has done a second time, and what the earlier attempt did after its checkpoint.

    Args:
        state: This rank's state. If no rank's is of this job, only the prelude is undone. If all are None, nothing is.
        is_finished_fit: Whether the checkpoint is the end of a fit. If later fits have begun, they need their files, so
            only the prelude is undone. Opening a file that they have changed then raises `FilesDiffer`.
        wait_for_ranks: A barrier, which is called once.

    Raises:
        FilesDiffer: On every rank, if a file cannot go back.
    """
    if _files is not None:
        _files.put_back(state, is_finished_fit=is_finished_fit, wait_for_ranks=wait_for_ranks)


def written_paths() -> list[str]:
    """List the files and folders that the job has made and that are still there, each by its real path."""
    return [] if _files is None else _files.written_paths()


def is_made_again(folder: str) -> bool:
    """Tell whether the script is in its prelude, and an earlier attempt has made this folder."""
    return _files is not None and _files.is_made_again(folder)


def has_saved_logs(folder: str) -> bool:
    """Tell whether the script is in its prelude, and a logger has written to this folder before the job's last save."""
    return _files is not None and _files.has_saved_logs(folder)


def before_shortening_log(path: str) -> None:
    """Keep a logger's file as it is, so that a later fit of this prelude brings it back."""
    if _files is not None and "://" not in path:
        _files.before_shortening_log(path)


def entropy_state() -> int:
    """Count the generators that were made without a seed, and have got one from the job's."""
    return 0 if _entropy is None else _entropy.count


def set_entropy_state(state: int) -> None:
    """Set the count that `entropy_state` returns."""
    if _entropy is not None:
        _entropy.count = state


def lasting_obstacle() -> str | None:
    """Say why every later start of the job would be refused and what to change, if that is known already."""
    return None if _files is None else _files.lasting_obstacle()


def restart_obstacle() -> str | None:
    """Say why a restart would be refused and what to change, if that is known already."""
    if _files is not None:
        return _files.obstacle()
    if not _has_started_up and read_setting():
        return _UNWATCHED
    return None
