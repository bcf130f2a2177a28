"""The records by which a fit finds its own interrupted self in a folder that others may share."""

import contextlib
import json
import os
import posixpath
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields

import fsspec
import psutil

from guardtrain.checkpoint import find
from guardtrain.file_tree import is_local, list_folder

RECORD_FORMAT = 1
_NAME = re.compile(r"guard-([0-9a-f]{8})\.fit")


@dataclass(frozen=True)
class Identity:
    """What is the same when a fit is started again, and tells it from other folds and trials. Text is a digest.

    Attributes:
        order: Its place among its process's fits that have the same `command`, `model` and `settings`.
        seed, data: None if not known.
        head, samples: The first few of its datasets' samples, and how many those have.
    """

    command: str
    model: str
    settings: str
    order: int
    seed: int | None
    data: str | None
    head: str | None
    samples: int | None

    def differences(self, other: "Identity", *, is_restart: bool) -> list[str]:
        """The names of those that make `other` another fit."""
        names = [name for name in ("command", "model", "settings", "order") if vars(self)[name] != vars(other)[name]]
        if self.seed != other.seed:  # the first fit of a restart is the same, so the script has drawn it by chance
            return names if is_restart and self.order == 0 else [*names, "seed"]
        # Folds differ by a sample at most. More, in a script's first fit, is a dataset that has grown.
        has_grown = self.order == 0 and self.head == other.head and abs((self.samples or 0) - (other.samples or 0)) > 1
        is_other_data = bool(self.data and other.data) and self.data != other.data and not has_grown
        return [*names, "data"] if is_other_data else names


def _this_process() -> list[object]:
    return [socket.gethostname(), os.getpid(), psutil.Process().create_time()]


@dataclass(frozen=True)
class FitRecord:
    """A fit that has begun, and has not finished. docs/reference/formats.md describes the format.

    Attributes:
        name: Each of its checkpoints has it.
        start: The checkpoint that it began from, if any.
        run: The name of the `guardtrain run` that it last ran under, if any.
        process: The last that ran it: its host, its id, and when it began.
    """

    identity: Identity
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    start: str | None = None
    folders: Sequence[str] = ()
    hpc_folders: Sequence[str] = ()
    run: str | None = None
    process: Sequence[object] = field(default_factory=_this_process)
    written: float = field(default_factory=time.time)

    @property
    def is_of_this_process(self) -> bool:
        return list(self.process) == _this_process()

    @property
    def is_running_elsewhere(self) -> bool:
        """Only a process on this machine can be seen."""
        host, pid, began = self.process
        if host != socket.gethostname() or pid == os.getpid() or not isinstance(pid, int):
            return False
        try:
            process = psutil.Process(pid)
            return process.create_time() == began and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def latest(self, folder: str) -> str | None:
        """Its complete checkpoint that has come furthest."""
        own = find.latest_of_fit(self.name, [folder, *self.folders], self.hpc_folders)
        return own or (self.start if self.start and find.step_of(self.start) is not None else None)


def write(folder: str, record: FitRecord) -> None:
    system, path = fsspec.core.url_to_fs(_path(folder, record.name))
    system.makedirs(posixpath.dirname(path), exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex[:8]}"  # a kill or a full disk must not cost the record that is there
    try:
        system.pipe_file(draft, json.dumps({"format": RECORD_FORMAT, **asdict(record)}).encode())
        (os.replace if is_local(system) else system.mv)(draft, path)
    finally:
        with contextlib.suppress(OSError):
            system.rm_file(draft)


def remove(folder: str, name: str) -> None:
    system, path = fsspec.core.url_to_fs(_path(folder, name))
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)


def interrupted(folder: str) -> list[FitRecord]:
    """Newest first."""
    return sorted((each for each in records(folder) if not each.is_running_elsewhere), key=lambda each: -each.written)


def records(folder: str) -> Iterator[FitRecord]:
    """One that is malformed, or in an unknown format, is passed over."""
    system, root = fsspec.core.url_to_fs(folder)
    for path in list_folder(system, root):
        if named := _NAME.fullmatch(posixpath.basename(path)):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                record = record_from(stored := json.loads(system.cat_file(path)))
                if stored["format"] == RECORD_FORMAT and record.name == named[1] and _is_valid(record):
                    yield record


def record_from(data: Mapping[str, object]) -> FitRecord:
    known = {each.name: data[each.name] for each in fields(FitRecord)}
    return FitRecord(**{**known, "identity": Identity(**known["identity"])})  # type: ignore[arg-type]


def _is_valid(record: FitRecord) -> bool:
    paths = (*record.folders, *record.hpc_folders, record.start or "")
    is_typed = all(isinstance(each, str) for each in paths) and isinstance(record.identity.samples, int | None)
    return is_typed and len(record.process) == len(_this_process()) and isinstance(record.written, float)


def _path(folder: str, name: str) -> str:
    return posixpath.join(folder, f"guard-{name}.fit")
