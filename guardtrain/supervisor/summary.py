"""The last lines of `guardtrain run`: how the job ended, and what to do."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence

from guardtrain.common.cards import Card, Rows, format_count
from guardtrain.common.endings import Ending
from guardtrain.common.sizes import format_size
from guardtrain.common.text import terminal_text
from guardtrain.resume.attempt.paths import shown
from guardtrain.resume.ledger import FitReport
from guardtrain.supervisor.judge import Attempt, Outcome, steps_redone
from guardtrain.supervisor.protocol import StageReport, Supervision

_SUDDEN_ENDINGS = (None, Ending.OUT_OF_MEMORY, Ending.LOST_A_PROCESS)  # A stage that was killed has told of none.


def say(text: str) -> None:
    """Print a line of the run's own, on the standard error."""
    with contextlib.suppress(OSError):  # The terminal may have gone.
        print(terminal_text(f"guardtrain run: {text}"), file=sys.stderr, flush=True)


def summary(
    outcome: Outcome, attempts: Sequence[Attempt], run: Supervision | None = None, *, can_resume: bool = True
) -> Card:
    """Return the card that says how the job has ended, and what to do next. `run` has the command's own flags."""
    restarts = len(attempts) - 1
    is_guarded = any(attempt.stages or attempt.fits for attempt in attempts)
    watched = attempts[-1].watched
    if watched and not is_guarded:
        return Card.of(f"{outcome.headline}.", _watched_rows(attempts[-1]))
    rows: Rows = [("Restarts", _describe_restarts(attempts))]
    rows += _leak_rows(attempts, has_needed_help=bool(restarts) or outcome.is_memory)
    if not is_guarded:
        rows.append(
            ("Guard", "none ran. The guard needs an optimizer step, and guardtrain installed in the command's Python")
        )
    if any(stage.has_leaked for stage in watched):  # The command has also trained with no guard.
        rows += _log_rows(watched)
    rows.append(("Next", outcome.advice))
    if outcome.status and can_resume:
        rows.append(("Resume", _how_to_resume(attempts, run, is_refused=outcome.is_refusal)))
    return Card.of(f"{outcome.headline}.", rows)


def _describe_restarts(attempts: Sequence[Attempt]) -> str:
    """Count this command's restarts. What an earlier command of the job has lost after its checkpoint is not known."""
    restarts = len(attempts) - 1
    text = f"{restarts:,}"
    if restarts:
        text += f", with {format_count(steps_redone(attempts), 'step')} redone"
    resumed = [fit for fit in attempts[0].fits if fit.has_resumed and fit.first_step and not fit.refusal]
    if resumed:
        has_one_fit = all(len(attempt.fits) <= 1 for attempt in attempts)  # Each fit counts its own steps.
        where = f" at step {resumed[-1].first_step:,}" if has_one_fit else ""
        text += f". This command resumed the job{where}"
    return text


def _leak_rows(attempts: Sequence[Attempt], *, has_needed_help: bool) -> Rows:
    """Describe the latest leak that was diagnosed. Unless memory has ended an attempt, a mere growth is left out."""
    stages = (stage for attempt in reversed(attempts) for stage in attempt.stages)
    stage = next((stage for stage in stages if stage.diagnoses and (has_needed_help or stage.has_leaked)), None)
    if stage is not None:
        return _diagnosis_rows(stage, "Leak")
    if any(stage.ending is Ending.OUT_OF_MEMORY and stage.stage == "fit" for stage in attempts[-1].unfinished):
        return [("Fix", "lower the batch size. If only a few are too large, put `on_oom: skip` in --config")]
    return []


def _watched_rows(attempt: Attempt) -> Rows:
    """Describe a program that was only watched. A mere growth is left out, unless the program has died as it grew."""
    diagnosed = [stage for stage in reversed(attempt.watched) if stage.diagnoses]
    leaking = [stage for stage in diagnosed if stage.has_leaked]
    died_growing = [stage for stage in attempt.watched if stage.is_growing and stage.ending in _SUDDEN_ENDINGS]
    growing = [stage for stage in diagnosed if stage in died_growing]
    rows: Rows = []
    if leaking:
        rows += _diagnosis_rows(leaking[0], "Leak")
    elif growing and attempt.status:
        rows += _diagnosis_rows(growing[0], "Growth")
    if died_growing and attempt.status:
        rows.append(("Restart", "none, since the guard cannot save this program. For restarts, use guardtrain.Guard"))
    return rows + _log_rows(attempt.watched)


def _diagnosis_rows(stage: StageReport, name: str) -> Rows:
    # A growth that was cured has no steps left, and may be the largest.
    found = next((found for found in stage.diagnoses if found.steps_left is not None), stage.diagnoses[0])
    cause = "native code" if found.cause == "native" else found.cause.replace("_", " ")
    what = f"{format_size(found.bytes_per_step)} a step in {found.holder or cause}"
    if found.location:
        what += f", at {found.location}"
    return [(name, what), ("Fix", found.advice)]


def _log_rows(watched: Sequence[StageReport]) -> Rows:
    """Give the command that reads each log of these stages, unless the log could not be written."""
    folders = dict.fromkeys(stage.watched_in for stage in watched if stage.watched_in)
    written = [folder for folder in folders if "://" in folder or os.path.isdir(folder)]
    return [("Log", f"guardtrain report {shlex.quote(shown(folder))}") for folder in written]


def _how_to_resume(attempts: Sequence[Attempt], run: Supervision | None, *, is_refused: bool) -> str | None:
    """Say where the job would resume, and which flags the command needs for that."""
    fits = [fit for attempt in attempts for fit in attempt.fits if fit.folder]
    finished = {fit.name for fit in fits if fit.is_finished}
    restorable = {fit.name for fit in fits if fit.is_restorable}
    saved = {fit.name: max(fit.first_step, fit.saved_step) for fit in fits if fit.saved_step or fit.has_resumed}
    fit = next((fit for fit in reversed(fits) if fit.name in saved and fit.name not in finished), None)
    if fit is not None:
        step = saved[fit.name]
        start = f"from step {step:,}"
        if step:
            start += f" (the steps up to {step - 1:,} are saved)"
    elif finished and finished <= restorable and not is_refused:
        fit = next(fit for fit in reversed(fits) if fit.name in finished)
        start = "after the last finished fit (no finished fit is trained again)"
    else:
        return None
    flags = _missing_flags(fit, run)
    again = f"again, with these flags added after `guardtrain run`: {shlex.join(flags)}" if flags else "again"
    if is_refused:
        return f"{start}, but only if you first undo what caused the refusal. Then run your command {again}"
    return f"{start}, by running the same command {again}"


def _missing_flags(fit: FitReport, run: Supervision | None) -> list[str]:
    """List the flags that a later command needs to find the fit, and that this command did not have."""
    flags = []
    if run is None or run.name != fit.job:
        flags += ["--name", fit.job]
    is_folder_fixed = run is not None and (run.dirpath is not None or fit.folder == run.default_dirpath)
    if not is_folder_fixed:  # The script may name a new folder on each start.
        flags += ["--dirpath", fit.folder]
    return flags
