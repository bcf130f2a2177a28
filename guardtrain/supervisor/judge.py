"""Judging how an attempt has ended, from its exit status and what its processes have told. It reads no file."""

import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from guardtrain.common.endings import SIGNALLED, Ending
from guardtrain.resume.ledger import FitReport
from guardtrain.supervisor.protocol import StageReport

CAN_RESUME = 75  # EX_TEMPFAIL: memory ended it, and a later start would get further
CANNOT_RESUME = 70  # EX_SOFTWARE: memory ended it, and starting again would not help, or would not be exact
_FAILED = 1

_MEMORY_ENDINGS = {Ending.STOP: "stopped at its memory limit", Ending.OUT_OF_MEMORY: "failed to allocate memory"}
_KILLED = "was killed while its memory grew"
_LET_IT_THROUGH = "let that error end the script. In a shell script, use `set -e -o pipefail`"
_ONE_EACH = "give each fit a command of its own, or give the job more memory"
_MORE_MEMORY = "fix the leak, or give the job more memory"


class Outcome(NamedTuple):
    """How an attempt has ended.

    Attributes:
        status: The exit status, if this attempt is the last. With `CAN_RESUME` a restart is due.
        headline: What has happened, as a sentence without its full stop.
        advice: What the user can do about it.
        is_memory: Whether memory has ended it.
        is_refusal: Whether the guard has refused to resume it, so that the same command would be refused again.
    """

    status: int
    headline: str
    advice: str | None = None
    is_memory: bool = False
    is_refusal: bool = False


class _Obstacle(NamedTuple):
    """Why another attempt would get no further, and what would help."""

    reason: str
    advice: str


@dataclass(frozen=True)
class Attempt:
    """One start of the command.

    Attributes:
        returncode: The command's exit status, or minus the number of the signal that killed it.
        signalled: The signal that has asked `guardtrain run` itself to end, if any.
        watched: The stages that were only watched. They cannot be resumed, so no rule here looks at them.
    """

    pid: int
    returncode: int
    stages: list[StageReport]
    fits: list[FitReport] = field(default_factory=list)
    signalled: int | None = None
    watched: list[StageReport] = field(default_factory=list)

    @property
    def status(self) -> int:
        """Return the exit status that a shell would give for the command."""
        return SIGNALLED - self.returncode if self.returncode < 0 else self.returncode

    @property
    def unfinished(self) -> list[StageReport]:
        """List each process's last stage, unless it or a stage that began later has finished."""
        last = {stage.pid: stage for stage in self.stages}
        finished = [at for at, stage in enumerate(self.stages) if stage.ending is Ending.FINISHED]
        later = self.stages[max(finished, default=-1) + 1 :]
        return [stage for stage in later if last[stage.pid] is stage]

    @property
    def last_fit(self) -> FitReport | None:
        return self.fits[-1] if self.fits else None


def judge(attempt: Attempt, earlier: Sequence[Attempt]) -> Outcome:
    """Decide how an attempt has ended. `earlier` are the run's attempts before it. The first rule that fits wins."""
    if attempt.signalled is not None and not _has_outrun_signal(attempt):
        return _by_signal(attempt.signalled)
    for fit in attempt.fits:
        if fit.refusal:
            return _by_refusal(attempt, fit)
    if ending := memory_ending(attempt):
        if obstacle := _obstacle(attempt, earlier):
            return not_started_again(ending, obstacle.reason, obstacle.advice)
        return Outcome(CAN_RESUME, f"the job {ending}", is_memory=True)
    for stage in attempt.unfinished:
        if stage.signal:
            return _by_signal(stage.signal)
    if attempt.returncode < 0:
        return _by_signal(-attempt.returncode)
    if attempt.returncode:
        return Outcome(attempt.status, f"the command ended with status {attempt.status}")
    return _hidden_ending(attempt) or Outcome(0, "the command finished")


def not_started_again(ending: str, reason: str, advice: str | None) -> Outcome:
    """Return the outcome of a job that memory has ended in the words of `ending`, and that cannot be restarted."""
    return Outcome(CANNOT_RESUME, f"the job {ending}, and is not started again: {reason}", advice, is_memory=True)


def memory_ending(attempt: Attempt) -> str | None:
    """Say how memory ended the attempt, if it did. A pipe or a `try` may have hidden that from its status."""
    stages = attempt.unfinished
    endings = {stage.ending for stage in stages}
    for ending, words in _MEMORY_ENDINGS.items():
        if ending in endings:
            return words
    if endings & {Ending.ERROR, Ending.EXIT} or not any(stage.is_growing for stage in stages):
        return None
    signals = {stage.signal for stage in stages if stage.ending is Ending.SIGNAL}
    if signals:
        # earlyoom sends SIGTERM to the largest process, and never to `guardtrain run`.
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
    keys: dict[str, object] = {}  # A fit that is trained again has a new name, but the same values.
    redone = 0
    for attempt in attempts:
        stages = {stage.fit: stage for stage in attempt.stages}  # One rank stands for all.
        seen = Counter[object]()
        for fit in attempt.fits:
            if fit.name not in stages:
                continue
            values = tuple(fit.values.items())
            key = keys.setdefault(fit.name, (values, seen[values]))
            seen[values] += 1
            offset = fit.first_step if fit.is_plain_loop else 0  # Its stage counts from 0 in each process.
            first = stages[fit.name].first_step + offset
            last = stages[fit.name].next_step + offset
            redone += max(0, min(last, furthest[key]) - first)
            furthest[key] = max(furthest[key], last)
    return redone


