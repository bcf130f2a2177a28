"""What a fit asks of the attempt that it runs in. Outside `guardtrain run`, each function does nothing."""

from typing import Any


class FilesDiffer(RuntimeError):
    """The script's files cannot be made what they were at the checkpoint."""


def before_choosing() -> None:
    """Bring back the guard's files that the script has deleted. Call it before a fit looks for its record."""


def begin_training() -> None:
    """Note that a fit is about to train, after any `put_back_files`."""


def end_training() -> None:
    """Note that the fit has ended."""


def files_state() -> dict[str, Any]:
    """Flush the script's open files, and return plain data that says how they are now."""
    return {}


def put_back_files(state: dict[str, Any], *, is_finished_fit: bool) -> None:
    """Make the script's files what they were at `files_state`, or raise `FilesDiffer`."""


def written_paths() -> list[str]:
    """List the files and folders that the job has made."""
    return []


def entropy_state() -> int:
    """Count the generators that have been seeded from the job's entropy."""
    return 0


def set_entropy_state(state: int) -> None:
    """Go on from an `entropy_state`."""


def restart_obstacle() -> str | None:
    """Say why a restart would be refused, if that is known already."""
    return None
