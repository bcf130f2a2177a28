"""The last lines of `guardtrain run`: how the job ended, and what to do."""

import contextlib
import shlex
import sys
from collections.abc import Sequence

from guardtrain.common.cards import Card, Rows, format_count
from guardtrain.common.endings import Ending
from guardtrain.common.sizes import format_size
from guardtrain.common.text import terminal_text
from guardtrain.supervisor.judge import Attempt, Outcome, steps_redone


def say(text: str) -> None:
    """Print a line of the run's own, on the standard error."""
    with contextlib.suppress(OSError):  # The terminal may have gone.
        print(terminal_text(f"guardtrain run: {text}"), file=sys.stderr, flush=True)


def summary(outcome: Outcome, attempts: Sequence[Attempt], *, can_resume: bool = True) -> Card:
    """Return the card that says how the job has ended, and what to do next."""
    restarts = len(attempts) - 1
    rows: Rows = [("Restarts", f"{restarts:,}, with {format_count(steps_redone(attempts), 'step')} redone")]
    rows += _leak_rows(attempts, has_needed_help=bool(restarts) or outcome.is_memory)
    if not any(attempt.stages or attempt.fits for attempt in attempts):
        rows.append(("Guard", "none ran. It needs a Lightning Trainer, and guardtrain in the command's own Python"))
    rows.append(("Next", outcome.advice))
    if outcome.status and can_resume:
        rows.append(("Resume", _how_to_resume(attempts)))
    return Card.of(f"{outcome.headline}.", rows)


def _leak_rows(attempts: Sequence[Attempt], *, has_needed_help: bool) -> Rows:
    """Describe the latest leak that was diagnosed. Unless memory has ended an attempt, a mere growth is left out."""
    stages = (stage for attempt in reversed(attempts) for stage in attempt.stages)
    stage = next((stage for stage in stages if stage.diagnoses and (has_needed_help or stage.has_leaked)), None)
    if stage is not None:
        # A growth that was cured has no steps left, and may be the largest.
        leak = next((found for found in stage.diagnoses if found.steps_left is not None), stage.diagnoses[0])
        what = f"{format_size(leak.bytes_per_step)} a step in {leak.holder or leak.cause.replace('_', ' ')}"
        if leak.location:
            what += f", at {leak.location}"
        return [("Leak", what), ("Fix", leak.advice)]
    if any(stage.ending is Ending.OUT_OF_MEMORY and stage.stage == "fit" for stage in attempts[-1].unfinished):
        return [("Fix", "lower the batch size. If only a few are too large, put `on_oom: skip` in --config")]
    return []


def _how_to_resume(attempts: Sequence[Attempt]) -> str | None:
    """Give the flags that resume the latest fit which has a checkpoint, and has not finished."""
    fits = [fit for attempt in attempts for fit in attempt.fits if fit.folder]
    finished = {fit.name for fit in fits if fit.is_finished}
    saved = {fit.name: max(fit.first_step, fit.saved_step) for fit in fits if fit.saved_step or fit.has_resumed}
    fit = next((fit for fit in reversed(fits) if fit.name in saved and fit.name not in finished), None)
    if fit is None:
        return None
    flags = ["--name", fit.job, "--dirpath", fit.folder]  # The script may name a new folder on each start.
    return f"from step {saved[fit.name]:,}, by the same command with: guardtrain run {shlex.join(flags)}"