def _obstacle(attempt: Attempt, earlier: Sequence[Attempt]) -> _Obstacle | None:
    """Say why another attempt would get no further, and what would help."""
    stages = [stage for stage in attempt.unfinished if stage.stage == "fit"]
    names = {stage.fit for stage in stages}
    fits = [fit for fit in attempt.fits if fit.name in names]
    if obstacle := _inexactness(attempt, fits):
        return obstacle
    # A fit with no checkpoint would start anew among the files that it has written.
    have_checkpoints = all(fit.saved_step or fit.has_resumed for fit in fits)
    if have_checkpoints and any(fit.is_restorable and fit.saved_step > fit.first_step for fit in attempt.fits):
        return None  # A fit has finished in this attempt, so a restart has the room that it took.
    if not stages:
        return _Obstacle("memory ran out outside any fit that could be resumed", _MORE_MEMORY)
    if any(stage.is_hopeless for stage in stages):
        advice = "give the job more memory, or make its model or its batches smaller"
        return _Obstacle("even its first steps do not fit in memory", advice)
    has_saved_alone = any(stage.checkpoint and stage.fit is None for stage in stages)
    if not has_saved_alone and not any(fit.saved_step > fit.first_step for fit in fits):
        return _Obstacle("it saved no new checkpoint", _MORE_MEMORY)
    if fits and earlier and not _has_resumed(attempt, earlier):
        return _Obstacle("it did not resume from the last checkpoint", _how_to_find_the_checkpoint(fits[0]))
    return None


def _inexactness(attempt: Attempt, unfinished: Sequence[FitReport]) -> _Obstacle | None:
    """Say why a restart would not give the result of an uninterrupted run, if that is known."""
    for fit in attempt.fits:
        if _would_be_trained_again(fit):
            reason = "a fit that has finished would be trained again, since its end could not be saved"
            if fit.flaw:
                reason += f": {fit.flaw.removesuffix('.')}"
            return _Obstacle(reason, _ONE_EACH)
    for fit in unfinished:
        if _has_no_exact_progress(fit):
            reason = f"a restart would not be exact: {str(fit.flaw).removesuffix('.')}"
            return _Obstacle(reason, f"remove that cause. Or {_MORE_MEMORY}")
    return None


def _how_to_find_the_checkpoint(fit: FitReport) -> str:
    if fit.is_plain_loop:
        return f'have the loop load guardtrain.latest_checkpoint({fit.folder!r}), and save its step as "global_step"'
    return f"make sure that the script leaves {fit.folder} as it is, and runs the same fits on each start"


def _has_no_exact_progress(fit: FitReport) -> bool:
    """Tell whether each checkpoint of this start has a flaw. Another rank may have found a flaw in the last."""
    return fit.flaw is not None and (fit.exact_step <= fit.first_step or fit.exact_step == fit.flawed_step)


def _would_be_trained_again(fit: FitReport) -> bool:
    return fit.is_finished and not fit.is_restorable and not fit.is_plain_loop


def _has_resumed(attempt: Attempt, earlier: Sequence[Attempt]) -> bool:
    """Tell whether the attempt began further on than the earlier ones did."""
    if len(attempt.fits) != len(earlier[-1].fits):
        return True  # It has come to a later fit, or the script has passed over those that had finished.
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
    # A script may try batch sizes or settings, and continue after one has failed.
    last = [stage for stage in stages if attempt.last_fit and stage.fit == attempt.last_fit.name]
    for stage in stages:
        # A script may take Ctrl-C as a request to skip to its next fit.
        if stage.signal and (stage.signal != signal.SIGINT or stage in last):
            return _by_signal(stage.signal)
    is_stopped = any(stage.ending is Ending.STOP for stage in stages)
    if is_stopped or any(stage.ending is Ending.OUT_OF_MEMORY for stage in last):
        headline = "the command ended with status 0, though one of its fits had stopped for lack of memory"
        return Outcome(CANNOT_RESUME, headline, f"for a restart, {_LET_IT_THROUGH}", is_memory=True)
    if last and not any(stage.ending in (Ending.EXIT, Ending.FINISHED) for stage in last):
        return Outcome(_FAILED, "the command ended with status 0, though its last fit had failed", _LET_IT_THROUGH)
    return None


def _by_refusal(attempt: Attempt, fit: FitReport) -> Outcome:
    headline = f"the job was refused: {str(fit.refusal).removesuffix('.')}"
    if fit.is_name_unavailable:  # That has nothing to do with memory or with exactness.
        return Outcome(attempt.status or _FAILED, headline)
    return Outcome(CANNOT_RESUME, headline, is_refusal=True)


def _by_signal(number: int) -> Outcome:
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return Outcome(SIGNALLED + number, f"{name} ended the job")
