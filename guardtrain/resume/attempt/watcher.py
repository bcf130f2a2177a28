"""Seeing each act on a file just before it happens, by Python's audit events."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from guardtrain.resume.attempt import audit, obstacles, paths
from guardtrain.resume.attempt.entries import Act, Note, Topic
from guardtrain.resume.attempt.errors import FilesDiffer
from guardtrain.resume.attempt.imports import after_import
from guardtrain.resume.attempt.inputs import DESCRIPTOR_PATHS, Inputs
from guardtrain.resume.attempt.journal import Journal
from guardtrain.resume.attempt.recorder import Recorder
from guardtrain.resume.attempt.setting import Setting

_WRITING = os.O_WRONLY | os.O_RDWR


class Watcher:
    """Turns events into calls of a `Recorder`. An audit hook cannot be removed, so it lasts as long as the process."""

    def __init__(self, journal: Journal, recorder: Recorder, inputs: Inputs, setting: Setting) -> None:
        self._journal = journal
        self._recorder = recorder
        self._inputs = inputs
        self._setting = setting

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.truncate": self._truncate,
            "os.remove": self._remove,
            "os.rename": self._rename,
            "os.link": self._hard_link,
            "os.symlink": self._symlink,
            "os.mkdir": self._make_folder,
            "os.rmdir": self._remove_folder,
            "shutil.rmtree": self._remove_tree,
            "sqlite3.connect": self._connect,
            "builtins.input": self._inputs.note_prompt,
        }
        guarded = {event: functools.partial(self._handle, handler) for event, handler in handlers.items()}
        for hook in audit.hooks_for(guarded):
            sys.addaudithook(hook)
        after_import("torch.serialization", _announce_saves)
        if self._journal.summary().is_replaying:
            # A partial, since Python 3.10's pathlib would turn a function into a method.
            os.mkdir = functools.partial(self._repeat_mkdir, os.mkdir)

    def _handle(self, handler: Callable[..., Any], arguments: tuple[Any, ...] = ()) -> Any:
        """Raise `FilesDiffer` if the act must not happen. No other fault of the guard's reaches the script."""
        if sys.meta_path is None or self._journal.is_held:
            return None
        try:
            return handler(*arguments)
        except FilesDiffer as refusal:
            self._journal.append(Note(Topic.REFUSAL, str(refusal)))
            raise
        except (TypeError, ValueError):
            return None  # It is no path, as the act itself is about to say.
        except OSError as error:
            self._setting.report_fault(obstacles.cannot_keep_track(error))
            return None

    def _repeat_mkdir(self, usual: Callable[..., None], path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        """Stand in for `os.mkdir`, since an audit hook cannot keep that from failing on a folder that exists."""
        if not self._handle(lambda: self._recorder.has_folder(paths.of_entry(path, dir_fd))):
            usual(path, mode, dir_fd=dir_fd)

    def _open(self, given: Any, mode: str | None, flags: int) -> None:
        if not flags & _WRITING:
            self._read(given)
        elif not isinstance(given, int):
            self._recorder.record(paths.of_content(given), _act_of(flags), is_exclusive=bool(flags & os.O_EXCL))

    def _read(self, given: Any) -> None:
        if isinstance(given, int) or os.fsdecode(given).startswith(DESCRIPTOR_PATHS):
            self._inputs.note_read(given)
        elif self._recorder.outdated:
            self._recorder.check_read(paths.of_content(given))

    def _truncate(self, given: Any, length: int) -> None:
        self._recorder.record(paths.of_content(given), Act.REWRITE)

    def _remove(self, given: Any, folder: int) -> None:
        path = paths.of_entry(given, folder)
        if os.path.islink(path) and os.path.isfile(path):
            self._recorder.give_way(path)
        if os.path.lexists(path):
            self._recorder.record(path, Act.REMOVE)

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._recorder.record_move(paths.of_entry(source, source_folder), paths.of_entry(target, target_folder))

    def _hard_link(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._symlink(source, target, target_folder)

    def _symlink(self, source: Any, target: Any, folder: int) -> None:
        self._recorder.record(paths.of_entry(target, folder), Act.REWRITE, is_exclusive=True)

    def _make_folder(self, given: Any, mode: int, folder: int) -> None:
        path = paths.of_entry(given, folder)
        if not os.path.lexists(path) and os.path.isdir(os.path.dirname(path)):
            self._recorder.record(path, Act.MAKE_FOLDER)

    def _remove_folder(self, given: Any, folder: int) -> None:
        path = paths.of_entry(given, folder)
        if os.path.islink(path):
            self._recorder.give_way(path)
        self._recorder.record(path, Act.REMOVE_FOLDER)

    def _remove_tree(self, given: Any, folder: int | None = None) -> None:
        self._recorder.give_way(paths.of_entry(given, folder))

    def _connect(self, database: Any) -> None:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            parts = urlsplit(name)
            name = "" if "mode=memory" in parts.query or "mode=ro" in parts.query else unquote(parts.path)
        if name not in ("", ":memory:"):
            self._recorder.record_database(paths.of_content(name))


def _act_of(flags: int) -> Act:
    if flags & os.O_TRUNC:
        return Act.REWRITE
    return Act.APPEND if flags & os.O_APPEND else Act.EDIT


def _announce_saves(serialization: Any) -> None:
    """Raise the audit event that `torch.save` lacks, since it opens its file in C++."""
    usual = serialization._open_zipfile_writer

    @functools.wraps(usual)
    def open_writer(file: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            sys.audit("open", file, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return usual(file, *arguments, **options)

    serialization._open_zipfile_writer = open_writer
