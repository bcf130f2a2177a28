"""What the guard says when a fit resumes or starts anew. The words of a refusal are in `refusals`."""

import logging
import shlex
from collections.abc import Iterable, Sequence

from guardtrain.common.cards import Card
from guardtrain.common.message import Message
from guardtrain.resume.identity import ChangedValue, in_words
from guardtrain.resume.records import FitRecord


def other_start(record: FitRecord, folder: str, differences: list[ChangedValue]) -> str:
    reason = f"differs in {in_words(differences)}" if differences else "belongs to another job"
    return (
        f"an interrupted fit in {folder} {reason}, so this fit starts from scratch. "
        f"To resume the interrupted fit anyway, use resume={record.job!r}."
    )


def new_job(name: str, folder: str) -> str:
    return f"a new job named {name!r} starts from scratch, because no job of that name is unfinished in {folder}."


def starts_anew(name: str, folder: str) -> str:
    return f"the job {name!r} has no checkpoint of its first fit in {folder}, so it starts from scratch."


def left_alone(record: FitRecord, folder: str) -> str:
    return (
        f"an interrupted job in {folder} is left alone, and this job starts from scratch. "
        f"To resume the interrupted job, use: guardtrain run --name {shlex.quote(record.job)} -- COMMAND"
    )


def not_this_jobs(path: str) -> str:
    return f"Lightning's {path} is not known to be this job's, so it is not loaded. To load it, pass it as ckpt_path."


def not_loadable(path: str, record: FitRecord, changed: list[ChangedValue]) -> str:
    since = f" Changed since: {in_words(changed)}." if changed else ""
    return f"the job {record.job!r} cannot load its checkpoint {path}.{since} To start over, use another name."


def goes_back(path: str, flaw: str) -> str:
    return f"{path} is skipped, since {flaw} An earlier checkpoint is used."


def resumed(
    path: str,
    step: int,
    *,
    changes: Sequence[ChangedValue],
    accepted: Iterable[str],
    dropped: Iterable[str],
    overruled: Sequence[ChangedValue],
    has_position: bool,
    had_finished: bool,
) -> Message:
    """Make the card of a resume.

    Args:
        changes: What differs in the fit's identity, and `accepted` the paths of the other values that differ.
        dropped: The paths of saved state for which the script no longer has a place.
        overruled: The optimizers' changed settings, whose earlier values the checkpoint brings back.
    """
    named = {change.name for change in changes}
    others = [ChangedValue(name) for name in dict.fromkeys(accepted) if name not in named]
    rows = [
        ("From", path),
        ("Changed", in_words([*changes, *others])),
        ("Dropped", in_words(map(ChangedValue, dict.fromkeys(dropped)))),
    ]
    if overruled:
        rows.append(("Not used", f"the checkpoint restores the earlier {in_words(overruled)}"))
    if not has_position:
        rows.append(("Data", "the checkpoint lacks the loader's place in the data, so the epoch may start again"))
    headline = f"resuming this job's interrupted fit at step {step:,}."
    if had_finished:
        headline = f"this fit had finished at step {step:,}, so it is restored, and is not trained again."
    level = logging.WARNING if overruled else logging.INFO
    return Message("resume", Card.of(headline, rows), level=level, checkpoint=path, on_all_ranks=True)


def not_restored(path: str) -> str:
    return (
        f"the fit resumes from {path} as Lightning does. Attributes and globals that the fit had changed, "
        "requires_grad and pending gradients are not restored. "
        "A job with `resume`, or under `guardtrain run`, keeps them."
    )


def passed_over(paths: Iterable[str], *, has_earlier: bool) -> str:
    outcome = (
        "An earlier checkpoint is used" if has_earlier else "There is no earlier one, so the fit starts from scratch"
    )
    return f"{', '.join(paths)} is damaged, or has changed since this job wrote it. {outcome}."
