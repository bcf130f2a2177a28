"""Every reason for which a fit is refused, and the exception that refuses it.

A resume is exact, or it is refused. A refusal keeps the checkpoint, and says what to change. There are three kinds:

- A *refusal* is a whole message for `JobRefused`.
- A *flaw* says why no resume from one checkpoint would be exact. It is found at the save, and is stored in the state
  file. If no earlier checkpoint is free of flaws, `inexact` makes a refusal of it.
- A `DataProblem` is found while the data is replayed. It is a refusal if the resume has to be exact, or else a notice.

The checks are in `choosing` (which fit, which checkpoint), `exact.follower` (flaws at a save), `exact.restorer` (the
ranks, and the program at a restart) and `position.replay` (the data).

Two subpackages word the flaws that only they can name: `state` those of one value (`CannotSave`, `LeftBehind`), and
`attempt` those of one of the script's files (`FilesDiffer`).
"""

from collections.abc import Iterable
from typing import NamedTuple

from guardtrain.resume.identity import ChangedValue, in_words


class JobRefused(RuntimeError):
    """The guard does not let a fit run, since its result would be wrong, or it would damage another job."""


class NameUnavailable(JobRefused):
    """Another live job has this job's name, or it cannot be told whether one has."""


# This follows advice that helps only a new job, because the refused job has already done what cannot be repeated.
THEN_START_OVER = "Then start over, under another name if the job has one"
# This follows the same advice in a later run of the job, whose script may have been fixed already.
THEN_USE_A_NEW_NAME = "Then start over under a new --name: this saved job cannot resume, even with the script fixed"


# Refusals while the fit and its checkpoint are chosen


def name_in_use(name: str, folder: str) -> str:
    return f"a job that is still running has the name {name!r} in {folder}. Wait for its end, or use another name."


def folder_unusable(name: str, folder: str, error: OSError) -> str:
    return f"the job {name!r} cannot use its folder {folder} ({error}). Fix that, or use another dirpath."


def name_lost(name: str, folder: str) -> str:
    return f"another job has taken the name {name!r} in {folder}, while this job was not responding."


def edited_source(paths: Iterable[str]) -> str:
    """Say why a job whose source was edited is not restarted. `guardtrain run` says it too, before a restart."""
    edited = in_words(map(ChangedValue, dict.fromkeys(paths)))
    return f"{edited} changed while the job ran, so a restart would run other code on its weights."


def other_settings(changed: Iterable[ChangedValue]) -> str:
    return (
        f"the restarted fit differs in {in_words(changed)}, so it would resume from another experiment's weights. "
        "If that value is random, seed the script."
    )


def ranks_differ(difference: str) -> str:
    return (
        f"The ranks would resume from different steps: {difference}. Keep the checkpoints on storage that all "
        "nodes share, or copy the latest to each node. Then start again. No checkpoint has been changed."
    )


def folder_of_skipped_fit(folder: str) -> str:
    return (
        f"the script has skipped a finished fit, and the next fit would overwrite its logs in {folder}. "
        "Take out the check that skips finished fits, and run the same command again: the guard skips them by itself."
    )


def unsupported_version(flaw: str) -> str:
    """Word the refusal of any resume, for a flaw that `missing_names` has given."""
    return (
        f"the fit cannot resume exactly, since {flaw} The checkpoint is kept. Try a newer guardtrain. To continue "
        "anyway, pass the checkpoint as ckpt_path to a fit that has no `resume` and is not under `guardtrain run`."
    )


def inexact(flaw: str, path: str | None = None) -> str:
    """Word the refusal of a checkpoint that has a flaw."""
    source = f" from {path}" if path else ""
    return (
        f"the fit cannot resume exactly{source}, since {flaw} The checkpoint is kept. To start over, give the job "
        "another name. To continue inexactly, use another name and pass the checkpoint as ckpt_path."
    )


def with_checkpoint(refusal: str, path: str | None) -> str:
    """Add the checkpoint's path to a refusal that advises passing it as `ckpt_path`."""
    if path and "as ckpt_path" in refusal:
        return f"{refusal} The checkpoint's path is {path}."
    return refusal


# Refusals while the state is restored


def built_differently(paths: Iterable[str]) -> str:
    listed = in_words(map(ChangedValue, dict.fromkeys(paths)))
    return inexact(
        f"the script has built {listed} differently this time. If that value is random, seed the script. "
        "If it comes from a file, keep the file as it was."
    )


def other_world_size(before: int, now: int) -> str:
    return inexact(f"the checkpoint is from a world size of {before}, not {now}.")


def damaged_file(path: str) -> str:
    return inexact(f"{path} is damaged.")


def best_model_gone(path: str) -> str:
    return inexact(f"its best model, {path}, is missing. Do not clear or move that folder.")


