"""The probe for a storm of recompiles, and the reading of dynamo's reason for it."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.keys import without_credentials
from guardtrain.diagnosis.context import UNTOUCHED_RATIO, DiagnosisContext
from guardtrain.diagnosis.wrapped_calls import WrappedCalls
from guardtrain.policy.findings import Finding, RecompileKind, Recompiles

WHOLE_SHARE = 0.6  # of a growth; if this much is measured in compiled code, the rest is the error of measuring
NOTABLE_SHARE = 1 / 4  # of a growth; with less in compiled code, no rung would be seen to help
_LATEST_FAILURES = 200  # enough to show what keeps changing, and quick to read

# Each pattern's last group is the value that changed.
_GUARD_FAILURES: dict[RecompileKind, str] = {
    "shape": r"tensor '(.+?)' (?:size|stride|rank) mismatch|([^\s(]+)\.(?:size|stride)\(\)\[",
    "dtype": r"tensor '(.+?)' (?:dtype|requires_grad|dispatch key set) mismatch",
    "identity": r"___check_(?:type|obj)_id\((.+?), \d",
    "length": r"len\((.+?)\) ==",
    "value": r"^(\S+) (?:==|!=|<=?|>=?) ",
}
_QUOTED_KEY = re.compile(r"""\[b?(['"])((?:\\.|(?!\1)[^\\])*)\1\]""")


def blame_recompiles(context: DiagnosisContext) -> bool:
    """Add a finding for what recompiles take, if they keep coming. End the diagnosis if that is about all."""
    interval = context.interval
    if not interval.keeps_recompiling:
        return False
    recompiles = find_recompiles(context.wrapped_calls)
    storm = Finding("unknown", _touched_rest(context), may_be_compile=True, recompiles=recompiles)
    if interval.compiling_share is None:  # only a trial can tell
        context.findings.append(storm)
        return True
    rate = max(0.0, interval.compiling_share * interval.rate)
    is_whole = rate >= WHOLE_SHARE * context.rest
    storm = storm.inside_compiled_code()
    context.findings.append(storm if is_whole else replace(storm, rate=rate))
    return is_whole


def _touched_rest(context: DiagnosisContext) -> float:
    """Return the unexplained gain, without what a compiler asks for and never touches, as around packed weights."""
    seen = context.request.rate
    is_untouched = context.resource.is_heap and context.rest > UNTOUCHED_RATIO * seen
    return seen if is_untouched else context.rest


def as_part_of_storm(holder: Finding, context: DiagnosisContext) -> Finding:
    """Return the finding on a holder that may be filled as dynamo compiles."""
    interval = context.interval
    recompiles = find_recompiles(context.wrapped_calls)
    in_compilations = (interval.compiling_share or 0.0) * interval.rate
    if in_compilations >= WHOLE_SHARE * holder.rate:
        return replace(holder.inside_compiled_code(), recompiles=recompiles)
    return holder if holder.needs_proof else replace(holder, recompiles=recompiles)


def add_what_graphs_pin(context: DiagnosisContext) -> None:
    """Count as the storm's the tensors and objects that no code of the user's holds, since each graph pins its own.

    They are made outside the compilation, as are the weights of a model that is built and compiled again and again.
    """
    storm = _measured_storm(context)
    if storm is None:
        return
    suspects = [finding for finding in context.findings if _may_be_pinned(finding)]
    context.findings = [finding for finding in context.findings if finding not in suspects]
    context.findings.append(replace(storm, rate=sum(suspect.rate for suspect in suspects)))


def _may_be_pinned(finding: Finding) -> bool:
    # An unknown cause is memory that no object accounts for, and the meter can place that.
    return finding.may_be_compile and not finding.needs_proof and finding.cause != "unknown"


def drop_small_storm(context: DiagnosisContext) -> None:
    """Drop the finding on recompiles that take too little of the growth to be worth a trial."""
    storm = _measured_storm(context)
    if storm is None:
        return
    of_suspects = sum(finding.rate for finding in context.findings if finding.may_be_compile)
    if of_suspects < NOTABLE_SHARE * context.interval.rate:
        context.findings.remove(storm)


def _measured_storm(context: DiagnosisContext) -> Finding | None:
    return next((finding for finding in context.findings if finding.cause == "compile" and finding.recompiles), None)


def find_recompiles(wrapped_calls: WrappedCalls) -> Recompiles:
    """Return the reason for the recompiles of the function that was recompiled most."""
    code, failures = internals.most_recompiled()
    recompiles = read_guard_failures(failures)
    if code is None or recompiles.value is None:
        return recompiles
    return replace(recompiles, value=wrapped_calls.name(recompiles.value, code))


def read_guard_failures(failures: list[Any]) -> Recompiles:
    """Return the change that has failed one function's guards in the most different ways.

    Graphs for validation, or for other modules, always fail in the same way. So each text counts once.
    """
    texts = dict.fromkeys(_first_line(str(failure)) for failure in reversed(failures[-_LATEST_FAILURES:]))
    reasons = Counter(filter(None, map(read_guard_failure, texts)))
    return max(reasons, key=lambda reason: reasons[reason], default=Recompiles("cache"))


def read_guard_failure(failure: str) -> Recompiles | None:
    """Return the change that one of dynamo's messages tells of, or None if it is of an unknown form."""
    text = _QUOTED_KEY.sub(_shown_key, _first_line(failure))
    for change, pattern in _GUARD_FAILURES.items():
        if match := re.search(pattern, text):
            return Recompiles(change, _as_the_user_writes(match[match.lastindex or 1]))
    return None


def _first_line(failure: str) -> str:
    return re.sub(r"^\s*(?:- )?\d+/\d+(?:_\d+)?: ", "", failure).partition("\n")[0]


def _shown_key(quoted: re.Match[str]) -> str:
    """Hide a key that may hold a credential. Dynamo spells out the keys on the way to a value, which a card shows."""
    shown = without_credentials(quoted[2])
    return quoted[0] if shown == quoted[2] else f"[{shown!r}]"


def _as_the_user_writes(value: str) -> str:
    """Turn dynamo's ``L['self']._modules['net']`` into ``self.net``."""
    value = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", value)
    value = re.sub(r"^[LG]\['(\w+)'\]", r"\1", value)
    return value.replace("call.__self__", "self")
