"""The words for a spill, and for one that did not help."""

import math

from guardtrain.common.cards import Card, about, format_duration
from guardtrain.common.message import Message, notice
from guardtrain.common.sizes import format_size
from guardtrain.diagnosis.advice.cards import diagnosis_of
from guardtrain.diagnosis.advice.causes import TOO_BIG_ADVICE
from guardtrain.policy.reports import CannotSpill, MovedToDisk
from guardtrain.sensing.resources import host

_AFTERWARDS = (
    "the moved data works as before. But writing to it brings it back into RAM, and torch.cat needs RAM for all of it"
)


def moved_to_disk(report: MovedToDisk, seconds_a_step: float | None) -> Message:
    """Say what was moved, where, what it cost, and how long the disk will last."""
    outcome = report.outcome
    total = format_size(sum(size for _, size in outcome.moved))
    headline = f"moved {total} to disk, to stay under {host.SPEC.describe_limit(report.reading)}. The job goes on."
    rows = [
        ("Moved", ", ".join(f"{path.short} {format_size(size)}" for path, size in outcome.moved)),
        ("To", f"{outcome.folder}, in unnamed files that vanish when the data is freed or the process ends"),
        ("Cost", f"{outcome.seconds:.2f} s. The guard does this again whenever memory runs short"),
        ("Disk", _describe_disk(report, seconds_a_step)),
        ("Note", _AFTERWARDS),
    ]
    if report.gathered is not None:
        rows += [("Too big", _describe_outputs(report, report.gathered)), ("Fix", TOO_BIG_ADVICE)]
    diagnosis = diagnosis_of(report.account) if report.account else None
    return Message("spill", Card.of(headline, rows), diagnosis, device=report.reading.device)


def cannot_spill(report: CannotSpill) -> Message:
    """Say why nothing more, or too little, can be moved."""
    outcome = report.outcome
    if outcome.failure:
        return notice(f"nothing more can be moved to disk: {outcome.failure}. Nothing is lost.")
    holders = ", ".join(path.short for path in outcome.searched)
    causes = ["their memory is shared, pinned or another library's, or a thread or native code is using it"]
    if outcome.address_line:
        causes.append(f"moving small ones would change their addresses, which {outcome.address_line} reads")
    rows = [
        ("Held by", holders),
        ("Cause", ". Or ".join(causes)),
        ("Fix", "keep a .clone() or a .copy() of what comes from DataLoader workers or from another library"),
    ]
    headline = f"{format_size(outcome.stayed)} of tensors or arrays cannot be moved to disk."
    return Message("notice", Card.of(headline, rows))


def _describe_disk(report: MovedToDisk, seconds_a_step: float | None) -> str:
    spare = report.outcome.disk_spare
    text = f"{format_size(spare)} to spare"
    if not report.rate:
        return text
    count = spare / report.rate
    if report.gathered is not None:
        text += f", enough for about {about(count)} more validation batches"
    else:
        text += f", enough for about {about(count)} more steps"
        if seconds_a_step:
            text += f" ({format_duration(count * seconds_a_step)})"
    return text if count >= report.to_go or math.isinf(report.to_go) else f"{text}, of {report.to_go:,.0f} to go"


def _describe_outputs(report: MovedToDisk, gathered: float) -> str:
    text = f"this validation run has gathered {format_size(gathered)}, at {format_size(report.rate)} a batch"
    if math.isinf(report.to_go):
        return text
    needed = format_size(gathered + report.rate * report.to_go)
    return f"{text}. With {report.to_go:,.0f} batches to go, it needs about {needed}"
