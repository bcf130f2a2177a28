"""A storm of recompiles, and dynamo's reason for it."""

import re
from collections import Counter
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.keys import without_credentials
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Change, Finding, Recompiles

_GUARD_FAILURES: dict[Change, str] = {
    "shape": r"tensor '(.+?)' (?:size|stride|rank) mismatch|([^\s(]+)\.(?:size|stride)\(\)\[",
    "dtype": r"tensor '(.+?)' (?:dtype|requires_grad|dispatch key set) mismatch",
    "identity": r"___check_(?:type|obj)_id\((.+?), \d",
    "length": r"len\((.+?)\) ==",
    "value": r"^(\S+) (?:==|!=|<=?|>=?) ",
}
_LATEST = 200
_QUOTED_KEY = re.compile(r"""\[b?(['"])((?:\\.|(?!\1)[^\\])*)\1\]""")


def run(context: DiagnosisContext) -> bool:
    """Only a trial in eager can prove it, so the cause is unknown for now."""
    if context.interval.keeps_recompiling:
        context.findings.append(Finding("unknown", context.rest, may_be_compile=True, recompiles=find_recompiles()))
    return context.interval.keeps_recompiling


def find_recompiles() -> Recompiles:
    """Of the function that was recompiled most."""
    return read_guard_failures(max(internals.guard_failures().values(), key=len, default=[]))


def read_guard_failures(failures: list[Any]) -> Recompiles:
    """What has missed the most different values. Graphs for validation, or for other modules, always miss alike."""
    texts = dict.fromkeys(_first_line(str(each)) for each in reversed(failures[-_LATEST:]))
    readings = Counter(filter(None, map(read_guard_failure, texts)))
    return next((each for each, _ in readings.most_common(1)), Recompiles("cache"))


def _first_line(failure: str) -> str:
    return re.sub(r"^\s*(?:- )?\d+/\d+(?:_\d+)?: ", "", failure).partition("\n")[0]


def _shown_key(quoted: re.Match[str]) -> str:
    """Dynamo spells out the keys on the way to a value, and that value becomes a holder's path."""
    shown = without_credentials(quoted[2])
    return quoted[0] if shown == quoted[2] else f"[{shown!r}]"


def read_guard_failure(failure: str) -> Recompiles | None:
    text = _QUOTED_KEY.sub(_shown_key, _first_line(failure))
    for change, pattern in _GUARD_FAILURES.items():
        if match := re.search(pattern, text):
            value = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", match[match.lastindex or 1])
            return Recompiles(change, re.sub(r"^[LG]\['(\w+)'\]", r"\1", value).replace("call.__self__", "self"))
    return None