def uses_what_was_left_behind(error: BaseException) -> str:
    return inexact(f"it uses something that was not restored: {error}.")


# Flaws

STATE_MISSING = "the checkpoint's state file is missing, as happens if the fit had no `resume`, or was killed mid-save."
STATE_DAMAGED = "the checkpoint's state file is damaged."
STATE_DAMAGED_OR_LATER = "the checkpoint's state file is damaged, or is from a newer guardtrain."
STATE_UNREADABLE = "the guard could not read the program's state."
SHARDED_BEFORE_A_STEP = "the checkpoint was saved before a step, and its weights are sharded."
LOADER_MOVED_IN_STEP = "the checkpoint was saved in mid-step, when the loader had moved past that step's batches."
LOGGED_IN_STEP = "the checkpoint was saved in mid-step, when self.log may have counted that step already."
SOME_LOADERS_STATEFUL = "only some of its loaders have a state_dict, and one has no length. Give each of them one."


def on_rank(rank: int, flaw: str) -> str:
    return f"on rank {rank}, {flaw}"


def missing_names(names: Iterable[str]) -> str:
    return f"the installed version has no {', '.join(names)}."


def changed_in_step(path: str) -> str:
    return f"the checkpoint was saved in mid-step, when that step may have changed {path} already."


def changed_in_validation(path: str) -> str:
    return f"the checkpoint was saved in a validation run, which had changed {path} already."


def not_replayable(obstacle: str) -> str:
    return f"{obstacle}, so the data cannot be resumed in the middle of an epoch."


def save_failed(error: Exception) -> str:
    return f"the program's state could not be saved ({type(error).__name__}: {error})."


# Obstacles to a replay of the data

FETCHES_ITS_OWN_BATCHES = "training_step fetches its own batches"
LOADER_NOT_FOLLOWED = "the guard did not see the DataLoader start its epoch"
LOADER_OUT_OF_ORDER = "the DataLoader has in_order=False"
POSITION_NOT_STORED = "the checkpoint lacks the loader's place in the data"


# Problems with the data


class DataProblem(NamedTuple):
    """Something that keeps the data or the generators from their saved position.

    Attributes:
        outcome: What follows from it in a resume that need not be exact. It continues the sentence of `what`.
        advice: What to change, if the resume is refused for it.
    """

    what: str
    outcome: str
    advice: str | None = None

    @property
    def notice(self) -> str:
        return self.what + self.outcome

    @property
    def refusal(self) -> str:
        if self.advice is None:
            return inexact(f"{self.what}.")
        return inexact(f"{self.what}. {self.advice}.")


DATA_RESTARTS = ". For the rest of this epoch, the data starts again from its first batch."
EPOCH_RESTARTS = ", so this epoch starts again. No sample is lost, but some come twice."
NO_GENERATORS = ", so the random generators are not restored."
_GIVE_IT_A_STATE = (
    "Fix the stream. Or give the loader a state_dict and a load_state_dict, as torchdata's StatefulDataLoader has"
)
_SEED_ITS_ORDER = "Draw its order from a seeded generator of its own, or give the loader a state_dict"

DATA_ENDS_EARLY = DataProblem(
    "the data ends before the place that the checkpoint had reached", DATA_RESTARTS, _GIVE_IT_A_STATE
)
STREAM_LEAKS = DataProblem(
    "the stream takes more memory the further it is read. Reading up to the checkpoint's batch would not fit",
    DATA_RESTARTS,
    _GIVE_IT_A_STATE,
)
DATA_DIFFERS = DataProblem(
    "the loader yields other batches than before the resume",
    f". The rest of this epoch may repeat some samples and miss others. {_SEED_ITS_ORDER}.",
    _SEED_ITS_ORDER,
)
SPLIT_DIFFERS = DataProblem(
    "the dataset is split differently than before the resume",
    ". Validation samples may have been trained on. Seed the script before it splits its data.",
)
SAVED_IN_STEP = DataProblem(
    "the checkpoint was saved in mid-step", ". The step is run again, with other random numbers."
)
ENDLESS_EPOCH = f"{STREAM_LEAKS.what}, so this epoch would never end. {_GIVE_IT_A_STATE}."


def world_size_changed(before: int, now: int, outcome: str) -> DataProblem:
    return DataProblem(f"the checkpoint is from a world size of {before}, not {now}", outcome)


def sizes_changed(changes: str) -> DataProblem:
    advice = "To resume, first undo the change to the dataset, the batch size or the loader"
    return DataProblem(f"the training data differs from the checkpoint's in {changes}", EPOCH_RESTARTS, advice)


def rank_took_no_part(rank: int) -> DataProblem:
    return DataProblem(
        f"rank {rank} did not take part in saving the checkpoint", ", so its random generators are not restored."
    )
