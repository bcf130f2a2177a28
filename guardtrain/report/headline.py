"""The headline of a run: whether its memory is fine, in a sentence or two."""

import math
from typing import Literal, NamedTuple

from guardtrain.common.sizes import MIB, format_size
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import device_title
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.series import SANITY_CHECK, VALIDATING
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.last_growth import LastLevel, last_level
from guardtrain.report.summary import RunSummary, is_confirmed

_MOST_NAMES = 3  # more leaks than this are only counted
_LARGE_JUMP_SHARE = 1 / 4  # of the level; a smaller last jump before an error is an ordinary allocation
_FEWEST_STEPS = 9  # the guard's detector needs this many to see a steady rise

Tone = Literal["bad", "doubtful", "fine"]


class Headline(NamedTuple):
    """A judgement of a run's memory, and the tone in which to show it."""

    text: str
    tone: Tone


class _Death(NamedTuple):
    """A stage that was killed or crashed, and how its memory stood then."""

    stage: StageLog
    level: LastLevel | None

    @property
    def is_alarming(self) -> bool:
        """Whether memory may have been the cause. An error has its own, unless memory grew or was nearly full."""
        level = self.level
        if level is None or not level.is_alarming:
            return False
        if self.stage.ended != "crashed" or level.is_near_limit or level.rise is None or level.rise.unit:
            return True
        return level.rise.amount >= _LARGE_JUMP_SHARE * level.level


def headline_of(summary: RunSummary) -> Headline:
    """Say what the guard found, and how memory stood if the job died."""
    finding = _finding(summary)
    death = _death(summary)
    if death is None:
        text, tone = finding or _growing_in_validation(summary.decisive) or _nothing_found(summary)
        return Headline(f"{text}.", tone)
    stage = death.stage
    subject = "The job" if stage in (summary.decisive, summary.stages[-1]) else "An earlier attempt"
    died = f"{subject} {stage.ending}."
    if death.level is not None:
        died += f" {_describe_level(death.level, stage.world_size)}."
    if finding is not None:
        return Headline(f"{finding.text}. {died}", "bad" if death.is_alarming else finding.tone)
    if death.is_alarming:
        return Headline(died, "bad")
    if stage.world_size > 1 and stage.series.is_validating and not _has_validation_of_others(stage):
        return Headline(f"{died} The other ranks' validation is not logged.", "doubtful")
    return Headline(f"{died} The log shows no growth before that.", "doubtful")


def passes_check(summary: RunSummary) -> bool:
    """Tell whether no leak stands, and memory is not seen to have ended the job or any of its attempts."""
    return not summary.leaks and headline_of(summary).tone != "bad"


def _has_validation_of_others(stage: StageLog) -> bool:
    return any(stage.of_rank(rank).series.validations for rank in stage.ranks - {stage.rank})


def _finding(summary: RunSummary) -> Headline | None:
    """Return the gravest thing that the guard found, if it found anything."""
    kinds = {event.kind for event in summary.events}
    decisive = summary.decisive
    leaks = summary.leaks
    if leaks:
        names = _leak_names(leaks, decisive.world_size)
        if any(map(is_confirmed, leaks)):
            return Headline(f"Memory leaked: {names}", "bad")
        return Headline(f"Memory may have leaked (unconfirmed): {names}", "doubtful")
    if "oom" in kinds:
        return Headline("Memory ran out", "bad")
    if "stop" in kinds:
        return Headline("Memory reached its limit", "bad")
    if decisive.ended == "unfinished" and any(event.kind == "checkpoint" for event in decisive.events):
        return Headline("Memory was heading for its limit, and the guard saved a checkpoint", "doubtful")
    growing = [diagnosis for diagnosis in summary.diagnoses if diagnosis.steps_left is not None]
    if growing and not kinds & {"leak", "spill"}:
        tense = "is" if decisive.alive else "was"
        name = _name(growing[0])
        ranks = {event.rank for event in summary.events if event.kind == "growth" and _name(event.diagnosis) == name}
        where = _on_ranks(ranks, decisive.world_size) if ranks else ""
        return Headline(f"No leak was declared, but memory {tense} growing: {name}{where}", "doubtful")
    return None


