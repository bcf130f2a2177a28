"""Finding the checkpoint that has come furthest, in a job's folder and in those that it points to."""

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from guardtrain.checkpoint import formats
from guardtrain.checkpoint.formats import Checkpoint, checkpoints_among
from guardtrain.checkpoint.seal import is_undamaged
from guardtrain.common.file_tree import is_local, list_files, list_folder, locate, remove_file

HPC_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")  # what Lightning saves when Slurm gives notice
_POINTER = re.compile(r"guard-([0-9a-f]{8})\.json")
POINTER_FORMAT = 1


class Pointer(NamedTuple):
    """Where a job's other checkpoints are. Its fields are the file's keys.

    Attributes:
        hpc_folders: Only `HPC_NAME` is looked for in these, since they may have other jobs below them.
    """

    folders: Sequence[str] = ()
    hpc_folders: Sequence[str] = ()


class _Found(NamedTuple):
    step: int
    modified: float
    address: str
    is_global: bool
    checkpoint: Checkpoint


def latest_in(folders: list[str], *, without: Collection[str] = ()) -> str | None:
    """Return the complete checkpoint that has come furthest, as `latest_checkpoint` describes it."""
    found = [each for each in _search(folders) if each.address not in without]
    best = _first_whole(sorted((each for each in found if each.is_global), key=lambda each: each[:3], reverse=True))
    # A plain loop counts from 0 in each process, so among its checkpoints the newest has come furthest.
    uncounted = sorted((each for each in found if not each.is_global), key=lambda each: each[1:3], reverse=True)
    newest = _first_whole(uncounted)
    if newest and not (best and best[:3] > (max(each.step for each in uncounted), *newest[1:3])):
        return newest.address
    return best.address if best else None


def later_of_the_same_job(path: str, folder: str) -> str | None:
    """The latest checkpoint in `folder` that has come further than the one at `path`, and carries on its job."""
    earlier = _at(path)
    if earlier is None or (progress := earlier.progress()) is None or (job := earlier.job()) is None:
        return None
    found = sorted(_search([folder]), key=lambda each: each[:3], reverse=True)
    later = _first_whole([each for each in found if each.step > progress.step and each.checkpoint.job() == job])
    return later.address if later else None


def checkpoints_of_fit(name: str, folders: Sequence[str], hpc_folders: Sequence[str]) -> list[tuple[str, int]]:
    """List the path and the step of each checkpoint that claims to be of that fit. The last has come furthest."""
    hpc = (each for folder in hpc_folders for each in _hpc_checkpoints(folder))
    found = sorted(_with_progress([*_checkpoints_in(list(folders)), *hpc]), key=lambda each: each[:3])
    return [(each.address, each.step) for each in found if each.checkpoint.guard_state().get("fit") == name]


def guard_state_of(path: str) -> dict[str, Any]:
    """Return the guard's state in a checkpoint, which is empty if it has none. Any file may claim any state."""
    checkpoint = _at(path)
    return checkpoint.guard_state() if checkpoint else {}


def step_of(path: str) -> int | None:
    """Return a checkpoint's `global_step`, or None if it has none or cannot be resumed from."""
    checkpoint = _at(path)
    progress = checkpoint.progress() if checkpoint else None
    return progress.step if progress and progress.is_global else None


def point_to(folder: str, job: str, pointer: Pointer) -> None:
    """Note in `folder` where the job's other checkpoints are, so that `latest_checkpoint` sees newer ones there."""
    system, root = locate(folder)
    path = posixpath.join(root, f"guard-{job}.json")
    known = _read_pointer(system, path)
    if any(set(new) - set(old) for new, old in zip(pointer, known, strict=True)):
        lists = {key: sorted({*new, *old}) for key, new, old in zip(Pointer._fields, pointer, known, strict=True)}
        kept = {key: each for key, each in lists.items() if each or key == "folders"}
        system.makedirs(root, exist_ok=True)
        system.pipe_file(path, json.dumps({"format": POINTER_FORMAT, **kept}).encode())


def remove_pointer(folder: str, job: str) -> None:
    remove_file(posixpath.join(folder, f"guard-{job}.json"))


def _read_pointer(system: Any, path: str) -> Pointer:
    try:
        with system.open(path) as file:
            lists = json.load(file)
        return Pointer(*([each for each in lists.get(key, ()) if isinstance(each, str)] for key in Pointer._fields))
    except (OSError, ValueError, AttributeError, TypeError):
        return Pointer()


def _search(folders: list[str]) -> list[_Found]:
    return _with_progress(_checkpoints_in(folders))


def _with_progress(candidates: Iterable[Checkpoint]) -> list[_Found]:
    found = []
    for checkpoint in candidates:
        if (progress := checkpoint.progress()) is not None:
            system, path, (record, *_) = checkpoint
            address = path if is_local(system) else system.unstrip_protocol(path)
            found.append(_Found(progress.step, _modified(system, record), address, progress.is_global, checkpoint))
    return found


def _checkpoints_in(folders: list[str]) -> Iterator[Checkpoint]:
    pending, seen, hpc_folders = list(folders), set(), defaultdict[str, set[str | None]](lambda: {None})
    while pending:
        system, root = locate(pending.pop())
        if (system.protocol, root) in seen or not system.exists(root):
            continue
        seen.add((system.protocol, root))
        files = list_files(system, root)
        for path in files:
            if named := _POINTER.fullmatch(posixpath.basename(path)):
                pointer = _read_pointer(system, path)
                pending += pointer.folders
                for folder in pointer.hpc_folders:
                    hpc_folders[folder].add(named[1])
        yield from checkpoints_among(system, files)
    for folder, jobs in hpc_folders.items():
        # The tasks of an array often share the working folder.
        yield from (each for each in _hpc_checkpoints(folder) if each.job() in jobs)


def _hpc_checkpoints(folder: str) -> Iterator[Checkpoint]:
    system, root = locate(folder)
    for path in (each for each in list_folder(system, root) if HPC_NAME.fullmatch(posixpath.basename(each))):
        yield from checkpoints_among(system, list_files(system, path))


def _first_whole(found: Iterable[_Found]) -> _Found | None:
    for each in found:
        with contextlib.suppress(OSError):  # it has been pruned since
            system, path, records = each.checkpoint
            has_all_parts = records == (path,) or formats.missing_part(system, path) is None
            if has_all_parts and is_undamaged(each.address):
                return each
    return None


def _at(path: str) -> Checkpoint | None:
    system, inner = locate(path)
    if system.isfile(inner):
        return Checkpoint(system, inner, (inner,))
    return next((each for each in checkpoints_among(system, list_files(system, inner)) if each.path == inner), None)


def _modified(system: Any, path: str) -> float:
    try:
        return float(system.modified(path).timestamp())
    except (OSError, NotImplementedError):
        return 0.0
