"""Resuming the runs of the loggers that write to a folder: `CSVLogger` and `TensorBoardLogger`."""

import atexit
import base64
import contextlib
import csv
import filecmp
import gzip
import io
import os
import posixpath
import shutil
import socket
from abc import abstractmethod
from pathlib import Path
from typing import Any

from guardtrain.common.file_tree import absolute, exists, is_local, list_files, locate, remove_file
from guardtrain.common.job_names import new_name
from guardtrain.resume.attempt import current
from guardtrain.resume.job import Job
from guardtrain.resume.loggers import private_names
from guardtrain.resume.loggers.base import LoggerRun, LoggingRank, State
from guardtrain.resume.loggers.private_names import Address

_METRICS = "metrics.csv"
_LINK_END = "/."  # ends the target of the guard's links, and tells them from the user's

_displaced_rows: dict[str, str] = {}  # by path, what a metrics.csv held before this process deleted or shortened it


class _FolderRun(LoggerRun):
    """A run that is a folder of files."""

    _second: str | None = None  # the folder that the logger has left, if that is to go

    def __init__(self, logger: Any, job: Job, rank: LoggingRank) -> None:
        super().__init__(logger, job, rank)
        # A script that skips a finished fit opens that fit's folder for the next, and it must outlast the move.
        self._is_an_earlier_run = self._writes and current.is_made_again(self._log_dir)

    def state(self) -> State:
        address = private_names.address_of(self._logger)
        home = absolute(self._job.folder)
        state = {**address, "root": _unless_secret(address["root"]), "home": _unless_secret(home), "start": self._start}
        if self._writes:
            state.update(self._written())
        return state

    def resume(self, earlier: State, *, is_latest: bool) -> None:
        second = self.folder()
        address = Address(root=self._root_of(earlier), name=earlier["name"], version=earlier["version"])
        private_names.set_address(self._logger, address)
        if not self._writes:
            return
        system, path = locate(self._log_dir)
        system.makedirs(path, exist_ok=True)
        self._go_back_to(earlier, is_latest=is_latest)
        is_spare = self._repeats(earlier) and not self._is_an_earlier_run
        if second and is_spare and os.path.realpath(second) != os.path.realpath(self._log_dir):
            self._second = second
            for name in ("hparams.yaml", "guard_metrics.csv", "guard_events.csv", *self._own_files(second)):
                remove_file(posixpath.join(second, name))
        self._start = earlier["start"]

    def tidy(self) -> None:
        if self._second is not None and "://" not in self._second:
            _remove_stale_links(self._second, self._log_dir)
            _link_until_exit(self._second, self._log_dir)

    def folder(self) -> str | None:
        has_version = private_names.address_of(self._logger)["version"] is not None
        return self._log_dir if has_version else None

    @property
    def _log_dir(self) -> str:
        return absolute(os.path.expanduser(self._logger.log_dir))

    def _root_of(self, earlier: State) -> str:
        """Find the earlier root. If the job's folder has been moved or copied, its logs may have come along."""
        own = private_names.address_of(self._logger)["root"]
        root: str = earlier["root"] or own
        if root.rpartition("://")[0] != own.rpartition("://")[0]:
            return own
        home = earlier["home"]
        if home is None or "://" in root + home or home in map(absolute, self._job.folders):
            return root
        moved = os.path.abspath(os.path.join(self._job.folder, os.path.relpath(root, home)))
        return moved if os.path.isdir(moved) else root

    @abstractmethod
    def _written(self) -> State:
        """Flush the logger's files, and describe them."""

    @abstractmethod
    def _go_back_to(self, earlier: State, *, is_latest: bool) -> None:
        """Make the files what they were, and have the logger's writer add to them."""

    @abstractmethod
    def _own_files(self, folder: str) -> list[str]:
        """Name the files in which this process has logged rows."""


class CsvRun(_FolderRun):
    """A CSVLogger's run. Its rows are in the state, since with a fixed version it may delete them before any hook."""

    def __init__(self, logger: Any, job: Job, rank: LoggingRank) -> None:
        super().__init__(logger, job, rank)
        self._displaced = _displaced_rows.pop(self._path, None) if self._writes else None

    @staticmethod
    def before_opening(logger: Any) -> None:
        if private_names.address_of(logger)["version"] is None or private_names.experiment_of(logger):
            return
        path = posixpath.join(absolute(os.path.expanduser(logger.log_dir)), _METRICS)
        if rows := _packed(path):
            _displaced_rows[path] = rows

    def give_up(self) -> None:
        if self._displaced is not None and self._extent() == self._start:
            _unpack(self._displaced, self._path)

    @property
    def _path(self) -> str:
        return posixpath.join(self._log_dir, _METRICS)

    def _extent(self) -> int:
        if not exists(self._path):
            return 0
        system, path = locate(self._path)
        with system.open(path, "rb") as file:
            return sum(1 for _ in file)

    def _written(self) -> State:
        self._logger.save()
        self._displaced = None
        return {"rows": _packed(self._path)}

    def _go_back_to(self, earlier: State, *, is_latest: bool) -> None:
        displaced = self._displaced
        self._displaced = None
        if not is_latest and (rows := displaced or _packed(self._path)):
            _displaced_rows[self._path] = rows
            # A later fit undoes what the script logs next, as in a test, and then the earlier attempt's rows are due.
            current.before_shortening_log(self._path)
        columns: list[str] = []
        if earlier["rows"] is None:
            remove_file(self._path)
        else:
            _unpack(earlier["rows"], self._path)
            system, path = locate(self._path)
            with system.open(path, "r", newline="") as file:
                columns = next(csv.reader(file), [])
        private_names.move_csv_writer(self._logger.experiment, self._path, columns)

    def _own_files(self, folder: str) -> list[str]:
        return [_METRICS]