def _growing_in_validation(stage: StageLog) -> Headline | None:
    """Tell of growth in a validation run that is under way, which the guard judges only at its end or near a limit."""
    if not (stage.alive and stage.phase in (VALIDATING, SANITY_CHECK)):
        return None
    level = last_level(stage)
    if level is None or level.rise is None or level.rise.unit != "batch":
        return None
    rate = format_size(level.rise.amount * MIB)
    where = f" on rank {level.rank}" if stage.world_size > 1 else ""
    return Headline(f"{device_title(level.device)} memory{where} is growing {rate} a batch in validation", "doubtful")


def _nothing_found(summary: RunSummary) -> Headline:
    kinds = {event.kind for event in summary.events}
    decisive = summary.decisive
    if not any(stage.diagnosing for stage in summary.stages):
        return Headline("Memory was only monitored: nothing looked for a leak", "doubtful")
    if "leak" in kinds:
        return Headline("No leak remains: memory grew, and then stopped growing", "fine")
    if "spill" in kinds:
        return Headline("No leak was found, but the job's data did not fit in RAM, and was spilled to disk", "doubtful")
    if "release" in kinds:
        return Headline("No leak was found: memory grew, and the guard freed it", "fine")
    steps = sum(stage.last_step - stage.first_step for stage in summary.stages)
    if decisive.ended != "finished" and steps < _FEWEST_STEPS:
        return Headline("The log has too few steps to tell whether memory leaks", "doubtful")
    return Headline("No leak has been found so far" if decisive.alive else "No leak was found", "fine")


def _death(summary: RunSummary) -> _Death | None:
    """Return the last death that memory may have caused; or else a kill that ended the job, which left no traceback."""
    final_kill = None
    for stage in reversed(summary.stages):
        if stage.state not in ("killed", "silent", "crashed", "terminated"):
            continue
        death = _Death(stage, last_level(stage))
        if death.is_alarming:
            return death
        if stage is summary.decisive and stage.ended != "crashed":
            final_kill = death
    return final_kill


def _describe_level(last: LastLevel, world_size: int) -> str:
    memory = f"Its {last.device} memory"
    if world_size > 1:
        memory += f" on rank {last.rank}"
    size = format_size(last.level * MIB)
    if math.isfinite(last.limit):
        size += f", {last.share:.0%} of its {format_size(last.limit * MIB)} limit"
    if last.spilled:
        size += f", with {format_size(last.spilled * MIB)} more on disk"
    if last.rise is None:
        return f"{memory} was at {size}"
    amount = format_size(last.rise.amount * MIB)
    if last.rise.unit is None:
        return f"{memory} had jumped by {amount} to {size}"
    return f"{memory} grew {amount} a {last.rise.unit} and had reached {size}"


def _leak_names(leaks: list[LoggedEvent], world_size: int) -> str:
    ranks_by_name: dict[str, set[int]] = {}
    for event in leaks:
        ranks_by_name.setdefault(_name(event.diagnosis), set()).add(event.rank)
    names = [name + _on_ranks(ranks, world_size) for name, ranks in ranks_by_name.items()]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _on_ranks(ranks: set[int], world_size: int) -> str:
    if len(ranks) >= world_size:
        return ""
    return f" on rank {min(ranks)}" if len(ranks) == 1 else f" on {len(ranks)} ranks"


def _name(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "cause unknown"
    if diagnosis.cause == "compile":  # its holder is only the value that forces recompiles
        return "compiled code (ended by a fallback)" if diagnosis.steps_left is None else "compiled code"
    if diagnosis.holder:
        return diagnosis.holder
    return "cause unknown" if diagnosis.cause == "unknown" else diagnosis.cause.replace("_", " ")
