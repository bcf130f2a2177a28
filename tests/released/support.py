"""Giving a test the files that a release has stored."""

import contextlib
import posixpath

import fsspec


def put_back(stored, folder):
    """Put a job's files back where it wrote them, which is on fsspec's memory file system."""
    for path in (*stored.glob("guard-*"), *stored.glob("events.*")):
        fsspec.filesystem("memory").pipe_file(f"{folder}/{path.name}", path.read_bytes())


@contextlib.contextmanager
def files_put_back(stored, folder):
    put_back(stored, folder)
    system = fsspec.filesystem("memory")
    yield system
    system.rm(posixpath.dirname(folder), recursive=True)
