"""Having a fit load the checkpoint that was chosen for it, and the same one on every rank.

Lightning loads a checkpoint before it makes the optimizers. But under `resume=True` their settings decide too whether
an interrupted fit is this one. So where all else agrees, the load waits until they are made, as it does under FSDP.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.checkpoint import find
from guardtrain.common.faults import Feature
from guardtrain.integrations.lightning.features import StageFeatures
from guardtrain.integrations.lightning.internals import loading, moments, saving
from guardtrain.integrations.lightning.internals.moments import Restore
from guardtrain.integrations.lightning.resume import identify
from guardtrain.patching.patches import Patches
from guardtrain.resume import refusals, words
from guardtrain.resume.attempt import current
from guardtrain.resume.choosing.agreement import RankAgreement
from guardtrain.resume.choosing.chooser import Choice, Chooser
from guardtrain.resume.keeper import RecordKeeper
from guardtrain.resume.refusals import JobRefused

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Answer = dict[str, Any]  # rank 0's, as it travels: a "choice", a "refusal", or that it "waits" for the optimizers


class Postponed(NamedTuple):
    """A checkpoint that has a state file, and is to be loaded just before the first epoch."""

    path: str
    weights_only: bool


class CheckpointPicker:
    """Picks the checkpoint of one fit, between its `setup` and its `on_fit_start`.

    Args:
        unload_data: Undoes the making of the training loaders.
        unsupported: The flaw for which every resume is refused, if the installed versions lack a name that it needs.

    Attributes:
        ranks: The ranks' agreement on the checkpoint.
        postponed: The checkpoint, if it has a state file, and so is loaded only just before the first epoch.
    """

    def __init__(
        self,
        trainer: "Trainer",
        keeper: RecordKeeper,
        features: StageFeatures,
        unload_data: Callable[[], None],
        unsupported: str | None,
    ) -> None:
        self._trainer = trainer
        self._keeper = keeper
        self._faults = features.faults
        self._tell = features.tell
        self._unload_data = unload_data
        self._unsupported = unsupported
        self.ranks = RankAgreement(trainer.global_rank, trainer.world_size, features.tell)
        self.postponed: Postponed | None = None
        self._chooser: Chooser | None = None
        self._optimizers: dict[str, str] | None = None
        self._restore_later: Callable[[], None] | None = None
        self._has_waited = False
        self._is_closed = False
        self._faults.isolate(Feature.RESUMING, self.ranks.join)

    def hook(self, patches: Patches) -> None:
        """Step in where Lightning loads its checkpoint."""
        moments.around_restoring(self._trainer, patches, self._restore)
        moments.after_optimizers(self._trainer, patches, self._after_optimizers)

    def choose_without_loading(self) -> None:
        """Give the fit its record where the guard cannot `hook` in. Raise `JobRefused` if it would have to resume.

        The fit is then described at `setup`, which is sooner than usual. So under `resume=True` it differs from a fit
        that another version has recorded, and starts anew.
        """
        self._optimizers = {}  # so any that an interrupted fit had count as the same
        current.before_choosing()
        self._follow(self._ask_rank_zero(None))
        self._compare_ranks(None)

    def close(self) -> None:
        """Leave any later load to Lightning."""
        self._is_closed = True
        self.ranks.close()

    def _restore(self, usual: Restore, given: Any, weights_only: bool | None) -> None:
        """Load the chosen checkpoint. Raise `JobRefused` or `ValueError`, on every rank, if the fit must not run."""
        if self._is_closed or self._keeper.choice is not None or saving.is_tuning(None):
            usual(given, weights_only)
            return
        current.before_choosing()
        slurms = given if loading.is_picked_for_slurm(self._trainer, given) else None
        # Slurm's checkpoint may be any job's that has run in the folder. If it is this fit's own, the record lists it.
        wanted = None if slurms and self._keeper.job.resumes else given
        answer = self._ask_rank_zero(wanted)
        if "waits" in answer:
            self._has_waited = True
            self._restore_later = partial(self._restore, usual, given, weights_only)
            return
        choice = self._follow(answer)
        chosen = choice.path if choice else None
        path = chosen or self._later_than_slurms(slurms) or wanted
        if slurms and not path:
            self._tell(words.not_this_jobs(str(slurms)))
        self._compare_ranks(path)
        if choice is not None and choice.has_state:
            self.postponed = Postponed(str(path), weights_only=bool(weights_only))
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
        if choice.is_trusted and weights_only is None:
            weights_only = False
        with self._keeper.loading(choice.path), loading.mapping_into_memory(self._trainer, str(path)):
            usual(path, weights_only)

    def _after_optimizers(self) -> None:
        trainer = self._trainer
        if self._optimizers is not None:
            return
        self._optimizers = self._faults.isolate(Feature.RECORD, identify.optimizers_of, trainer) or {}
        restore = self._restore_later
        self._restore_later = None
        if restore is None:
            self._note_optimizers()
            return
        parameters = list(trainer.lightning_module.parameters())
        restore()
        if list(map(id, parameters)) != list(map(id, trainer.lightning_module.parameters())):
            trainer.strategy.setup_optimizers(trainer)  # the model's `on_load_checkpoint` has replaced some

    def _note_optimizers(self) -> None:
        if self._optimizers is not None:
            self._keeper.note_optimizers(self._optimizers)

    def _ask_rank_zero(self, given: Any) -> Answer:
        # Choosing is isolated by itself, since a fault in it must not keep rank 0 from the all-reduce.
        answer = partial(self._faults.isolate, Feature.CHOOSING_CHECKPOINT, self._own_answer, given)
        return self._faults.isolate(Feature.RESUMING, self.ranks.answer_of_rank_zero, answer, given) or {}

    def _own_answer(self, given: Any) -> Answer:
        if self._chooser is None:
            identity = identify.identity_of(self._trainer, self._keeper.job)
            self._chooser = self._keeper.chooser(identity, loading.given_checkpoint(self._trainer, given))
        if self._optimizers is not None:
            self._chooser.note_optimizers(self._optimizers)
        elif self._chooser.needs_optimizers():
            return {"waits": True}
        try:
            choice = self._chooser.choose()
            if choice.is_resume and self._unsupported is not None:
                raise JobRefused(refusals.with_checkpoint(refusals.unsupported_version(self._unsupported), choice.path))
        except JobRefused as refusal:
            self._keeper.note_refusal(refusal)
            return {"refusal": str(refusal)}
        return {"choice": choice.as_plain_data()}

    def _follow(self, answer: Answer) -> Choice | None:
        """Take rank 0's choice, or raise its refusal. After a fault there is neither."""
        if "refusal" in answer:
            raise JobRefused(answer["refusal"])
        if "choice" not in answer:
            return None
        choice = Choice.from_plain_data(answer["choice"])
        self._faults.isolate(Feature.RECORD, self._keeper.follow, choice)
        return choice

    def _later_than_slurms(self, path: Any) -> str | None:
        """Find a checkpoint of the guard's that is later than Lightning's for Slurm, in a job without `resume`."""
        job = self._keeper.job
        if not path or job.resumes:
            return None
        later = self._faults.isolate(Feature.CHOOSING_CHECKPOINT, find.later_of_the_same_job, str(path), job.folder)
        if later:
            self._tell(f"resuming from {later}, which is at a later step than Lightning's {path}.")
        return later

    def _compare_ranks(self, path: Any) -> None:
        reads_step = bool(path) and not saving.loads_rank_zeros_path(self._trainer)
        if difference := self._faults.isolate(Feature.RESUMING, self.ranks.compare, path, reads_step=reads_step):
            raise ValueError(refusals.ranks_differ(difference))
        self.ranks.close()
