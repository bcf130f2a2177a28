"""The count of what this process has in spill files. It outlasts a run, as the spilled objects do."""

from collections import Counter, deque

# A holder's name, and the size of a file that has come or, if negative, gone. Any thread may append to it, from C too.
CHANGES: deque[tuple[str, int]] = deque()

RESTORED = "what a resume has restored"  # in place of a holder's name

_BY_HOLDER: Counter[str] = Counter()


def of_holder(holder: str) -> int:
    """Return the bytes on disk that came from the holder of that name."""
    _take_in_changes()
    return _BY_HOLDER[holder]


def total() -> int:
    """Return all bytes on disk."""
    if CHANGES:
        _take_in_changes()
    return sum(_BY_HOLDER.values())


def _take_in_changes() -> None:
    while CHANGES:
        holder, size = CHANGES.popleft()
        _BY_HOLDER[holder] += size
