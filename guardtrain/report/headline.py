"""Whether a run's memory is fine, in a sentence or two."""

import math
from typing import Literal, NamedTuple

from guardtrain.common.sizes import MIB, format_size
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import device_title
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.last_growth import LastLevel, last_level
from guardtrain.report.summary import RunSummary, is_confirmed

_MOST_NAMES = 3
_FEWEST_STEPS = 9

Tone = Literal["bad", "doubtful", "fine"]


class Headline(NamedTuple):
    text: str
    tone: Tone


def verdict_of(summary: RunSummary) -> Headline:
    """What the guard found, and how memory stood if the job died."""
    finding, death = _finding(summary), _death(summary)
    if death is None:
        text, tone = finding or _growing_in_validation(summary.decisive) or _nothing_found(summary)
        return Headline(f"{text}.", tone)
    part, level = death
    is_last = part in (summary.decisive, summary.parts[-1])
    died = f"{'The job' if is_last else 'An earlier attempt'} {part.ending}{_describe(level, part)}"
    if finding is not None:
        return Headline(f"{finding.text}. {died}.", "bad" if level and level.is_alarming else finding.tone)
    if level and level.is_alarming:
        return Headline(f"{died}.", "bad")
    is_partly_blind = part.world_size > 1 and part.series.is_validating
    seen = "The other ranks' validation is not logged" if is_partly_blind else "The log shows no growth before that"
    return Headline(f"{died}. {seen}.", "doubtful")


def _growing_in_validation(part: StageLog) -> Headline | None:
    """The guard judges that only once it is over, or near a limit."""
    level = last_level(part) if part.alive and part.series.is_validating else None
    if level is None or level.rise is None or level.rise.unit != "batch":
        return None
    rate = format_size(level.rise.amount * MIB)
    return Headline(f"{device_title(level.device)} memory is growing {rate} a batch in validation", "doubtful")


def _finding(summary: RunSummary) -> Headline | None:
    kinds, decisive = {event.kind for event in summary.events}, summary.decisive
    if leaks := summary.leaks:
        names = _leak_names(leaks, decisive.world_size)
        if any(map(is_confirmed, leaks)):
            return Headline(f"Memory leaked: {names}", "bad")
        return Headline(f"Memory may have leaked (unconfirmed): {names}", "doubtful")
    if kinds & {"oom", "stop"}:
        return Headline("Memory ran out" if "oom" in kinds else "Memory reached its limit", "bad")
    if decisive.ended == "unfinished" and any(each.kind == "checkpoint" for each in decisive.events):
        return Headline("Memory was heading for its limit, and the guard saved a checkpoint", "doubtful")
    if "leak" not in kinds and (growing := [each for each in summary.diagnoses if each.steps_left is not None]):
        tense = "is" if decisive.alive else "was"
        return Headline(f"No leak was declared, but memory {tense} growing: {_name(growing[0])}", "doubtful")
    return None


def _nothing_found(summary: RunSummary) -> Headline:
    kinds, decisive = {event.kind for event in summary.events}, summary.decisive
    if not any(part.diagnosing for part in summary.parts):
        return Headline("Memory was only monitored: nothing looked for a leak", "doubtful")
    if "leak" in kinds:
        return Headline("No leak remains: memory grew, and then stopped growing", "fine")
    if "release" in kinds:
        return Headline("No leak was found: memory grew, and the guard gave it back", "fine")
    if decisive.ended != "finished" and sum(part.last_step - part.first_step for part in summary.parts) < _FEWEST_STEPS:
        return Headline("The log has too few steps to judge memory by", "doubtful")
    return Headline("No leak has been found so far" if decisive.alive else "No leak was found", "fine")


def _death(summary: RunSummary) -> tuple[StageLog, LastLevel | None] | None:
    """The last one that memory may have caused; or else a kill that ended the job, of which no traceback tells."""
    levels = [(part, last_level(part)) for part in summary.parts if part.state in ("killed", "silent", "crashed")]
    alarming = [(part, level) for part, level in levels if level and level.is_alarming]
    final = [(part, level) for part, level in levels if part is summary.decisive and part.state != "crashed"]
    return next(reversed(alarming or final), None)


def _describe(last: LastLevel | None, part: StageLog) -> str:
    if last is None:
        return ""
    memory = f"{last.device} memory" + (f" on rank {last.rank}" if part.world_size > 1 else "")
    size = format_size(last.level * MIB)
    if math.isfinite(last.limit):
        size += f", {last.share:.0%} of its {format_size(last.limit * MIB)} limit"
    if last.rise is None:
        return f". Its {memory} was at {size}"
    amount = format_size(last.rise.amount * MIB)
    if last.rise.unit is None:
        return f". Its {memory} had jumped by {amount} to {size}"
    return f". Its {memory} grew {amount} a {last.rise.unit} and had reached {size}"


def _leak_names(leaks: list[LoggedEvent], world_size: int) -> str:
    ranks: dict[str, set[int]] = {}
    for event in leaks:
        ranks.setdefault(_name(event.diagnosis), set()).add(event.rank)
    names = [name + _on_ranks(sorted(each), world_size) for name, each in ranks.items()]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _on_ranks(ranks: list[int], world_size: int) -> str:
    if len(ranks) >= world_size:
        return ""
    return f" on rank {ranks[0]}" if len(ranks) == 1 else f" on {len(ranks)} ranks"


def _name(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "cause unknown"
    if diagnosis.cause == "compile":  # its holder is only the value that forces recompiles
        return "compiled code" + " (ended by a fallback)" * (diagnosis.steps_left is None)
    return diagnosis.holder or ("cause unknown" if diagnosis.cause == "unknown" else diagnosis.cause.replace("_", " "))
