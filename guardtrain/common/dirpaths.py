"""Checking a `dirpath`, which needs no torch."""

import os


def check_dirpath(dirpath: object) -> str | None:
    if dirpath is None:
        return None
    path = os.fspath(dirpath) if isinstance(dirpath, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ValueError(f"dirpath={dirpath!r} is not a path. Use a folder, an fsspec URL, or None.")
    if "://" in path:
        import fsspec

        try:
            fsspec.get_filesystem_class(path.partition("://")[0].rpartition("::")[2])
        except (ValueError, ImportError) as error:
            raise ValueError(f"dirpath={dirpath!r} cannot be opened: {error}. Use a folder, or a known URL.") from None
        return path.rstrip("/")
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isfile(path):
        raise ValueError(f"dirpath={dirpath!r} is a file. Use a folder.")
    return path
