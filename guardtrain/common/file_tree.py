"""Finding, listing and replacing the files under a folder or a URL, through symlinked folders too."""

import contextlib
import math
import os
import posixpath
from collections import deque
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from guardtrain.common.job_names import new_name


def locate(url: str) -> tuple[Any, str]:
    """Return the file system of a path or a URL, and the path within it."""
    system, path = fsspec.core.url_to_fs(url)
    # s3fs and gcsfs keep listings for good, and would miss what another process has written since.
    system.invalidate_cache()
    return system, path


def absolute(url: str) -> str:
    """Make a local path absolute, and leave a URL as it is."""
    return url if "://" in url else os.path.abspath(url)


def exists(url: str) -> bool:
    """Tell whether there is a file or a folder at a path or a URL."""
    system, path = locate(url)
    return bool(system.exists(path))


def replace_file(url: str, content: bytes) -> None:
    """Write a small file such that a kill or a full disk leaves the one that was there."""
    system, path = locate(url)
    if not is_local(system):
        system.pipe_file(path, content)  # a bucket shows an object only once it is whole
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{new_name()}"
    try:
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        remove_file(draft)


def remove_file(url: str) -> None:
    """Delete a file, if it is there."""
    system, path = locate(url)
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)


def is_local(system: Any) -> bool:
    """Tell whether a file system's paths are this machine's own. Those of a cache, such as ``filecache::``, are not."""
    return isinstance(system, LocalFileSystem)


def list_folder(system: Any, root: str) -> list[str]:
    """List the paths directly within a folder. A folder that does not exist is empty."""
    return system.ls(root, detail=False) if system.isdir(root) else []


def list_files(
    system: Any, root: str, *, depth: int | None = None, named: Callable[[str], bool] = lambda name: True
) -> dict[str, int]:
    """Return the size of each file that `named` accepts, by path. A `depth` of 1 is the folder's own files."""
    if not is_local(system):
        found = system.find(root, maxdepth=depth, detail=True).items()
        return {path: about["size"] for path, about in found if named(posixpath.basename(path))}
    if os.path.isfile(root):
        return {root: os.path.getsize(root)} if named(posixpath.basename(root)) else {}
    return _walk(root, depth or math.inf, named)


def _walk(root: str, depth: float, named: Callable[[str], bool]) -> dict[str, int]:
    """Walk a local folder and the folders that it links to.

    Each folder is entered once, and by its own path if it has one here. A link to above `root` is not followed.
    """
    sizes: dict[str, int] = {}
    top = os.path.join(os.path.realpath(root), "")
    pending = deque([(root, top, 1)])
    entered = set()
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
                elif level < depth:
                    target = os.path.join(os.path.realpath(path), "")
                    if not top.startswith(target):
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
