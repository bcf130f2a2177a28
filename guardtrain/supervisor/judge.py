"""Judging how an attempt has ended, from its exit status and what its processes have told. It reads no file."""

import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from guardtrain.common.endings import SIGNALLED, Ending
from guardtrain.resume.ledger import FitReport
from guardtrain.supervisor.protocol import StageReport

CAN_GO_ON = 75  # EX_TEMPFAIL: memory ended it, and a later start would get further
CANNOT_GO_ON = 70  # EX_SOFTWARE: memory ended it, and starting again would not help, or would not be exact
_FAILED = 1

_BY_ITSELF = {Ending.STOP: "stopped at its memory limit", Ending.OUT_OF_MEMORY: "failed to allocate memory"}
_KILLED = "was killed while its memory grew"
_LET_IT_THROUGH = "let that error end the script. In a shell script, use `set -e -o pipefail`"
_ONE_EACH = "give each fit a command of its own, or give the job more memory"
_MORE_MEMORY = "mend the leak, or give the job more memory"


class Outcome(NamedTuple):
    """How an attempt has ended.

    Attributes:
        status: The exit status, if this attempt is the last. With `CAN_GO_ON` a restart is due.
        headline: What has happened, as a sentence without its full stop.
        advice: What the user can do about it.
    """

    status: int
    headline: str
    advice: str | None = None
    is_memory: bool = False


@dataclass(frozen=True)
class Attempt:
    """One start of the command.

    Attributes:
        returncode: As `subprocess` has it.
        signalled: The signal that has asked `guardtrain run` itself to end, if any.
    """

    pid: int
    returncode: int
    stages: list[StageReport]
    fits: list[FitReport] = field(default_factory=list)
    signalled: int | None = None

    @property
    def status(self) -> int:
        return SIGNALLED - self.returncode if self.returncode < 0 else self.returncode

    @property
    def unfinished(self) -> list[StageReport]:
        """Each process's last stage, if no stage that began later has finished."""
        last = {stage.pid: stage for stage in self.stages}
        finished = [at for at, stage in enumerate(self.stages) if stage.ending is Ending.FINISHED]
        later = self.stages[max(finished, default=-1) + 1 :]
        return [stage for stage in later if last[stage.pid] is stage]

    @property
    def last_fit(self) -> FitReport | None:
        return self.fits[-1] if self.fits else None


def judge(attempt: Attempt, earlier: Sequence[Attempt]) -> Outcome:
    if attempt.signalled is not None and not _has_outrun_signal(attempt):
        return _by_signal(attempt.signalled)
    if refused := next((fit for fit in attempt.fits if fit.refusal), None):
        status = (attempt.status or _FAILED) if refused.is_name_unavailable else CANNOT_GO_ON
        return Outcome(status, f"the job was refused: {str(refused.refusal).removesuffix('.')}")
    if ending := memory_ending(attempt):
        if obstacle := _obstacle(attempt, earlier):
            return not_started_again(ending, *obstacle)
        return Outcome(CAN_GO_ON, f"the job {ending}", is_memory=True)
    if number := next((stage.signal for stage in attempt.unfinished if stage.signal), None):
        return _by_signal(number)
    if attempt.returncode < 0:
        return _by_signal(-attempt.returncode)
    if attempt.returncode:
        return Outcome(attempt.status, f"the command ended with status {attempt.status}")
    return _hidden_ending(attempt) or Outcome(0, "the command finished")


def not_started_again(ending: str, reason: str, advice: str | None) -> Outcome:
    return Outcome(CANNOT_GO_ON, f"the job {ending}, and is not started again: {reason}", advice, is_memory=True)


def memory_ending(attempt: Attempt) -> str | None:
    """Say how memory ended the attempt, if it did. A pipe or a `try` may have hidden that from its status."""
    stages = attempt.unfinished
    endings = {stage.ending for stage in stages}
    for ending, words in _BY_ITSELF.items():
        if ending in endings:
            return words
    if endings & {Ending.ERROR, Ending.EXIT} or not any(stage.is_growing for stage in stages):
        return None
    signals = {stage.signal for stage in stages if stage.ending is Ending.SIGNAL}
    if signals:
        # As earlyoom sends to the largest process, and never to `guardtrain run`.
        return "got SIGTERM while its memory grew" if signals == {signal.SIGTERM} else None
    if attempt.status == SIGNALLED + signal.SIGKILL:
        return _KILLED
    # A launcher or another rank has a status of its own for a process that it has lost.
    is_another_lost = any(stage.ending is None and stage.pid != attempt.pid for stage in stages)
    is_lost = is_another_lost or Ending.LOST_A_PROCESS in endings
    return _KILLED if is_lost and attempt.status < SIGNALLED else None


def steps_redone(attempts: Sequence[Attempt]) -> int:
    """Count the steps that were run again, after a kill or in a fit that had finished."""
    furthest = defaultdict[object, int](int)
    keys: dict[str, object] = {}  # a fit that is trained again has a new name, but the same values
    redone = 0
    for attempt in attempts:
        stages = {stage.fit: stage for stage in attempt.stages}  # of one rank each
        seen = Counter[object]()
        for fit in (fit for fit in attempt.fits if fit.name in stages):
            values = tuple(fit.values.items())
            key = keys.setdefault(fit.name, (values, seen[values]))
            seen[values] += 1
            offset = fit.first_step if fit.is_plain_loop else 0  # its stage counts from 0 in each process
            first = stages[fit.name].first_step + offset
            last = stages[fit.name].next_step + offset
            redone += max(0, min(last, furthest[key]) - first)
            furthest[key] = max(furthest[key], last)
    return redone


