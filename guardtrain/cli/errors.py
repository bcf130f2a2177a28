"""Errors as one line each."""

_LONGEST = 300


class CommandError(Exception):
    """A fault that the user can mend. The command shows its message, and no traceback."""


def describe(error: BaseException) -> str:
    """The gist of an exception. Dynamo's wrap the backend's own, and add a page of advice."""
    error = getattr(error, "inner_exception", error)
    if isinstance(error, CommandError):
        return str(error)
    gist = " ".join(str(error).strip().partition("\n\n")[0].split())
    gist = gist if len(gist) <= _LONGEST else gist[: _LONGEST - 3] + "..."
    return f"{type(error).__name__}: {gist}" if gist else type(error).__name__
