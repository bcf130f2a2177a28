"""What the guard says when a fit carries on, starts anew, or is refused."""

import shlex
from collections.abc import Iterable

from guardtrain.resume.identity import Change, in_words
from guardtrain.resume.records import FitRecord

_AS_LIGHTNING_DOES = (
    "The checkpoint is kept. To start anew, give the job another name. To go on all the same, pass the checkpoint as "
    "ckpt_path too."
)


def name_in_use(name: str, folder: str) -> str:
    return f"a job that is still running has the name {name!r} in {folder}. Wait for its end, or use another name."


def folder_unusable(name: str, folder: str, error: OSError) -> str:
    return f"the job {name!r} cannot use its folder {folder} ({error}). Mend that, or give it another dirpath."


def name_lost(name: str, folder: str) -> str:
    return f"another job has taken the name {name!r} in {folder}, while this one gave no sign of life."


def edited_source(paths: Iterable[str]) -> str:
    edited = in_words(map(Change, dict.fromkeys(paths)))
    return f"{edited} changed while the job ran, so a restart would run other code on its weights."


def other_settings(changed: Iterable[Change]) -> str:
    return (
        f"the restarted fit differs in {in_words(changed)}, so it would carry on from another experiment's weights. "
        "If the script draws that by chance, give it a seed."
    )


def other_start(record: FitRecord, folder: str, differences: list[Change]) -> str:
    reason = f"differs in {in_words(differences)}" if differences else "is of another job"
    return (
        f"an interrupted fit in {folder} {reason}, so this one starts anew. "
        f"To carry that one on all the same, use resume={record.job!r}."
    )


def starts_anew(name: str, folder: str) -> str:
    return f"the job {name!r} has no checkpoint of its first fit in {folder}, so that starts from its beginning."


def left_alone(record: FitRecord, folder: str) -> str:
    return (
        f"an interrupted job in {folder} is left alone, and this one starts anew. "
        f"To carry that one on, use: guardtrain run --name {shlex.quote(record.job)} -- COMMAND"
    )


def not_this_jobs(path: str) -> str:
    return f"Lightning's {path} is not known to be this job's, so it is not loaded. To load it, pass it as ckpt_path."


def not_loadable(path: str, record: FitRecord, changed: list[Change]) -> str:
    since = f" Changed since: {in_words(changed)}." if changed else ""
    return f"the job {record.job!r} cannot load its checkpoint {path}.{since} To start anew, use another name."


def inexact(flaw: str, path: str | None = None) -> str:
    source = f" from {path}" if path else ""
    return f"the fit cannot carry on exactly{source}, since {flaw} {_AS_LIGHTNING_DOES}"


def differs(paths: Iterable[str]) -> str:
    listed = in_words(map(Change, dict.fromkeys(paths)))
    return inexact(
        f"this start has built {listed} differently. If the script draws that by chance, give it a seed. "
        "If it reads that from a file, keep the file as it was."
    )


def goes_back(path: str, flaw: str) -> str:
    return f"{path} is passed over, since {flaw} An earlier checkpoint is used."


def not_restored(path: str) -> str:
    return (
        f"the fit resumes from {path} as Lightning does. Attributes and globals that the fit had changed, "
        "requires_grad and pending gradients are not restored. "
        "A job with `resume`, or under `guardtrain run`, keeps them."
    )


def passed_over(paths: Iterable[str], *, has_earlier: bool) -> str:
    outcome = "The one before is used" if has_earlier else "There is none before, so the fit starts anew"
    return f"{', '.join(paths)} is damaged, or is no longer as this job wrote it. {outcome}."
