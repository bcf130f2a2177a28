"""What Lightning calls through its entry point, for every Trainer. Unless GUARDTRAIN is set, it loads nothing."""

import os

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")


def from_environment() -> list[object]:
    """The guard that ``GUARDTRAIN=1`` or ``GUARDTRAIN=guard.yaml`` asks for, if any."""
    if os.environ.get("GUARDTRAIN", "").strip().lower() in _OFF:
        return []
    from guardtrain.autoload.added import added_callback

    return [added_callback(named_file())]


def named_file() -> str | None:
    value = os.environ.get("GUARDTRAIN", "").strip()
    return None if value.lower() in (*_OFF, *_ON) else value