class TensorBoardRun(_FolderRun):
    """A TensorBoardLogger's run, whose event files are cut back to their sizes at the checkpoint.

    The guard's own files stay whole, since they tell how each attempt ended.

    Other jobs may log to the same folder. This job's files are known by the process in their names, or by the suffix
    that each resumed attempt gives to them.
    """

    def __init__(self, logger: Any, job: Job, rank: LoggingRank) -> None:
        super().__init__(logger, job, rank)
        self._suffix = f".{new_name()}"

    def flush(self) -> None:
        if self._writes:
            self._logger.experiment.flush()

    def _extent(self) -> int:
        return len(_event_files(self._log_dir))

    def _written(self) -> State:
        self.flush()
        sizes = _event_files(self._log_dir)
        return {"sizes": sizes, "process": _process_mark(), "suffix": self._suffix}

    def _go_back_to(self, earlier: State, *, is_latest: bool) -> None:
        self._suffix = earlier["suffix"]
        private_names.move_summary_writer(self._logger.experiment, self._log_dir, self._suffix)
        if not is_latest:
            return
        marks = (earlier["process"], _process_mark(), self._suffix)
        for name, size in _event_files(self._log_dir).items():
            kept = earlier["sizes"].get(name, 0)
            if size > kept and not _is_guards(name) and any(mark in name for mark in marks):
                _cut(posixpath.join(self._log_dir, name), kept)

    def _own_files(self, folder: str) -> list[str]:
        return [name for name in _event_files(folder) if _process_mark() in name]


def _unless_secret(place: str) -> str | None:
    """Return the path, or None for a URL that may hold a password or a token."""
    return None if "://" in place and ("@" in place or "?" in place) else place


def _packed(url: str) -> str | None:
    """Return the file's content as compressed text, or None if there is no such file."""
    system, path = locate(url)
    if not system.isfile(path):
        return None
    packed = io.BytesIO()
    with system.open(path, "rb") as file, gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as packer:
        shutil.copyfileobj(file, packer)
    return base64.b64encode(packed.getbuffer()).decode()


def _unpack(packed: str, url: str) -> None:
    system, path = locate(url)
    with gzip.open(io.BytesIO(base64.b64decode(packed))) as content, system.open(path, "wb") as file:
        shutil.copyfileobj(content, file)


def _event_files(folder: str) -> dict[str, int]:
    """Return the size of each event file, by its path within the folder. `add_scalars` makes folders in it."""
    system, root = locate(folder)
    sizes = list_files(system, root, named=lambda name: "tfevents" in name)
    return {posixpath.relpath(path, root): size for path, size in sizes.items()}


def _process_mark() -> str:
    """Return the part of an event file's name which says that this process has written it."""
    return f".{socket.gethostname()}.{os.getpid()}."


def _is_guards(name: str) -> bool:
    return ".guardtrain." in posixpath.basename(name)


def _cut(url: str, size: int) -> None:
    system, path = locate(url)
    if size == 0:
        remove_file(url)
    elif is_local(system):
        os.truncate(path, size)
    else:
        system.pipe_file(path, system.cat_file(path, 0, size))


def _link_until_exit(second: str, first: str) -> None:
    """Replace a folder that has nothing of its own with a link, since the script may have noted its path."""
    is_needed = any(Path(place).is_relative_to(second) for place in (first, os.getcwd()))
    if is_needed or os.path.islink(second):
        return
    files = (path for path in Path(second).rglob("*") if not path.is_dir())
    if not all(_is_copy(path, first / path.relative_to(second)) for path in files):
        return
    shutil.rmtree(second)
    with contextlib.suppress(OSError):  # some file systems have no links
        os.symlink(first + _LINK_END, second)
        atexit.register(_remove_link, second)


def _is_copy(path: Path, original: Path) -> bool:
    """Tell whether a file equals the original. An empty one does not, since the script may be about to write to it."""
    return original.is_file() and original.stat().st_size > 0 and filecmp.cmp(path, original, shallow=False)


def _remove_stale_links(second: str, first: str) -> None:
    """Remove the links to the first folder that killed attempts have left."""
    for path in Path(second).parent.iterdir():
        if path != Path(second) and path.is_symlink() and os.readlink(path) == first + _LINK_END:
            path.unlink()


def _remove_link(link: str) -> None:
    """Remove a link of the guard's, with the folders that hold nothing else, such as one that was named by the time."""
    with contextlib.suppress(OSError):
        if os.readlink(link).endswith(_LINK_END):
            os.unlink(link)
            os.removedirs(os.path.dirname(link))
