"""The words for what the guard has to tell of rungs: a trial, a cure, a return, and a failure to compile."""

import logging

from guardtrain.common.cards import Card
from guardtrain.common.message import Message, notice
from guardtrain.compiling.words import describe_rungs, describe_step_time
from guardtrain.policy import reports
from guardtrain.sensing.resources import BY_NAME

_LONGEST_ERROR = 300  # in characters, of the compiler's error on a card
_RESTORED_SINCE = {
    "cleared": "{resource} grows on {rung} too, so compilation is not the cause",
    "no_rung_left": "{resource} grows on {rung} too, and the fallback list has no further backend",
    "fault": "the guard cannot try another backend",
}


def trying_rung(report: reports.TryingRung, why_it_recompiles: str | None) -> Message:
    """Tell that the job steps down, to see whether a growth ends there."""
    account = report.account
    rung = describe_rungs(report.rung)
    if report.is_first:
        seen = f"has grown {BY_NAME[account.resource].format(account.grown)} on {rung}"
    else:
        seen = f"grows on {rung} too"
    text = f"{_title(account)} {seen}. The job tries {describe_rungs(report.lower_rung)}, to see if the growth stops."
    if why_it_recompiles is not None:
        text += f" The model keeps recompiling: {why_it_recompiles}."
    return Message("fallback", Card(text))


def trying_fewer_parts(report: reports.TryingFewerParts) -> Message:
    """Tell that some parts step up again, to see which of them need the lower rung."""
    seen = f"{_title(report.account)} does not grow on {describe_rungs(report.sound_rung)}"
    text = f"{seen}. To see which submodules need that, the job tries only {describe_rungs(report.rung)}."
    return Message("restore", Card(text), level=logging.INFO)


def rung_restored(report: reports.RungRestored) -> Message:
    """Tell that a trial has ended with no cure."""
    since = _RESTORED_SINCE[report.reason].format(resource=_title(report.account), rung=describe_rungs(report.rung))
    text = f"{since}. The job goes back to {describe_rungs(report.restored_rung)}."
    return Message("restore", Card(text), level=logging.INFO)


def compile_failed(report: reports.CompileFailed) -> Message:
    """Tell that a rung does not compile, with the start of its error."""
    first_lines = " ".join(report.error.strip().splitlines()[:2])[:_LONGEST_ERROR]
    failed = describe_rungs([report.rung])
    text = f"{failed} failed to compile, so the job goes on in {describe_rungs(report.lower_rung)}."
    return Message("fallback", Card(f"{text} {first_lines}"))


def nothing_compiled(rung: str) -> Message:
    """Tell that ``compile=`` has had no effect."""
    text = (
        f"nothing was compiled, though compile={rung!r} was given. The step calls neither the model's "
        "forward nor a submodule with parameters that dynamo can trace. Move the computation into one. "
        "If it is in nn.RNN, nn.GRU or nn.LSTM, drop compile=, since dynamo leaves those in eager."
    )
    return notice(text, on_all_ranks=True)


def no_room_for_eager() -> Message:
    """Tell that the last rung is out of reach."""
    return notice("the device has too little free memory to run in eager, so the guard will not fall back to eager.")


def outlook_after_cure(report: reports.CuredByRung) -> str:
    """Say where the job stays after a cure, and whether any growth is left."""
    cure = report.account.finding.cure
    assert cure is not None
    rung = describe_rungs(cure.sound)
    if report.share_left is None:
        return f"this growth ended on {rung}, where the job stays"
    return f"the job stays on {rung}. {report.share_left:.0%} of the growth goes on there, from another cause"


def cost_of_cure(report: reports.CuredByRung) -> str | None:
    """Compare a step's time before and after a cure, if both are known."""
    before = report.figures[0].step_time
    if not before or not report.step_time:
        return None
    took = describe_step_time(before)
    takes = describe_step_time(report.step_time)
    return f"a step took {took} before, and takes {takes} now (not counting compilation)"


def _title(account: reports.Account) -> str:
    return BY_NAME[account.resource].describe(account.reading)