def _obstacle(attempt: Attempt, earlier: Sequence[Attempt]) -> tuple[str, str] | None:
    """Say why another attempt would get no further, and what would help."""
    stages = [stage for stage in attempt.unfinished if stage.stage == "fit"]
    names = {stage.fit for stage in stages}
    fits = [fit for fit in attempt.fits if fit.name in names]
    if lost := next(filter(_would_be_trained_again, attempt.fits), None):
        why = f": {lost.flaw.removesuffix('.')}" if lost.flaw else ""
        return f"a fit that has finished would be trained again, since its end could not be saved{why}", _ONE_EACH
    if flawed := next(filter(_has_no_exact_progress, fits), None):
        return f"a restart would not be exact: {str(flawed.flaw).removesuffix('.')}", f"change that. Or {_MORE_MEMORY}"
    # A fit with no checkpoint would start anew among the files that it has written.
    have_checkpoints = all(fit.saved_step or fit.has_resumed for fit in fits)
    if have_checkpoints and any(fit.is_restorable and fit.saved_step > fit.first_step for fit in attempt.fits):
        return None  # a restart has the room that this fit took
    if not stages:
        return "it was in no fit that could be resumed", _MORE_MEMORY
    if any(stage.is_hopeless for stage in stages):
        return "its first steps do not fit", "give the job more memory, or make its model or its batches smaller"
    has_saved_alone = any(stage.checkpoint and stage.fit is None for stage in stages)
    if not has_saved_alone and not any(fit.saved_step > fit.first_step for fit in fits):
        return "it saved no progress", _MORE_MEMORY
    if fits and earlier and not _has_carried_on(attempt, earlier):
        folder = fits[0].folder
        if fits[0].is_plain_loop:
            advice = f'have the loop load guardtrain.latest_checkpoint({folder!r}), and save its step as "global_step"'
        else:
            advice = f"see that the script leaves {folder} as it is, and runs the same fits on each start"
        return "it did not carry on from the last checkpoint", advice
    return None


def _has_no_exact_progress(fit: FitReport) -> bool:
    """Tell whether each checkpoint of this start has a flaw. Another rank may have found the one of the last."""
    return fit.flaw is not None and (fit.exact_step <= fit.first_step or fit.exact_step == fit.flawed_step)


def _would_be_trained_again(fit: FitReport) -> bool:
    return fit.is_finished and not fit.is_restorable and not fit.is_plain_loop


def _has_carried_on(attempt: Attempt, earlier: Sequence[Attempt]) -> bool:
    if len(attempt.fits) != len(earlier[-1].fits):
        return True  # it has come to a later fit, or the script has passed over those that had finished
    began = {fit.name: fit.first_step for before in earlier for fit in before.fits}
    unfinished = (fit for fit in attempt.fits if not fit.is_finished)
    return any(fit.name in began and fit.first_step > began[fit.name] for fit in unfinished)


def _has_outrun_signal(attempt: Attempt) -> bool:
    """Tell whether the signal came as a fit was finishing, and the command has then run to its end."""
    has_held_it = any(stage.signal and stage.ending is Ending.FINISHED for stage in attempt.stages)
    was_late = has_held_it or any(fit.has_outrun_signal for fit in attempt.fits)
    return was_late and attempt.returncode == 0 and all(fit.is_finished for fit in attempt.fits)


def _hidden_ending(attempt: Attempt) -> Outcome | None:
    """Judge a command that gave status 0, although one of its fits had not finished."""
    unfinished = {fit.name for fit in attempt.fits if not fit.is_finished}
    stages = [stage for stage in attempt.stages if stage.fit in unfinished]
    # A script may try batch sizes or trials, and go on after one has failed.
    last = [stage for stage in stages if attempt.last_fit and stage.fit == attempt.last_fit.name]
    # It may take Ctrl-C for the wish to go on to its next fit.
    signalled = (stage for stage in stages if stage.signal and (stage.signal != signal.SIGINT or stage in last))
    if number := next((stage.signal for stage in signalled), None):
        return _by_signal(number)
    is_stopped = any(stage.ending is Ending.STOP for stage in stages)
    if is_stopped or any(stage.ending is Ending.OUT_OF_MEMORY for stage in last):
        headline = "the command ended with status 0, though a fit of it had stopped for lack of memory"
        return Outcome(CANNOT_GO_ON, headline, f"for a restart, {_LET_IT_THROUGH}", is_memory=True)
    if last and not any(stage.ending in (Ending.EXIT, Ending.FINISHED) for stage in last):
        return Outcome(_FAILED, "the command ended with status 0, though its last fit had failed", _LET_IT_THROUGH)
    return None


def _by_signal(number: int) -> Outcome:
    name = signal.Signals(number).name if number in signal.Signals.__members__.values() else f"signal {number}"
    return Outcome(SIGNALLED + number, f"{name} ended the job")
