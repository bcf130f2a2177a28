"""The errors of the command, each of which is shown as one line."""

_LONGEST_GIST = 300  # characters of another exception's message


class CommandError(Exception):
    """A fault that the user can mend. The command shows its message, and no traceback."""


def describe(error: BaseException) -> str:
    """Return the type of an exception and the first paragraph of its message, on one line."""
    error = getattr(error, "inner_exception", error)  # dynamo wraps the backend's own, and adds a page of advice
    if isinstance(error, CommandError):
        return str(error)
    first_paragraph = str(error).strip().partition("\n\n")[0]
    gist = " ".join(first_paragraph.split())
    if not gist:
        return type(error).__name__
    if len(gist) > _LONGEST_GIST:
        gist = gist[: _LONGEST_GIST - 3] + "..."
    return f"{type(error).__name__}: {gist}"
