"""The words for what the guard has to tell. They are made from data, and never read back."""

import logging
import math

from guardtrain.common.cards import Card, about, format_duration
from guardtrain.common.message import LoggedVerdict, Message, notice
from guardtrain.common.sizes import format_size
from guardtrain.compiling.words import describe_rungs, describe_step_time
from guardtrain.diagnosis import advice as causes
from guardtrain.diagnosis.advice.cards import diagnosis_of, finding_rows
from guardtrain.diagnosis.advice.compilation import describe_recompiles, describe_regaining
from guardtrain.events import Kind
from guardtrain.policy import reports
from guardtrain.policy.actions import StopReason
from guardtrain.policy.observations import Observation
from guardtrain.policy.reports import Account
from guardtrain.policy.settings import HOST
from guardtrain.sensing import resources

_LONGEST_ERROR = 300
_WITHDRAWN_SINCE = {
    "levelled_off": "{resource} has levelled off",
    "epoch_ended": "the growth ended with its epoch",
    "curve_is_flat": "the memory has been given back",
    "corrected": "a closer look explains this growth differently",
}
_RESTORED_SINCE = {
    "cleared": "{resource} grows on {rung} too, so compilation is not the cause",
    "no_rung_left": "{resource} grows on {rung} too, and no lower rung is left",
    "fault": "the guard can try no more rungs",
}


def describe_stop(reason: StopReason) -> str:
    if reason.reading.is_enforced:
        return _describe_limit_met(reason)
    option = resources.BY_NAME[reason.resource].option
    going_on = f"Nothing is known to enforce that limit, so the job goes on. To stop before it, set {option}."
    return f"{_describe_limit_met(reason)} {going_on}"


def _describe_limit_met(reason: StopReason) -> str:
    spec, reading = resources.BY_NAME[reason.resource], reason.reading
    level = f"{spec.describe(reading)} is at {spec.format(reason.level)}"
    if reason.rate is None and not reading.is_enforced:
        return f"{level}, and the job is past {spec.describe_limit(reading)}."
    if reason.rate is None:
        hopeless = " The job cannot advance one step under this limit: raise it, or use less memory."
        return f"{level}, past the {spec.format(reading.explicit)} {spec.option}.{hopeless * reason.is_at_start}"
    needs = f" A checkpoint needs {format_size(reason.save_bytes)}." if reason.save_bytes else ""
    needs += f" A jump of {spec.format(reason.leap)} is due." if reason.leap else ""
    grows = f"grows {spec.format(reason.rate)} a {'validation batch' if reason.is_in_validation else 'step'}"
    is_shared = reading.sharers > 1 and not reading.is_explicit
    shared = f", which {reading.sharers} ranks share" * is_shared
    is_stop_in_validation = reason.is_in_validation and reading.is_enforced
    again = " A resume validates again, and needs as much room for it." if is_stop_in_validation else ""
    return f"{level} and {grows}. It is about to reach {spec.describe_limit(reading)}{shared}.{needs}{again}"


def render(report: reports.Report, now: Observation) -> Message:
    match report:
        case reports.Growing(account):
            return _of_growth("growth", account, "is growing", _outlook(account, now), logging.DEBUG)
        case reports.Leaking(account, "leak", was_unconfirmed):
            verb = "is now confirmed to be leaking" if was_unconfirmed else "is leaking"
            return _of_growth("leak", account, verb, _outlook(account, now), logging.WARNING, "leak")
        case reports.Leaking(account, "unconfirmed"):
            verb = "may be leaking (unconfirmed)"
            return _of_growth("leak", account, verb, _outlook(account, now), logging.INFO, "unconfirmed")
        case reports.Withdrawn(account, reason):
            what = f" in {account.finding.holder}" if account.finding.holder else ""
            text = f"{_WITHDRAWN_SINCE[reason].format(resource=_title(account))}, so the leak{what} is withdrawn."
            return Message("notice", Card(text), diagnosis_of(account), logging.INFO, "withdrawn")
        case reports.KeptInCheck(release, None):
            text = f"{release} gives back what still builds up. The guard repeats it for as long as that works."
            return Message("release", Card(text), level=logging.INFO)
        case reports.KeptInCheck(release, Account() as account):
            outlook = f"{release} gives it back. The guard repeats it for as long as that works"
            level = logging.DEBUG if causes.describe(account.finding).is_routine else logging.INFO
            return _of_growth("release", account, "was growing", outlook, level)
        case reports.WorkersRecycled():
            return _of_recycling(report)
        case reports.ReleaseLapsed(release):
            return notice(f"{release} no longer gives memory back, so the guard stops calling it.")
        case reports.Fragmented(account, retries):
            words = causes.describe(account.finding)
            card = Card.of(
                f"{_title(account)} is fragmented, not leaking. {retries} allocations had to free the cache and retry.",
                [("Cause", words.explanation), ("Fix", words.advice)],
            )
            return Message("notice", card, diagnosis_of(account))
    return _of_rungs(report)


