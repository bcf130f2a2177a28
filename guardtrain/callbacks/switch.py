"""What Lightning calls through its entry point, for every Trainer. Unless GUARDTRAIN is set, it loads nothing."""

import os

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")


def from_environment() -> list[object]:
    """The guard that ``GUARDTRAIN=1`` or ``GUARDTRAIN=guard.yaml`` asks for, if any."""
    value = os.environ.get("GUARDTRAIN", "").strip()
    if value.lower() in _OFF:
        return []
    from guardtrain.callbacks.added import added_callback

    return [added_callback(None if value.lower() in _ON else value)]
