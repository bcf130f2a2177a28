"""The words for what the controller reports of growth, releases and limits. They are made from data.

The words for rungs are in `guardtrain/compiling/cards.py`, and those for each cause in `guardtrain/diagnosis/advice/`.
"""

import logging
import math
from dataclasses import replace

from guardtrain.common.cards import Card, about, format_count, format_duration
from guardtrain.common.message import LoggedVerdict, Message, notice
from guardtrain.common.sizes import format_size
from guardtrain.compiling import cards as rung_cards
from guardtrain.diagnosis import advice
from guardtrain.diagnosis.advice.cards import diagnosis_of, finding_rows
from guardtrain.diagnosis.advice.compilation import describe_recompiles, describe_regaining
from guardtrain.events import Kind
from guardtrain.policy import reports
from guardtrain.policy.actions import StopReason
from guardtrain.policy.observations import Observation
from guardtrain.policy.reports import Account
from guardtrain.policy.settings import HOST
from guardtrain.sensing.resources import BY_NAME
from guardtrain.spill import cards as spill_cards

_WITHDRAWN_SINCE = {
    "levelled_off": "{resource} has levelled off",
    "epoch_ended": "the growth ended with its epoch",
    "curve_is_flat": "the memory has been given back",
    "corrected": "a later diagnosis explains this growth differently",
}


def describe_stop(reason: StopReason, *, is_only_watched: bool = False) -> str:
    """Say which limit is met, and how. This is the headline of a stop, or of the notice in its place."""
    if is_only_watched:
        reason = replace(reason, is_at_start=False)  # the program does advance
    text = _describe_limit_passed(reason) if reason.rate is None else _describe_limit_ahead(reason, reason.rate)
    if is_only_watched:
        return f"{text} The guard cannot save this program, so it does not stop it."
    if reason.reading.is_enforced:
        return text
    option = BY_NAME[reason.resource].option
    return f"{text} Nothing is known to enforce that limit, so the job goes on. To stop before it, set {option}."


def _describe_limit_passed(reason: StopReason) -> str:
    spec = BY_NAME[reason.resource]
    reading = reason.reading
    level = f"{spec.describe(reading)} is at {spec.format(reason.level)}"
    if not reading.is_enforced:
        return f"{level}, and the job is past {spec.describe_limit(reading)}."
    text = f"{level}, past the {spec.format(reading.explicit)} {spec.option}."
    if reason.is_at_start:
        text += " The job cannot advance one step under this limit: raise it, or use less memory."
    return text


def _describe_limit_ahead(reason: StopReason, rate: float) -> str:
    spec = BY_NAME[reason.resource]
    reading = reason.reading
    unit = "validation batch" if reason.is_in_validation else "step"
    limit = spec.describe_limit(reading)
    if reading.sharers > 1 and not reading.is_explicit:
        limit += f", which {reading.sharers} ranks share"
    sentences = [
        f"{spec.describe(reading)} is at {spec.format(reason.level)} and grows {spec.format(rate)} a {unit}.",
        f"It is about to reach {limit}.",
    ]
    if reason.save_bytes:
        sentences.append(f"A checkpoint needs {format_size(reason.save_bytes)}.")
    if reason.unusable > spec.rules.least_growth:
        sentences.append(
            f"{spec.format(reason.unusable)} of the free memory is in pieces that the allocator cannot use."
        )
    if reason.leap:
        sentences.append(f"A jump of {spec.format(reason.leap)} is expected, as seen earlier.")
    if reason.is_in_validation and reading.is_enforced:
        sentences.append("A resume repeats this validation, and needs as much memory for it.")
    return " ".join(sentences)


def render(report: reports.Report, now: Observation) -> Message:
    """Put one of the controller's reports into words."""
    match report:
        case reports.Growing(account):
            return _growth_message("growth", account, "is growing", _outlook(account, now), logging.DEBUG)
        case reports.Leaking(account, "leak", was_unconfirmed):
            verb = "is now confirmed to be leaking" if was_unconfirmed else "is leaking"
            return _growth_message("leak", account, verb, _leaks_outlook(account, now), logging.WARNING, verdict="leak")
        case reports.Leaking(account, "unconfirmed"):
            verb = "may be leaking (unconfirmed)"
            outlook = _leaks_outlook(account, now)
            return _growth_message("leak", account, verb, outlook, logging.INFO, verdict="unconfirmed")
        case reports.TooBig():
            return _too_big_message(report)
        case reports.Withdrawn(account, reason):
            where = f" about {account.finding.holder}" if account.finding.holder else ""
            since = _WITHDRAWN_SINCE[reason].format(resource=_title(account))
            text = f"{since}, so the leak warning{where} is withdrawn."  # the manual promises the last word
            return Message("notice", Card(text), diagnosis_of(account), level=logging.INFO, verdict="withdrawn")
        case reports.KeptInCheck(release, None):
            text = f"{release} frees what still builds up. The guard calls it again for as long as that works."
            return Message("release", Card(text), level=logging.INFO)
        case reports.KeptInCheck(release, Account() as account):
            outlook = f"{release} frees this memory. The guard calls it again for as long as that works"
            level = logging.DEBUG if advice.describe(account.finding).is_routine else logging.INFO
            return _growth_message("release", account, "was growing", outlook, level)
        case reports.WorkersRecycled():
            return _recycling_message(report)
        case reports.MovedToDisk():
            return spill_cards.moved_to_disk(report, now.seconds_a_step)
        case reports.CannotSpill():
            return spill_cards.cannot_spill(report)
        case reports.ReleaseLapsed(release):
            return notice(f"{release} no longer frees memory, so the guard stops calling it.")
        case reports.Fragmented(account, retries):
            cause = advice.describe(account.finding)
            card = Card.of(
                f"{_title(account)} is fragmented, not leaking. {retries} allocations had to free the cache and retry.",
                [("Cause", cause.explanation), ("Fix", cause.advice)],
            )
            return Message("notice", card, diagnosis_of(account))
    return _rung_message(report)


