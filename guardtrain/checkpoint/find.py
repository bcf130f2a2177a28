"""Finding the checkpoint that has come furthest, in a job's folder and in those that it points to.

The user's own checkpoints may lie elsewhere, and be newer than the guard's. So the guard leaves a *pointer* in its
folder: a small file that lists the other folders of the job.
"""

import contextlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from guardtrain.checkpoint.formats import StoredCheckpoint, checkpoints_among
from guardtrain.checkpoint.seal import is_undamaged
from guardtrain.common.file_tree import is_local, list_files, list_folder, locate, remove_file

HPC_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")  # what Lightning saves when Slurm gives notice
_POINTER_NAME = re.compile(r"guard-(?P<job>[0-9a-f]{8})\.json")
_POINTER_FORMAT = 1


class Pointer(NamedTuple):
    """Where a job's other checkpoints are. Its fields are the keys of the pointer's file.

    Attributes:
        folders: The folders that are searched whole.
        hpc_folders: The folders in which only `HPC_NAME` is looked for, since they may have other jobs below them.
    """

    folders: Sequence[str] = ()
    hpc_folders: Sequence[str] = ()


class _Found(NamedTuple):
    """A checkpoint that can be resumed from. `address` is its path or its URL, as the user would give it."""

    step: int
    modified: float
    address: str
    is_global: bool
    checkpoint: StoredCheckpoint

    def by_step(self) -> tuple[int, float, str]:
        """Return the key that sorts the checkpoint that has come furthest last."""
        return self.step, self.modified, self.address

    def by_time(self) -> tuple[float, str]:
        """Return the key that sorts the newest checkpoint last."""
        return self.modified, self.address


def latest_in(folders: list[str], *, without: Collection[str] = ()) -> str | None:
    """Return the complete checkpoint that has come furthest, as `latest_checkpoint` describes it."""
    candidates = [found for found in _resumable(_checkpoints_in(folders)) if found.address not in without]
    counted = [found for found in candidates if found.is_global]
    uncounted = [found for found in candidates if not found.is_global]
    furthest = _first_whole(sorted(counted, key=_Found.by_step, reverse=True))
    # A plain loop counts from 0 in each process, so among its checkpoints the newest has come furthest.
    newest = _first_whole(sorted(uncounted, key=_Found.by_time, reverse=True))
    if newest is not None:
        # For the same reason, it has come at least as far as any other of them.
        newest = newest._replace(step=max(found.step for found in uncounted))
    finalists = [found for found in (newest, furthest) if found is not None]
    return max(finalists, key=_Found.by_step).address if finalists else None


def later_of_the_same_job(path: str, folder: str) -> str | None:
    """Return the latest checkpoint in `folder` that is of the same job as the one at `path`, and has come further."""
    earlier = _at(path)
    if earlier is None:
        return None
    saved = earlier.saved_step()
    job = earlier.job()
    if saved is None or job is None:
        return None
    candidates = sorted(_resumable(_checkpoints_in([folder])), key=_Found.by_step, reverse=True)
    later = _first_whole(found for found in candidates if found.step > saved.step and found.checkpoint.job() == job)
    return later.address if later else None


def checkpoints_of_fit(name: str, folders: Sequence[str], hpc_folders: Sequence[str]) -> list[tuple[str, int]]:
    """List the path and the step of each checkpoint that claims to be of that fit. The last has come furthest."""
    checkpoints = list(_checkpoints_in(folders))
    for folder in hpc_folders:
        checkpoints += _hpc_checkpoints(folder)
    candidates = sorted(_resumable(checkpoints), key=_Found.by_step)
    return [(found.address, found.step) for found in candidates if found.checkpoint.guard_state().get("fit") == name]


def guard_state_of(path: str) -> dict[str, Any]:
    """Return the guard's state in a checkpoint, which is empty if it has none. Any file may claim any state."""
    checkpoint = _at(path)
    return checkpoint.guard_state() if checkpoint else {}


def step_of(path: str) -> int | None:
    """Return a checkpoint's `global_step`, or None if it has none or cannot be resumed from."""
    checkpoint = _at(path)
    saved = checkpoint.saved_step() if checkpoint else None
    return saved.step if saved and saved.is_global else None


