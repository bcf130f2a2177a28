"""The error of this package."""


class FilesDiffer(RuntimeError):
    """The script's files cannot be made what an uninterrupted run would have."""