def _rung_message(report: reports.Report) -> Message:
    """Join the words for rungs with those of the diagnosis, which the compiling package does not know."""
    match report:
        case reports.TryingRung(account):
            recompiles = account.finding.recompiles
            why = describe_recompiles(recompiles).explanation if recompiles else None
            return replace(rung_cards.trying_rung(report, why), diagnosis=diagnosis_of(account))
        case reports.TryingFewerParts(account):
            return replace(rung_cards.trying_fewer_parts(report), diagnosis=diagnosis_of(account))
        case reports.RungRestored(account):
            return replace(rung_cards.rung_restored(report), diagnosis=diagnosis_of(account))
        case reports.CuredByRung(account):
            outlook = rung_cards.outlook_after_cure(report)
            message = _growth_message("leak", account, "was leaking", outlook, logging.WARNING, verdict="leak")
            message = message.with_row("Cost", rung_cards.cost_of_cure(report))
            return message.with_row("Speed", describe_regaining(account.finding))
        case reports.CompileFailed():
            return rung_cards.compile_failed(report)
        case reports.NothingCompiled(rung):
            return rung_cards.nothing_compiled(rung)
        case reports.NoRoomForEager():
            return rung_cards.no_room_for_eager()
    raise NotImplementedError(f"{report} has no words")


def _too_big_message(report: reports.TooBig) -> Message:
    account = report.account
    spec = BY_NAME[account.resource]
    room = f"{spec.describe_limit(account.reading)} leaves only {spec.format(report.room)}"
    held = spec.format(report.held)
    rate = spec.format(account.finding.rate)
    if report.needs is None or report.steps_to_end is None:
        headline = f"the gathered outputs may be too big for {_title(account)}. They take {held} so far, and {room}."
        outlook = f"they grow {rate} a step, and the number of steps that are left is not known"
    else:
        needs = spec.format(report.needs)
        headline = f"the gathered outputs are too big for {_title(account)}. They need about {needs}, and {room}."
        steps = format_count(int(report.steps_to_end), "more step")
        outlook = f"they take {held} so far, and grow {rate} a step for {steps}"
    return Message("notice", Card.of(headline, finding_rows(account.finding, outlook)), diagnosis_of(account))


def _recycling_message(report: reports.WorkersRecycled) -> Message:
    limit = BY_NAME[HOST].describe_limit(report.reading)
    headline = f"replaced the DataLoader workers near {limit}, which freed {format_size(report.given_back)}."
    streams = "continue" if report.keeps_streams else "start over"
    data = f"continues from the same sample. The workers' random streams {streams}"
    card = Card.of(headline, [("Data", data), ("Outlook", "they are replaced again whenever that is needed")])
    level = logging.WARNING if report.is_first else logging.DEBUG
    return Message("release", card, diagnosis_of(report.account), level=level)


def _growth_message(
    kind: Kind, account: Account, verb: str, outlook: str | None, level: int, *, verdict: LoggedVerdict | None = None
) -> Message:
    spec = BY_NAME[account.resource]
    headline = f"{_title(account)} {verb} {spec.format(account.finding.rate)} a step{_gain_so_far(account)}."
    card = Card.of(headline, finding_rows(account.finding, outlook))
    return Message(kind, card, diagnosis_of(account), level=level, verdict=verdict)


def _gain_so_far(account: Account) -> str:
    """Say what the curve has gained. Only that is measured, and not each finding's part of it."""
    if not account.grown:
        return ""
    gain = f"+{BY_NAME[account.resource].format(account.grown)} since step {account.first_step:,}"
    return f" (with all other growth, {gain})" if account.is_one_of_several else f" ({gain})"


def _title(account: Account) -> str:
    return BY_NAME[account.resource].describe(account.reading)


def _leaks_outlook(account: Account, now: Observation) -> str | None:
    if math.isfinite(account.steps_left):
        return _outlook(account, now)
    return "this run has one epoch, so the cache is never read" if account.finding.is_sample_cache else None


def _outlook(account: Account, now: Observation) -> str | None:
    steps = account.steps_left
    if math.isinf(steps):
        return "its holder is bounded, and fits" if account.is_bounded else None
    limit = BY_NAME[account.resource].describe_limit(account.reading)
    with_disk = ", counting the disk," if account.reading.spilled else ""
    when = f"{limit}{with_disk} in about {about(steps)} steps"
    if now.seconds_a_step:
        when += f" ({format_duration(steps * now.seconds_a_step)})"
    if now.schedule.steps_to_go is not None and steps > now.schedule.steps_to_go:
        danger = "memory runs out" if BY_NAME[account.resource].is_memory else "the limit is reached"
        return f"the run will finish before {danger}. It would reach {when}"
    return f"reaches {when}"
