"""Checking a `dirpath`, which needs no torch."""

import os


def check_dirpath(dirpath: object) -> str | None:
    """Return the folder as an absolute path, or as a URL with no slash at its end.

    Raises:
        ValueError: If it is no path, is a file, or is a URL that fsspec cannot open.
    """
    if dirpath is None:
        return None
    path = os.fspath(dirpath) if isinstance(dirpath, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ValueError(f"dirpath={dirpath!r} is not a path. Use a folder, an fsspec URL, or None.")
    if "://" in path:
        import fsspec

        protocol = path.partition("://")[0].rpartition("::")[2]  # The last of a chain, such as filecache::s3.
        try:
            fsspec.get_filesystem_class(protocol)
        except (ValueError, ImportError) as error:
            raise ValueError(f"dirpath={dirpath!r} cannot be opened: {error}. Use a folder, or a known URL.") from None
        return path.rstrip("/")
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isfile(path):
        raise ValueError(f"dirpath={dirpath!r} is a file. Use a folder.")
    return path