def point_to(folder: str, job: str, pointer: Pointer) -> None:
    """Note in `folder` where the job's other checkpoints are, so that `latest_checkpoint` sees newer ones there."""
    system, root = locate(folder)
    path = _pointer_path(root, job)
    known = _read_pointer(system, path)
    if set(pointer.folders) <= set(known.folders) and set(pointer.hpc_folders) <= set(known.hpc_folders):
        return
    contents = {"format": _POINTER_FORMAT, "folders": sorted({*pointer.folders, *known.folders})}
    if hpc_folders := sorted({*pointer.hpc_folders, *known.hpc_folders}):
        contents["hpc_folders"] = hpc_folders
    system.makedirs(root, exist_ok=True)
    system.pipe_file(path, json.dumps(contents).encode())


def remove_pointer(folder: str, job: str) -> None:
    """Delete the job's pointer in `folder`."""
    remove_file(_pointer_path(folder, job))


def _pointer_path(folder: str, job: str) -> str:
    return posixpath.join(folder, f"guard-{job}.json")


def _read_pointer(system: Any, path: str) -> Pointer:
    """Read what is usable in a pointer's file. A file that is missing or malformed points nowhere."""
    try:
        with system.open(path) as file:
            contents = json.load(file)
        return Pointer(
            folders=[folder for folder in contents.get("folders", ()) if isinstance(folder, str)],
            hpc_folders=[folder for folder in contents.get("hpc_folders", ()) if isinstance(folder, str)],
        )
    except (OSError, ValueError, AttributeError, TypeError):
        return Pointer()


def _checkpoints_in(folders: Sequence[str]) -> Iterator[StoredCheckpoint]:
    """Yield the checkpoints in these folders, and in all that their pointers lead to."""
    pending = list(folders)
    seen = set()
    jobs_by_hpc_folder: dict[str, set[str]] = {}
    while pending:
        system, root = locate(pending.pop())
        if (system.protocol, root) in seen or not system.exists(root):
            continue
        seen.add((system.protocol, root))
        files = list_files(system, root)
        for path in files:
            if named := _POINTER_NAME.fullmatch(posixpath.basename(path)):
                pointer = _read_pointer(system, path)
                pending += pointer.folders
                for folder in pointer.hpc_folders:
                    jobs_by_hpc_folder.setdefault(folder, set()).add(named["job"])
        yield from checkpoints_among(system, files)
    for folder, jobs in jobs_by_hpc_folder.items():
        for checkpoint in _hpc_checkpoints(folder):
            job = checkpoint.job()
            if job is None or job in jobs:  # the tasks of an array often share the working folder
                yield checkpoint


def _hpc_checkpoints(folder: str) -> Iterator[StoredCheckpoint]:
    system, root = locate(folder)
    for path in list_folder(system, root):
        if HPC_NAME.fullmatch(posixpath.basename(path)):
            yield from checkpoints_among(system, list_files(system, path))


def _resumable(checkpoints: Iterable[StoredCheckpoint]) -> Iterator[_Found]:
    """Read each checkpoint's step, and leave out those that have none."""
    for checkpoint in checkpoints:
        saved = checkpoint.saved_step()
        if saved is None:
            continue
        system = checkpoint.system
        yield _Found(
            step=saved.step,
            modified=_modified(system, checkpoint.state_files[0]),
            address=checkpoint.path if is_local(system) else system.unstrip_protocol(checkpoint.path),
            is_global=saved.is_global,
            checkpoint=checkpoint,
        )


def _first_whole(candidates: Iterable[_Found]) -> _Found | None:
    for found in candidates:
        with contextlib.suppress(OSError):  # it has been pruned since
            if found.checkpoint.has_all_files() and is_undamaged(found.address):
                return found
    return None


def _at(path: str) -> StoredCheckpoint | None:
    """Return the checkpoint at exactly this path. Any one file counts as a checkpoint."""
    system, inner = locate(path)
    if system.isfile(inner):
        return StoredCheckpoint(system, inner, state_files=(inner,))
    checkpoints = checkpoints_among(system, list_files(system, inner))
    return next((checkpoint for checkpoint in checkpoints if checkpoint.path == inner), None)


def _modified(system: Any, path: str) -> float:
    try:
        return float(system.modified(path).timestamp())
    except (OSError, NotImplementedError):
        return 0.0
