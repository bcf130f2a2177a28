"""The files of the guard's checkpoints: naming one, marking it while it is written, and removing it."""

import contextlib
import posixpath
from typing import Any

from guardtrain.checkpoint import archive, formats
from guardtrain.checkpoint.formats import OWN_NAME, UNFINISHED
from guardtrain.common.file_tree import is_local, list_folder, locate


def checkpoint_path(folder: str, step: int, token: str) -> str:
    """Return the path for a checkpoint of the guard's. `token` is eight random hex digits."""
    return posixpath.join(folder, f"guard-step={step:08d}-{token}.ckpt")


def is_guards(path: str) -> bool:
    """Tell whether the guard has named this checkpoint, and so may delete it."""
    return OWN_NAME.fullmatch(posixpath.basename(path)) is not None


def guards_checkpoints(folder: str) -> list[str]:
    """List the guard's checkpoints directly in the folder, of any job."""
    return [posixpath.join(folder, name) for name in _names_in(folder) if is_guards(name)]


def begin_save(path: str, job: str = "") -> None:
    """Mark `path` as unfinished. If the process is killed, the mark stays, and the checkpoint is passed over."""
    system, inner = locate(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner + UNFINISHED, job.encode())


def left_unfinished(folder: str, job: str) -> list[str]:
    """List what the job was writing when it was killed."""
    system, root = locate(folder)
    marks = (name for name in _names_in(folder) if name.endswith(UNFINISHED))
    own = (name for name in marks if system.cat_file(posixpath.join(root, name)) == job.encode())
    return [posixpath.join(folder, name.removesuffix(UNFINISHED)) for name in own]


def check_written(path: str) -> None:
    """Raise `FileNotFoundError` if a save has left nothing there, or only some of its shards."""
    system, inner = locate(path)
    if not system.exists(inner):
        raise FileNotFoundError(f"nothing was written to {path}")
    missing = formats.missing_file(system, inner) if system.isdir(inner) else None
    if missing:
        raise FileNotFoundError(f"{path} lacks all or part of {missing}. Do all nodes share that folder?")


def unmark(path: str) -> None:
    """Take the mark off a checkpoint that is whole."""
    system, inner = locate(path)
    system.rm_file(inner + UNFINISHED)


def is_whole_archive(path: str) -> bool:
    """Tell whether a checkpoint is one file in torch's format, with its end."""
    return archive.is_whole(*locate(path))


def remove(path: str) -> None:
    """Delete one of the guard's own checkpoints, and its mark. Any other name is left alone."""
    if not is_guards(path):
        return
    system, inner = locate(path)
    with contextlib.suppress(OSError):
        if system.isdir(inner):
            _remove_folder(system, inner)
        else:
            system.rm_file(inner)
    with contextlib.suppress(OSError):
        system.rm_file(inner + UNFINISHED)


def _remove_folder(system: Any, root: str) -> None:
    # The system's own rm() would read brackets in the folder's name as a pattern.
    for folder, _, names in list(system.walk(root, topdown=False)):
        for name in names:
            system.rm_file(posixpath.join(folder, name))
        if is_local(system):  # a bucket has no folders
            system.rmdir(folder)


def _names_in(folder: str) -> list[str]:
    return sorted(map(posixpath.basename, list_folder(*locate(folder))))
