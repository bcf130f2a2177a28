"""Seeing each act on a file just before it happens, by Python's audit events."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from guardtrain.resume.attempt import callers, obstacles, paths
from guardtrain.resume.attempt.entries import Act, Note, Topic
from guardtrain.resume.attempt.hooks import after_import, audit_hooks_for
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.obstacles import FilesDiffer
from guardtrain.resume.attempt.recorder import FileRecorder
from guardtrain.resume.attempt.setting import Setting

_WRITING = os.O_WRONLY | os.O_RDWR
_DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_STDIN = 0


class FileWatcher:
    """Turns audit events into calls of a `FileRecorder`. It lasts as long as the process, as each audit hook does.

    Each handler takes the arguments of its event, as Python's table of audit events lists them.
    """

    def __init__(self, journal: FileJournal, recorder: FileRecorder, setting: Setting) -> None:
        self._journal = journal
        self._recorder = recorder
        self._inputs = _InputWatcher(journal, setting.inputs)
        self._setting = setting

    def install(self) -> None:
        """Watch this process's files and inputs from now on."""
        self._inputs.watch_stdin()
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
        for hook in audit_hooks_for(guarded):
            sys.addaudithook(hook)
        after_import("torch.serialization", _announce_saves)
        if self._journal.summary().is_replaying:
            # A partial, since Python 3.10's pathlib would turn a function into a method.
            os.mkdir = functools.partial(self._repeat_mkdir, os.mkdir)

    def _handle(self, handler: Callable[..., Any], arguments: tuple[Any, ...] = ()) -> Any:
        """Call a handler. Raise `FilesDiffer` if the act must not happen, and keep other faults from the script."""
        is_shutting_down = sys.meta_path is None
        if is_shutting_down or self._journal.is_held:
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
        is_repeat = self._handle(lambda: self._recorder.has_folder(paths.of_entry(path, dir_fd)))
        if not is_repeat:
            usual(path, mode, dir_fd=dir_fd)

    def _open(self, given: Any, mode: str | None, flags: int) -> None:
        if not flags & _WRITING:
            self._read(given)
        elif not isinstance(given, int):
            self._recorder.record(paths.of_content(given), _act_of(flags), is_exclusive=bool(flags & os.O_EXCL))

    def _read(self, given: Any) -> None:
        if isinstance(given, int) or os.fsdecode(given).startswith(_DESCRIPTOR_PATHS):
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
        path = _writable_database(os.fsdecode(database))
        if path is not None:
            self._recorder.record_database(paths.of_content(path))


class _InputWatcher:
    """Notes when the process reads a pipe or a terminal that `guardtrain run` was given, and cannot give again.

    Args:
        ids: The `paths.file_id` of each such input.
    """

    def __init__(self, journal: FileJournal, ids: tuple[str, ...]) -> None:
        self._journal = journal
        self._unread = set(ids)

    def watch_stdin(self) -> None:
        """Wrap the methods of the raw file under `sys.stdin`, since reading raises no audit event."""
        with contextlib.suppress(OSError, AttributeError):
            if paths.file_id(_STDIN) in self._unread:
                raw: Any = sys.stdin.buffer.raw  # type: ignore[union-attr]
                for name in ("read", "readall", "readinto"):
                    setattr(raw, name, self._noting(getattr(raw, name)))

    def note_read(self, file: int | str) -> None:
        """Note an obstacle to a restart, if this descriptor or path leads to one of the inputs."""
        with contextlib.suppress(OSError):
            if self._unread and paths.file_id(file) in self._unread:
                self._unread.clear()
                self._journal.append(Note(Topic.INPUT, obstacles.used_up_input(callers.script_line())))

    def note_prompt(self, prompt: object) -> None:
        """Note a call of `input`, which reads a terminal past `sys.stdin`."""
        if os.isatty(_STDIN):
            self.note_read(_STDIN)

    def _noting(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def noting_read(*arguments: Any) -> Any:
            got = read(*arguments)
            if got:
                self.note_read(_STDIN)
            return got

        return noting_read


def _writable_database(name: str) -> str | None:
    """Return the path in a SQLite database's name or URI, or None if it is in memory or is only read."""
    if name.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        uri = urlsplit(name)
        if "mode=memory" in uri.query or "mode=ro" in uri.query:
            return None
        name = unquote(uri.path)
    return None if name in ("", ":memory:") else name


def _act_of(flags: int) -> Act:
    """Tell what opening a file for writing with these flags may do to it."""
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
