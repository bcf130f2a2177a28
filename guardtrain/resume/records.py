"""The record of a fit that has begun and has not finished. docs/reference/formats.md describes the format."""

import contextlib
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import msgspec

from guardtrain.checkpoint import find
from guardtrain.common.file_tree import absolute, list_folder, locate, remove_file, replace_file
from guardtrain.resume.identity import COMMAND, Identity

RECORD_FORMAT = 2
_FILE_NAME = re.compile(r"guard-([0-9a-f]{8})\.fit")


class Sealed(NamedTuple):
    """A checkpoint, with its `global_step` and its seal. One without a seal is never trusted to run code."""

    path: str
    step: int = 0
    seal: str | None = None


class SlurmStart(NamedTuple):
    """One start of a batch script, as it has run one command.

    Attributes:
        job: A digest of the Slurm job, its array task and the command.
        restarts: How often Slurm had requeued the job by then.
        is_alone: Whether the script ran that command only once, so that it is known which run a requeue repeats.
    """

    job: str
    restarts: int
    is_alone: bool


@dataclass(frozen=True)
class FitRecord:
    """What a later start needs in order to resume a fit.

    Attributes:
        name: The fit's own name, which its record's file and each of its checkpoints have.
        job: The name of its job, which the user has given if it `is_named`.
        order: How many of the job's fits had begun before it.
        repeat: How many of those had started with the same values.
        identity: How it last started. None if a release that did not store that has written the record.
        start: The checkpoint that it began from, if any.
        checkpoints: The latest that it wrote, the user's included. The last has come furthest.
        log_job: The `job` in its checkpoints' state and in its log.
        config: The file in which LightningCLI has saved its config, if it has.
        run: The `guardtrain run` that it last ran under, if any.
        process: A name for the process that last ran it.
    """

    name: str
    job: str
    is_named: bool = False
    order: int = 0
    repeat: int = 0
    identity: Identity | None = None
    start: Sealed | None = None
    checkpoints: tuple[Sealed, ...] = ()
    log_job: str | None = None
    config: Sealed | None = None
    run: str | None = None
    slurm: SlurmStart | None = None
    process: str | None = None
    written: float = field(default_factory=time.time)

    @property
    def is_of_a_plain_loop(self) -> bool:
        """Tell whether the fit's checkpoints have no seals because the script loads them itself."""
        return self.identity is not None and any(saved.seal is None for saved in self.checkpoints)

    def has_command(self, digest: str | None) -> bool:
        """Tell whether the fit was started by the command with that digest."""
        return self.identity is not None and self.identity.values.get(COMMAND) == digest

    def as_plain_data(self) -> dict[str, Any]:
        return asdict(self)

    def with_paths(self, change: Callable[[str], str]) -> "FitRecord":
        """Return a copy in which `change` has been applied to the path of each checkpoint."""
        return replace(self, checkpoints=tuple(saved._replace(path=change(saved.path)) for saved in self.checkpoints))


def write(folder: str, record: FitRecord) -> None:
    """Write the record. A checkpoint in the same folder is stored by its bare name, so that the folder may move."""

    def shortened(path: str) -> str:
        return posixpath.basename(path) if posixpath.dirname(path) == absolute(folder) else path

    stored = replace(record.with_paths(shortened), written=time.time())
    replace_file(_path(folder, record.name), json.dumps({"format": RECORD_FORMAT, **stored.as_plain_data()}).encode())


def read(folder: str, name: str) -> FitRecord | None:
    """Read the record of the fit with that name. Return None if it is missing, malformed, or in an unknown format."""
    system, path = locate(_path(folder, name))
    with contextlib.suppress(FileNotFoundError, msgspec.ValidationError, ValueError, KeyError, TypeError):
        stored = json.loads(system.cat_file(path))
        if stored["name"] == name and stored["format"] == 1:
            return _from_format_1(stored, folder)
        if stored["name"] == name and stored["format"] == RECORD_FORMAT:
            return record_from(stored).with_paths(lambda path: _resolved(path, folder))
    return None


def remove(folder: str, name: str) -> None:
    remove_file(_path(folder, name))


def records_in(folder: str) -> Iterator[FitRecord]:
    """Yield each record in the folder that can be read. Another user's may not be."""
    for path in sorted(list_folder(*locate(folder))):
        named = _FILE_NAME.fullmatch(posixpath.basename(path))
        if named is None:
            continue
        with contextlib.suppress(PermissionError):
            if record := read(folder, named[1]):
                yield record


def record_from(data: Mapping[str, Any]) -> FitRecord:
    """Rebuild a record from `as_plain_data`. Raise `KeyError` or `msgspec.ValidationError` if it is malformed."""
    stored = _all_fields(FitRecord, data)
    if stored["identity"] is not None:
        stored["identity"] = _all_fields(Identity, stored["identity"])
    return msgspec.convert(stored, FitRecord)


def _all_fields(kind: type[FitRecord | Identity], data: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a class's fields out of stored data. A default must not stand in for one that is missing."""
    return {member.name: data[member.name] for member in fields(kind)}


def _from_format_1(stored: Mapping[str, Any], folder: str) -> FitRecord:
    """Migrate a record that had no job and listed no checkpoints. The fit's name becomes the job's."""
    name = stored["name"]
    folders = msgspec.convert(stored["folders"], list[str])
    hpc_folders = msgspec.convert(stored["hpc_folders"], list[str])
    start = stored["start"]
    found = find.checkpoints_of_fit(name, [folder, *folders], hpc_folders)
    return FitRecord(
        name=name,
        job=name,
        order=msgspec.convert(stored["identity"]["order"], int),
        start=None if start is None else Sealed(msgspec.convert(start, str)),
        checkpoints=tuple(Sealed(path, step) for path, step in found),
        written=msgspec.convert(stored["written"], float),
    )


def _resolved(path: str, folder: str) -> str:
    return path if posixpath.dirname(path) else posixpath.join(absolute(folder), path)


def _path(folder: str, name: str) -> str:
    return posixpath.join(folder, f"guard-{name}.fit")