def _of_rungs(report: reports.Report) -> Message:
    match report:
        case reports.TryingRung(account, rung, lower_rung, is_first):
            grown, recompiles = resources.BY_NAME[account.resource].format(account.grown), account.finding.recompiles
            seen = (
                f"has grown {grown} on {describe_rungs(rung)}" if is_first else f"grows on {describe_rungs(rung)} too"
            )
            why = f" It keeps recompiling: {describe_recompiles(recompiles).explanation}." if recompiles else ""
            text = f"{_title(account)} {seen}. The job tries {describe_rungs(lower_rung)}, and measures again.{why}"
            return Message("fallback", Card(text), diagnosis_of(account))
        case reports.TryingFewerParts(account, sound_rung, rung):
            seen = f"{_title(account)} does not grow on {describe_rungs(sound_rung)}"
            text = f"{seen}. To see which parts need that, the job tries {describe_rungs(rung)} alone."
            return Message("restore", Card(text), diagnosis_of(account), logging.INFO)
        case reports.CuredByRung():
            return _of_cure(report)
        case reports.RungRestored(account, rung, restored_rung, reason):
            since = _RESTORED_SINCE[reason].format(resource=_title(account), rung=describe_rungs(rung))
            card = Card(f"{since}. The job goes back to {describe_rungs(restored_rung)}.")
            return Message("restore", card, diagnosis_of(account), logging.INFO)
        case reports.CompileFailed(rung, lower_rung, error):
            first_lines = " ".join(error.strip().splitlines()[:2])[:_LONGEST_ERROR]
            text = f"{describe_rungs([rung])} failed to compile, so the job goes on in {describe_rungs(lower_rung)}."
            return Message("fallback", Card(f"{text} {first_lines}"))
        case reports.NothingCompiled(rung):
            text = (
                f"nothing was compiled, though compile={rung!r} was given. The step calls neither the model's "
                "forward nor a submodule with parameters that dynamo can trace. Move the computation into one. "
                "If it is in nn.RNN, nn.GRU or nn.LSTM, drop compile=, since dynamo leaves those in eager."
            )
            return notice(text, on_all_ranks=True)
        case reports.NoRoomForEager():
            return notice("the device has no room for eager, so the guard will not fall back to it.")
    raise NotImplementedError(f"{report} has no words")


def _of_cure(report: reports.CuredByRung) -> Message:
    finding, share_left = report.account.finding, report.share_left
    assert finding.cure is not None
    rung, before, after = describe_rungs(finding.cure.sound), report.figures[0].step_time, report.step_time
    outlook = f"this growth ended on {rung}, where the job stays"
    if share_left is not None:
        outlook = f"the job stays on {rung}. {share_left:.0%} of the growth goes on there, from another cause"
    cost = None
    if before and after:
        took, takes = describe_step_time(before), describe_step_time(after)
        cost = f"a step took {took} before, and takes {takes} now (not counting compilation)"
    message = _of_growth("leak", report.account, "was leaking", outlook, logging.WARNING, "leak")
    return message.with_row("Cost", cost).with_row("Speed", describe_regaining(finding))


def _of_recycling(report: reports.WorkersRecycled) -> Message:
    account, reading = report.account, report.reading
    limit = resources.BY_NAME[HOST].describe_limit(reading)
    headline = f"replaced the DataLoader workers near {limit}, which gave back {format_size(report.given_back)}."
    streams = "carry on" if report.keeps_streams else "start anew"
    data = f"goes on from the same sample. The workers' random streams {streams}"
    card = Card.of(headline, [("Data", data), ("Outlook", "they are replaced again whenever that is needed")])
    level = logging.WARNING if report.is_first else logging.DEBUG
    return Message("release", card, diagnosis_of(account), level)


def _title(account: Account) -> str:
    return resources.BY_NAME[account.resource].describe(account.reading)


def _of_growth(
    kind: Kind, account: Account, verb: str, outlook: str | None, level: int, verdict: LoggedVerdict | None = None
) -> Message:
    size = resources.BY_NAME[account.resource].format
    so_far = f" (+{size(account.grown)} since step {account.first_step:,})" if account.grown else ""
    headline = f"{_title(account)} {verb} {size(account.finding.rate)} a step{so_far}."
    card = Card.of(headline, finding_rows(account.finding, outlook))
    return Message(kind, card, diagnosis_of(account), level, verdict)


def _outlook(account: Account, now: Observation) -> str | None:
    steps = account.steps_left
    if math.isinf(steps):
        return "its holder is bounded, and fits" if account.is_bounded else None
    duration = f" ({format_duration(steps * now.seconds_a_step)})" if now.seconds_a_step else ""
    limit = resources.BY_NAME[account.resource].describe_limit(account.reading)
    when = f"{limit} in about {about(steps)} steps{duration}"
    ends_first = now.schedule.steps_to_go is not None and steps > now.schedule.steps_to_go
    return f"the run ends first. It would reach {when}" if ends_first else f"reaches {when}"
