"""Which paths the file journal follows, and under what names."""

import os
import re
from typing import Any

JOURNAL_NAME = "guard-{}.start"  # the journal's folder, with the name of the run that began it
_JOURNAL = r"/\.?guard-[0-9a-f]{8}\.start(/|$)"
_GUARDS = re.compile(r"/guard-(step=\d+-[0-9a-f]{8}|[0-9a-f]{8,12}[.-])")
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
_CACHES_AT_HOME = ("~/.cache", "~/.config", "~/.triton", "~/.nv")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def left_out(root: str) -> re.Pattern[str]:
    """Return a pattern for the paths that are no files of the script's. `root` is the run's temporary folder."""
    caches = [os.path.expanduser(cache) for cache in _CACHES_AT_HOME]
    caches += [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    # A job may run within a cache, and its files there are its own.
    others = [cache for cache in map(os.path.realpath, caches) if not is_within(os.getcwd(), cache)]
    folders = "|".join(map(re.escape, [*_SYSTEM_FOLDERS, os.path.realpath(root), *others]))
    return re.compile(rf"^({folders})(/|$)|/__pycache__(/|$)|/torchinductor_|{_JOURNAL}")


def is_event_file(path: str) -> bool:
    """Tell whether TensorBoard would read the file."""
    return "tfevents" in os.path.basename(path)


def is_guards(path: str) -> bool:
    """Tell whether the path is one of the guard's checkpoints, records or claims, or lies within one."""
    return _GUARDS.search(path) is not None


def is_within(path: str, folder: str) -> bool:
    """Tell whether the path is that folder, or lies within it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def of_content(given: Any) -> str:
    """Name the file that opening the path, or using the descriptor, leads to."""
    if isinstance(given, int):
        return os.path.realpath(f"/proc/self/fd/{given}")
    return os.path.realpath(os.fsdecode(given))


def of_entry(given: Any, folder_descriptor: int | None = None) -> str:
    """Name the entry that the path has in its folder. If that is a symlink, it is not followed."""
    path = os.fsdecode(given).rstrip("/") or "/"
    if folder_descriptor is not None and folder_descriptor >= 0:
        path = os.path.join(f"/proc/self/fd/{folder_descriptor}", path)
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def file_id(file: int | str) -> str:
    """Name the file behind a descriptor or a path, such that a pipe has one name in all processes."""
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


def shown(path: str) -> str:
    """Shorten a path for a message."""
    return os.path.relpath(path) if is_within(path, os.getcwd()) else path
