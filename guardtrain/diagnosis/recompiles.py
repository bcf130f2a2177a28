"""Dynamo's reason for a storm of recompiles, in plain words."""

import re

from guardtrain import torch_internals as internals

_READINGS = (
    (
        r"tensor '(.+?)' (?:size|stride|rank) mismatch",
        "the shape of {} keeps changing",
        "pad to a few fixed shapes, or compile with dynamic=True",
    ),
    (
        r"tensor '(.+?)' (?:dtype|requires_grad|dispatch key set) mismatch",
        "the dtype or grad mode of {} keeps changing",
        "keep it the same on every call",
    ),
    (
        r"___check_(?:type|obj)_id\((.+?), \d",
        "{} is a new object or class each time",
        "build and compile it once, then update it in place",
    ),
    (r"len\((.+?)\) ==", "the length of {} keeps changing", "keep it out of the compiled code"),
    (
        r"^(\S+) (?:==|!=|<=?|>=?) ",
        "the Python value {} keeps changing",
        "make it a tensor, or keep it out of the compiled code",
    ),
)


def explain_recompiles() -> tuple[str | None, str, str]:
    """The value that forces the recompiles, if one does, the reason, and the fix."""
    for failure in reversed(internals.recompile_reasons()):
        if reading := read_guard_failure(failure):
            return reading
    reason = "its cache is reset, or new functions are compiled, again and again"
    return None, reason, "compile once, and do not call torch.compiler.reset() while training"


def read_guard_failure(failure: str) -> tuple[str, str, str] | None:
    text = re.sub(r"^\s*(?:- )?\d+/\d+(?:_\d+)?: ", "", failure).partition("\n")[0]
    for pattern, reason, fix in _READINGS:
        if match := re.search(pattern, text):
            value = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", match[1])
            value = re.sub(r"^[LG]\['(\w+)'\]", r"\1", value).replace("call.__self__", "self")
            return value, reason.format(value), fix
    return None
