"""The names of jobs."""

import uuid

_LONGEST = 200
_FLAG_WORDS = ("true", "false", "yes", "no", "on", "off", "none", "null")


def check_name(name: str, option: str) -> str:
    """Return the name without spaces around it.

    Raises:
        ValueError: If it is empty, cannot be shown, or was surely meant as something else.
    """
    text = name.strip()
    if not text or len(text) > _LONGEST or not text.isprintable():
        raise ValueError(f"{option}{name!r:.80} is not a job's name. Use 1 to {_LONGEST} printable characters.")
    if text.endswith(".ckpt"):
        raise ValueError(f"{option}{name!r} is not a job's name. Give a checkpoint's path to fit, as ckpt_path.")
    if text.lower() in _FLAG_WORDS:
        raise ValueError(f"{option}{name!r} reads as a flag, and not as a job's name. Use a name such as 'resnet-a'.")
    return text


def new_name() -> str:
    """Return a name that no other job or fit has."""
    return uuid.uuid4().hex[:8]
