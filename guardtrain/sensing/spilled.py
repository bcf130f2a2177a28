"""The count of what this process has in spill files. It outlasts a run, as the spilled objects do."""

_BY_HOLDER: dict[str, int] = {}


def add(holder: str, size: int) -> None:
    """Count the bytes of a new file, or with a negative size those of one that has gone. Any thread may call it."""
    _BY_HOLDER.setdefault(holder, 0)
    _BY_HOLDER[holder] += size  # no call comes between the read and the write, so neither does another thread


def of_holder(holder: str) -> int:
    """Return the bytes on disk that came from the holder of that name."""
    return _BY_HOLDER.get(holder, 0)


def total() -> int:
    """Return all bytes on disk."""
    return sum(_BY_HOLDER.values())
