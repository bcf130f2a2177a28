"""Having a fit load the checkpoint that was chosen for it, and the same one on every rank.

Lightning loads a checkpoint before it makes the optimizers. But under `resume=True` their settings decide too whether
an interrupted fit is this one. So where all else agrees, the load waits until they are made, as it does under FSDP.
"""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint import find
from guardtrain.common import console
from guardtrain.common.faults import Faults, Feature
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals.loading import Restore
from guardtrain.integrations.lightning.resume import fit_identity
from guardtrain.integrations.lightning.resume.restoring import Postponed
from guardtrain.ranks.polls import Polls, first_of, wait_for
from guardtrain.ranks.store import JobStore, RanksApart
from guardtrain.resume import words
from guardtrain.resume.attempt import current
from guardtrain.resume.choose import Choice, Chooser
from guardtrain.resume.job import JobRefused
from guardtrain.resume.journal import Journal

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Answer = dict[str, Any]  # rank 0's, as it travels: a "choice", a "refusal", or that it "waits" for the optimizers


class ResumeCheck:
    """Steps into one fit, from its `setup` until it has its checkpoint and its optimizers.

    Args:
        notices: For the session to give, once there is one.
        unload_data: Undoes the making of the training loaders.

    Attributes:
        has_met_all_ranks: Whether every rank is known to have a guard that takes part.
        postponed: The checkpoint, if it has a state file, and so is loaded only just before the first epoch.
    """

    def __init__(
        self, trainer: "Trainer", journal: Journal, faults: Faults, notices: list[str], unload_data: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._journal = journal
        self._faults = faults
        self._notices = notices
        self._unload_data = unload_data
        self.has_met_all_ranks = trainer.world_size == 1
        self.postponed: Postponed | None = None
        self._store = JobStore()
        self._polls: Polls | None = None
        self._chooser: Chooser | None = None
        self._optimizers: dict[str, str] | None = None
        self._restore_later: Callable[[], None] | None = None
        self._has_waited = False
        if trainer.world_size > 1:
            self._faults.isolate(Feature.RESUMING, self._join)
        self._undo = [
            lightning_loading.around_restoring(trainer, self._restore),
            lightning_loading.after_optimizers(trainer, self._after_optimizers),
        ]

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._store.close()

    def _join(self) -> None:
        """Join already, since building a large model may take one rank much longer than another."""
        with contextlib.suppress(RanksApart):
            self._polls = Polls(self._store, self._trainer.global_rank, self._trainer.world_size)
            self._store.heartbeat = self._polls.heartbeat

    def _restore(self, usual: Restore, given: Any, weights_only: bool | None) -> None:
        """Raise `JobRefused` or `ValueError`, on every rank, if the fit must not run."""
        if self._journal.choice is not None or lightning_saving.is_tuning(None):
            usual(given, weights_only)
            return
        current.before_choosing()
        lightnings = given if lightning_loading.is_picked_for_slurm(self._trainer, given) else None
        # That may be any job's which has run in the folder. If it is this fit's own, its record lists it.
        wanted = None if lightnings and self._journal.job.resumes else given
        answer = self._faults.isolate(Feature.RESUMING, self._answer_of_rank_zero, wanted) or {}
        if "waits" in answer:
            self._has_waited = True
            self._restore_later = partial(self._restore, usual, given, weights_only)
            return
        if "refusal" in answer:
            raise JobRefused(answer["refusal"])
        choice = Choice.from_plain_data(answer["choice"]) if "choice" in answer else None
        if choice is not None:
            self._faults.isolate(Feature.RECORD, self._journal.follow, choice)
        path = (choice and choice.path) or self._later_than_lightnings(lightnings) or wanted
        if lightnings and not path:
            self._notices.append(words.not_this_jobs(str(lightnings)))
        if difference := self._faults.isolate(Feature.RESUMING, self._compare_ranks, path):
            raise ValueError(
                f"The ranks would resume from different steps: {difference}. Keep the checkpoints on storage that all "
                "nodes share, or copy the latest to each node. Then start again. No checkpoint has been changed."
            )
        self._store.close()
        if choice is not None and choice.has_state:
            self.postponed = Postponed(str(path), False if weights_only is None else weights_only)
            path = choice.origin
            choice = None  # that file is the user's, and is loaded as it was the first time
        if self._has_waited and path:
            self._unload_data()
        self._load(usual, path, weights_only, choice)
        self._note_optimizers()

    def _load(self, usual: Restore, path: Any, weights_only: bool | None, choice: Choice | None) -> None:
        if choice is None or choice.earlier is None or not path:
            usual(path, weights_only)
            return
        try:
            with lightning_loading.mapping_into_memory(self._trainer, str(path)):
                usual(path, False if choice.is_trusted and weights_only is None else weights_only)
        except Exception:
            if choice.path and self._trainer.is_global_zero:
                console.show(words.not_loadable(choice.path, choice.record, self._journal.changes), logging.WARNING)
            raise

    def _after_optimizers(self) -> None:
        trainer = self._trainer
        if self._optimizers is not None:
            return
        self._optimizers = self._faults.isolate(Feature.RECORD, fit_identity.optimizers_of, trainer) or {}
        restore, self._restore_later = self._restore_later, None
        if restore is None:
            self._note_optimizers()
            return
        parameters = list(trainer.lightning_module.parameters())
        restore()
        if list(map(id, parameters)) != list(map(id, trainer.lightning_module.parameters())):
            trainer.strategy.setup_optimizers(trainer)  # the model's `on_load_checkpoint` has replaced some

    def _note_optimizers(self) -> None:
        if self._optimizers is not None:
            self._journal.note_optimizers(self._optimizers)

    def _answer_of_rank_zero(self, given: Any) -> Answer | None:
        """A fault in choosing must not keep rank 0 from the round."""
        answer = partial(self._faults.isolate, Feature.CHOOSING_CHECKPOINT, self._own_answer, given)
        own = answer() if self._trainer.is_global_zero else None
        if self._polls is not None:
            try:
                return wait_for(self._polls.all_reduce("fit", own, first_of))  # type: ignore[no-any-return]
            except RanksApart as apart:
                self._polls = None
                self._note_apart(apart, given)
        return own or answer()

    def _own_answer(self, given: Any) -> Answer:
        trainer = self._trainer
        if self._chooser is None:
            identity = fit_identity.identity_of(trainer, self._journal.job)
            self._chooser = self._journal.chooser(identity, lightning_loading.given_checkpoint(trainer, given))
        if self._optimizers is not None:
            self._chooser.note_optimizers(self._optimizers)
        elif self._chooser.needs_optimizers():
            return {"waits": True}
        try:
            return {"choice": self._chooser.choose().as_plain_data()}
        except JobRefused as refusal:
            self._journal.note_refusal(refusal)
            return {"refusal": str(refusal)}

    def _later_than_lightnings(self, path: Any) -> str | None:
        """Without `resume`, still prefer the guard's later checkpoint to the one that Lightning saved for Slurm."""
        if not path or self._journal.job.resumes:
            return None
        return self._faults.isolate(Feature.CHOOSING_CHECKPOINT, self._find_later, str(path))

    def _find_later(self, path: str) -> str | None:
        if later := find.later_of_the_same_job(path, self._journal.job.folder):
            self._notices.append(f"resuming from {later}, which has come further than Lightning's {path}.")
        return later

    def _note_apart(self, apart: RanksApart, path: Any) -> None:
        if path:
            self._notices.append(f"the guard cannot check that all ranks resume from this step, since {apart}.")

    def _compare_ranks(self, path: Any) -> str | None:
        if self._polls is None:
            return None
        step = None
        if path and not lightning_saving.loads_rank_zeros_path(self._trainer):
            with contextlib.suppress(Exception):  # Lightning is about to say what is wrong with it
                step = find.step_of(str(path))
        own = [self._trainer.global_rank, str(path) if path else None, step]
        try:
            difference = wait_for(self._polls.all_reduce("resume", own, _first_difference))
        except RanksApart as apart:
            self._note_apart(apart, path)
            return None
        self.has_met_all_ranks = True
        self._store.heartbeat = None
        with contextlib.suppress(RanksApart):
            wait_for(self._polls.leave())
        return difference  # type: ignore[no-any-return]


def _first_difference(starts: list[Any]) -> str | None:
    def in_words(rank: int, path: str | None, step: int | None) -> str:
        where = "no checkpoint" if path is None else path if step is None else f"step {step:,} ({path})"
        return f"rank {rank} from {where}"

    known = [each for each in starts if each[2] is not None]
    for alike, key in ((starts, lambda each: each[1] is None), (known, lambda each: each[2])):
        if other := next((each for each in alike if key(each) != key(alike[0])), None):
            return f"{in_words(*alike[0])}, and {in_words(*other)}"
    return None
