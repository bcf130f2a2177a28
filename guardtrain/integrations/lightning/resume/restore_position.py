"""Taking a resumed Trainer back to its checkpoint's position in the data.

Between two epochs, only the generators and persistent workers need restoring. Within an epoch, Lightning first makes
its iterator as usual. Just before the first fetch the loaders are replayed, the generators restored, and the batch
counters set. If the save came before a step's validation run or its end, those are run then.
"""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import notice
from guardtrain.events import MemoryLimitReached
from guardtrain.integrations.lightning.features import StageFeatures
from guardtrain.integrations.lightning.internals import counters, data, metrics, moments, saving
from guardtrain.integrations.lightning.resume.follow_data import TrainerDataFollower
from guardtrain.patching.patches import Patches, Undo
from guardtrain.resume import refusals
from guardtrain.resume.exact.restorer import StateRestorer
from guardtrain.resume.position.replay import DataReplay
from guardtrain.resume.position.stored import Position
from guardtrain.resume.refusals import DataProblem
from guardtrain.torch_internals import dataloader

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class PositionRestorer:
    """Restores a resumed fit's loop counters, loaders and random generators.

    Args:
        exact: What has restored the rest of the program, if the resume has to be exact. Whatever cannot be restored is
            then refused. Otherwise a notice says so, and the fit runs as it would without the guard.
        stops_if_endless: Whether a stream whose end cannot be reached ends the job.
    """

    def __init__(
        self,
        trainer: "Trainer",
        follower: TrainerDataFollower,
        position: Position,
        features: StageFeatures,
        patches: Patches,
        *,
        exact: StateRestorer | None = None,
        stops_if_endless: bool = False,
    ) -> None:
        self._trainer = trainer
        self._data = follower
        self._features = features
        self._faults = Faults() if exact else features.faults  # an exact resume survives no fault
        self._patches = patches
        self._exact = exact
        self._stops_if_endless = stops_if_endless
        self._place = position.place
        self._all_sums = [stored.sums for stored in position.ranks if stored]
        self._replay = DataReplay(follower, position, trainer.global_rank, trainer.world_size, self._faults)
        self._is_endless = False
        self._has_drifted = False
        self._unhook_reset: Undo | None = None
        if exact is None:
            self._replay.prepare_loading()
            self._unhook_reset = moments.around_reset(trainer, patches, self._reset)

    @property
    def steps_done(self) -> int:
        """The steps before the position. Lightning counts one only after its hooks, where a `ModelCheckpoint` saves."""
        is_uncounted = self._place.next in ("validation", "step_end")
        return self._place.steps + 1 if is_uncounted else self._place.steps

    def begin(self) -> None:
        """Restore a position between two epochs, or arrange to restore one within. Call it before the first epoch."""
        self.leave_counters_alone()
        self._replay.leave_loaders_to_themselves()
        if self._place.is_between_epochs:
            self._restore(self._replay.pass_over)
            return
        self._data.on_epoch_batches = self._within_epoch
        if self._exact is not None:
            counters.finish_last_epoch(self._trainer)

    def leave_counters_alone(self) -> None:
        """Let Lightning reset its loop in its own way from now on."""
        if self._unhook_reset is not None:
            self._unhook_reset()

    def _reset(self, usual: Callable[[], object]) -> None:
        if saving.is_tuning(None):
            usual()
        else:
            counters.reset_to(self._trainer, self._place)

    def _within_epoch(self) -> None:
        trainer = self._trainer
        place = self._place
        if self._exact is None:
            counters.follow_accumulation_schedule(trainer)
        if not place.is_last and (change := self._what_has_changed()):
            self._report(change)
            with self._data.beginning_epoch():
                counters.begin_epoch_again(trainer, place)
            return
        self._data.left_out = place.batches
        if place.is_last:
            self._restore(self._replay.pass_over)
        else:
            self._restore(self._move_data)
            self._check_streams()
        counters.set_batches_done(trainer, place.batches, is_last=place.is_last)
        if self._exact is None:
            self._faults.isolate(Feature.POSITION, self._restore_sums)
        if self._is_endless:
            raise MemoryLimitReached(refusals.ENDLESS_EPOCH, str(trainer.ckpt_path))
        if place.next != "batch":
            counters.end_step(trainer, has_validated=place.next == "step_end")

    def _what_has_changed(self) -> DataProblem | None:
        if problem := self._replay.world_size_problem(refusals.EPOCH_RESTARTS):
            return problem
        changes = self._replay.changed_sizes()
        if self._features.session is not None:
            changes = self._features.session.first_not_none("changed", changes)
        return None if changes is None else refusals.sizes_changed(changes)

    def _restore(self, move_data: Callable[[], None]) -> None:
        # A generator that the checkpoint does not have is best left where the replay takes it.
        with self._data.generators.kept(self._replay.stored.states.keys()):
            with self._replaying():
                move_data()
            if self._exact is None:
                self._faults.isolate(Feature.POSITION, self._start_validators)
        self._faults.isolate(Feature.POSITION, self._restore_generators)

    def _replaying(self) -> contextlib.AbstractContextManager[None]:
        if self._exact is None:
            return contextlib.nullcontext()
        is_over = self._place.is_last or self._place.is_between_epochs
        return self._exact.replaying(is_in_a_pass=not is_over)

    def _move_data(self) -> None:
        if self._is_left_to_loaders():
            return
        session = self._features.session
        obstacle = self._data.obstacle
        if obstacle is None and not self._replay.has_all_passes:
            obstacle = refusals.POSITION_NOT_STORED
        if obstacle is not None or session is None:
            self._report(DataProblem(str(obstacle), refusals.DATA_RESTARTS))
            return
        with session.reading_forward() as may_read_on:
            outcomes = self._replay.replay(may_read_on, self._exact.before_last_fetch if self._exact else None)
            has_leaked = self._on_any_rank("leaks", "given up" in outcomes)
        if self._exact is not None and self._on_any_rank("begins", "differs" in outcomes):
            self._report(refusals.DATA_DIFFERS)
        if has_leaked or self._on_any_rank("ends", "ends" in outcomes):
            self._start_again(has_leaked=has_leaked)
            return
        data.refetch(self._trainer, self._replay.prepare_fetch())
        self._has_drifted = "differs" in outcomes or "drifts" in outcomes

    def _is_left_to_loaders(self) -> bool:
        """Tell whether every loader has loaded its own state, so that nothing is replayed."""
        if self._exact is not None:
            return not self._data.tracked
        return counters.has_stateful_loaders(self._trainer)

    def _start_again(self, *, has_leaked: bool) -> None:
        """Begin the epoch's data anew, since the replay has not reached the position."""
        trainer = self._trainer
        has_no_end = math.isinf(trainer.num_training_batches) and trainer.max_steps < 0
        self._is_endless = has_leaked and has_no_end and self._stops_if_endless
        problem = refusals.STREAM_LEAKS if has_leaked else refusals.DATA_ENDS_EARLY
        if self._is_endless:
            self._report(problem._replace(outcome="."))
            return
        self._report(problem)
        for tracker in self._data.tracked:
            tracker.begin_again()
        data.refetch(trainer, [False] * len(self._data.loaders))

    def _check_streams(self) -> None:
        if self._exact is None:
            differs = self._replay.is_own and self._has_drifted
        else:
            differs = not self._exact.mend_streams(has_drifted=self._has_drifted)
        if self._on_any_rank("differs", differs):
            self._report(refusals.DATA_DIFFERS)

    def _start_validators(self) -> None:
        waiting = self._replay.stored.waiting_validators
        if not waiting:
            return
        data.load_validation_data(self._trainer)
        due = (loader for index, loader in enumerate(self._data.validation_loaders()) if index in waiting)
        self._data.start_validators([loader for loader in due if dataloader.would_keep_workers(loader)])

    def _restore_generators(self) -> None:
        self._replay.restore_generators()
        if self._exact is not None:
            return  # it has compared all of the data
        is_reloaded = getattr(self._trainer, "reload_dataloaders_every_n_epochs", 0) and self._place.is_between_epochs
        if not is_reloaded and self._replay.has_other_split():
            self._report(refusals.SPLIT_DIFFERS)
        if problem := self._replay.generators_problem():
            self._report(problem)

    def _restore_sums(self) -> None:
        sums = self._replay.stored.sums
        if self._place.is_last:
            metrics.conclude(self._trainer, sums, self._all_sums)
        elif sums:
            metrics.add_on_to(self._trainer, self._patches, sums)

    def _on_any_rank(self, topic: str, is_so: bool) -> bool:
        """Tell whether something is so on any rank. Every rank has to call it."""
        session = self._features.session
        if session is None:
            return is_so
        return bool(session.first_not_none(topic, True if is_so else None))

    def _report(self, problem: DataProblem) -> None:
        """Refuse for the problem if the resume has to be exact. Otherwise give a notice of what follows from it."""
        if self._exact is not None:
            self._exact.keeper.refuse(problem.refusal)
        if self._features.session is not None:
            self._features.session.tell(notice(problem.notice, on_all_ranks=True))
