"""The digests of the user's source files, which show whether a job was edited between two starts."""

import contextlib
import hashlib
import os
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from guardtrain.common.user_code import is_user_file, possible_user_modules

_EDITED_SINCE_IMPORT = "edited since it was imported"
_CACHE_HEADER = struct.Struct("<4xIII")  # a .pyc file's flags, and its source's time and size


def imported_files(known: Mapping[str, str]) -> dict[str, str]:
    """Add the user's modules that have been imported since `known` was taken."""
    digests = dict(known)
    home = _scripts_folder()
    for _, module in possible_user_modules():
        names = _names_in(module)
        path = names.get("__file__")
        if type(path) is not str or not is_user_file(path):
            continue
        name = _relative(os.path.abspath(path), home)
        digest = None if name in digests else file_digest(path)
        if digest is not None:
            is_stale = _was_edited_since_import(path, names.get("__cached__"))
            digests[name] = _EDITED_SINCE_IMPORT if is_stale else digest
    return digests


def edited(digests: Mapping[str, str]) -> list[str]:
    """List the files that now have other content. One that has gone was a temporary, or else its importer changed."""
    home = _scripts_folder()
    return [name for name, digest in digests.items() if file_digest(os.path.join(home, name)) not in (digest, None)]


def by_absolute_path(digests: Mapping[str, str]) -> dict[str, str]:
    """Return the digests as a process with another script can check them."""
    home = _scripts_folder()
    return {os.path.join(home, name): digest for name, digest in digests.items()}


def file_digest(path: str) -> str | None:
    """Digest a file's content, or return None if it cannot be read."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except OSError:
        return None


def _names_in(module: object) -> dict[str, Any]:
    """Read a module's names without running its code, as that of a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _scripts_folder() -> str:
    script = _names_in(sys.modules.get("__main__")).get("__file__")
    if type(script) is str and is_user_file(script):
        return os.path.dirname(os.path.abspath(script))
    return os.getcwd()


def _relative(path: str, home: str) -> str:
    """Name a file so that it is found again if the whole project has moved."""
    return os.path.relpath(path, home) if Path(path).is_relative_to(home) else path


def _was_edited_since_import(path: str, cache: object) -> bool:
    """Compare the file with what Python noted of it in its cache. A script may load data for long before its fit."""
    with contextlib.suppress(OSError, TypeError, struct.error):
        file = os.stat(path)
        if file.st_mtime > psutil.Process().create_time():
            flags, modified, size = _CACHE_HEADER.unpack_from(Path(cache).read_bytes())  # type: ignore[arg-type]
            return not flags and (modified, size) != (int(file.st_mtime), file.st_size)
    return False
