"""Which paths the journal follows, and under what names."""

import os
import re
from typing import Any

JOURNAL_NAME = "guard-{}.start"
_JOURNAL = r"/\.?guard-[0-9a-f]{8}\.start(/|$)"
_GUARDS = re.compile(r"/guard-(step=\d+-[0-9a-f]{8}|[0-9a-f]{8,12}[.-])")
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
_CACHES_AT_HOME = ("~/.cache", "~/.config", "~/.triton", "~/.nv")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def left_out(root: str) -> re.Pattern[str]:
    """Return what finds a path that is no file of the script's, given the run's temporary folder."""
    caches = [*map(os.path.expanduser, _CACHES_AT_HOME), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    # A job may run within a cache, and its files there are its own.
    others = [cache for cache in map(os.path.realpath, caches) if not is_within(os.getcwd(), cache)]
    folders = "|".join(map(re.escape, [*_SYSTEM_FOLDERS, os.path.realpath(root), *others]))
    return re.compile(rf"^({folders})(/|$)|/__pycache__(/|$)|/torchinductor_|{_JOURNAL}")


def is_guards(path: str) -> bool:
    """Tell whether it is one of the guard's checkpoints, records or claims, or a part of one."""
    return _GUARDS.search(path) is not None


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def of_content(given: Any) -> str:
    """Name the file that opening the path, or using the descriptor, leads to."""
    return os.path.realpath(f"/proc/self/fd/{given}" if isinstance(given, int) else os.fsdecode(given))


def of_entry(given: Any, folder_descriptor: int | None = None) -> str:
    """Name the entry in its folder, which may be a symlink."""
    path = os.fsdecode(given).rstrip("/") or "/"
    if folder_descriptor is not None and folder_descriptor >= 0:
        path = os.path.join(f"/proc/self/fd/{folder_descriptor}", path)
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def shown(path: str) -> str:
    """Shorten it for a message."""
    return os.path.relpath(path) if is_within(path, os.getcwd()) else path
