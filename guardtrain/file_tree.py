"""Listing the files under a folder or a URL, through symlinked folders too."""

import math
import os
import posixpath
from collections import deque
from collections.abc import Callable
from typing import Any

from fsspec.implementations.local import LocalFileSystem


def is_local(system: Any) -> bool:
    """Whether its paths are this machine's own. Those of a cache, such as ``filecache::``, are not."""
    return isinstance(system, LocalFileSystem)


def list_folder(system: Any, root: str) -> list[str]:
    """The paths directly within it. One that does not exist is empty."""
    return system.ls(root, detail=False) if system.isdir(root) else []


def list_files(
    system: Any, root: str, *, depth: int | None = None, named: Callable[[str], bool] = lambda name: True
) -> dict[str, int]:
    """The size of each file whose name passes, by path. A `depth` of 1 is the folder's own files."""
    if not is_local(system):
        found = system.find(root, maxdepth=depth, detail=True).items()
        return {path: about["size"] for path, about in found if named(posixpath.basename(path))}
    if os.path.isfile(root):
        return {root: os.path.getsize(root)} if named(posixpath.basename(root)) else {}
    return _walk(root, depth or math.inf, named)


def _walk(root: str, depth: float, named: Callable[[str], bool]) -> dict[str, int]:
    """Each folder is entered once, and by its own path if it has one here. A link to above `root` is not followed."""
    sizes: dict[str, int] = {}
    top = os.path.join(os.path.realpath(root), "")
    pending, entered = deque([(root, top, 1)]), set()
    while pending:
        folder, real, level = pending.popleft()
        if real in entered:
            continue
        entered.add(real)
        for entry in _entries(folder):
            path = posixpath.join(folder, entry.name)
            try:
                if not entry.is_dir():
                    if named(entry.name) and entry.is_file():
                        sizes[path] = entry.stat().st_size
                elif level < depth and not entry.is_symlink():
                    pending.appendleft((path, os.path.join(real, entry.name, ""), level + 1))
                elif level < depth and not top.startswith(target := os.path.join(os.path.realpath(path), "")):
                    pending.append((path, target, level + 1))
            except OSError:
                continue  # it has been deleted since, or is a loop of links
    return sizes


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
