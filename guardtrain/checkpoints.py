"""Finding, writing and pruning checkpoints, so that the newest good one always survives."""

import contextlib
import json
import os
import pickletools
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec

_NAME = re.compile(r"guard-step=(\d+)-[0-9a-f]{8}\.ckpt")
_UNFINISHED = ".unfinished"
_POINTER = re.compile(r"guard-[0-9a-f]{8}\.json")
POINTER_FORMAT = 1


class _Reading(NamedTuple):
    step: int
    is_global: bool  # whether the step is the checkpoint's own `global_step`, and not just in the guard's name for it


def latest_checkpoint(*dirpaths: str | os.PathLike[str]) -> str | None:
    """The complete checkpoint with the highest step, the user's own included, or None.

    Folders are searched with their subfolders, and so are those in which a job that the guard stopped keeps its
    own checkpoints. Nothing in a checkpoint is executed. Files with weights only are passed over.

    Args:
        dirpaths: Folders or fsspec URLs. One that does not exist yet is empty.

    Example::

        trainer.fit(model, ckpt_path=latest_checkpoint("checkpoints"))
    """
    if not dirpaths or not all(isinstance(each, (str, os.PathLike)) for each in dirpaths):
        raise ValueError(
            f"latest_checkpoint({', '.join(map(repr, dirpaths))}) needs one or more folders, "
            "such as the guard's dirpath."
        )
    pending, seen = [os.fspath(each) for each in dirpaths], set()
    found: list[tuple[int, float, str]] = []
    uncounted: list[tuple[int, float, str]] = []
    while pending:
        system, root = fsspec.core.url_to_fs(pending.pop())
        if (system.protocol, root) in seen or not system.exists(root):
            continue
        seen.add((system.protocol, root))
        files = set(system.find(root))
        for path in files:
            if _POINTER.fullmatch(posixpath.basename(path)):
                pending += _read_pointer(system, path)
        for path, record in _candidates(files):
            if (reading := _read_step(system, path, record)) is not None:
                address = path if _is_local(system) else system.unstrip_protocol(path)
                (found if reading.is_global else uncounted).append((reading.step, _modified(system, record), address))
    if uncounted:  # a plain loop counts from 0 in each process, so among these the newest has come furthest
        found.append((max(uncounted)[0], *max(each[1:] for each in uncounted)))
    return str(max(found)[2]) if found else None


def checkpoint_path(folder: str, step: int, token: str) -> str:
    return posixpath.join(folder, f"guard-step={step:08d}-{token}.ckpt")


def begin_save(path: str, job: str = "") -> None:
    """Mark `path` as unfinished. If the process is killed, the mark stays, and the checkpoint is passed over."""
    system, inner = fsspec.core.url_to_fs(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner + _UNFINISHED, job.encode())


def left_unfinished(folder: str, job: str) -> list[str]:
    """What the job was writing when it was killed."""
    system, root = fsspec.core.url_to_fs(folder)
    names = (posixpath.basename(each) for each in (system.ls(root, detail=False) if system.isdir(root) else ()))
    marks = (name for name in names if name.endswith(_UNFINISHED))
    own = (name for name in marks if system.cat_file(posixpath.join(root, name)) == job.encode())
    return [posixpath.join(folder, name.removesuffix(_UNFINISHED)) for name in own]


def end_save(path: str) -> None:
    system, inner = fsspec.core.url_to_fs(path)
    if not system.exists(inner):
        raise FileNotFoundError(f"nothing was written to {path}")
    system.rm_file(inner + _UNFINISHED)


def remove(path: str) -> None:
    """Delete one of the guard's own checkpoints. Any other name is left alone."""
    system, inner = fsspec.core.url_to_fs(path)
    if _NAME.fullmatch(posixpath.basename(inner)):
        for each in (inner, inner + _UNFINISHED):
            with contextlib.suppress(OSError):
                # rm() would read brackets in the folder's name as a pattern.
                for file in system.find(each) if system.isdir(each) else ():
                    system.rm_file(file)
                (system.rmdir if system.isdir(each) else system.rm_file)(each)


def point_to(folder: str, job: str, user_folders: tuple[str, ...]) -> None:
    """Note in `folder` where the job's own checkpoints are, so that `latest_checkpoint` sees newer ones there."""
    system, root = fsspec.core.url_to_fs(folder)
    path = posixpath.join(root, f"guard-{job}.json")
    known = _read_pointer(system, path)
    if set(user_folders) - set(known):
        system.makedirs(root, exist_ok=True)
        system.pipe_file(
            path, json.dumps({"format": POINTER_FORMAT, "folders": sorted({*known, *user_folders})}).encode()
        )


def _read_pointer(system: Any, path: str) -> list[str]:
    try:
        with system.open(path) as file:
            return [each for each in json.load(file)["folders"] if isinstance(each, str)]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _candidates(files: set[str]) -> Iterator[tuple[str, str]]:
    """Each checkpoint that is not marked unfinished, with the file that has its step."""
    for file in files:
        folder, name = posixpath.split(file)
        is_sharded = name == "meta.pt" and posixpath.join(folder, ".metadata") in files
        path = folder if is_sharded or _NAME.fullmatch(posixpath.basename(folder)) else file
        if (is_sharded or path.endswith(".ckpt")) and path + _UNFINISHED not in files:
            yield path, file


def _read_step(system: Any, path: str, record: str) -> _Reading | None:
    own = _NAME.fullmatch(posixpath.basename(path))
    by_name = _Reading(int(own[1]), False) if own else None
    try:
        with system.open(record) as file:
            if file.read(2) != b"PK":  # not torch's format: a plain loop's `save` may write anything
                return by_name if file.tell() else None
            with zipfile.ZipFile(file) as archive:
                pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
                step = _scan_for_step(archive.read(pickles[0])) if pickles else None
    except (OSError, zipfile.BadZipFile, ValueError, EOFError):  # cut short
        return None
    return by_name if step is None else _Reading(step, True)


def _scan_for_step(pickled: bytes) -> int | None:
    """Lightning's `global_step`, read from the pickle's opcodes, if the checkpoint can be resumed from."""
    step, key, has_weights_only = None, None, False
    for opcode, argument, _ in pickletools.genops(pickled):
        if "PUT" in opcode.name or opcode.name == "MEMOIZE":
            continue
        if step is None and key == "global_step" and isinstance(argument, int):
            step = argument
        if argument == "pytorch-lightning_version":
            has_weights_only = True
        elif argument == "lr_schedulers" and step is not None:
            return step
        key = argument
    return None if has_weights_only else step


def _modified(system: Any, path: str) -> float:
    try:
        return float(system.modified(path).timestamp())
    except (OSError, NotImplementedError):
        return 0.0


def _is_local(system: Any) -> bool:
    return "file" in system.protocol
