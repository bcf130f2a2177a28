"""Putting the trackers between a Trainer and its training loaders."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.common.faults import Faults, Feature
from guardtrain.integrations.lightning.internals import counters, data, loops, metrics, moments
from guardtrain.patching.patches import Patches
from guardtrain.resume import refusals
from guardtrain.resume.position.follower import DataFollower
from guardtrain.resume.position.generators import Generators
from guardtrain.resume.position.stored import Place, RankPosition

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerDataFollower(DataFollower):
    """Follows a Trainer's data from `setup` on, since `estimated_stepping_batches` may make the loaders at any time.

    The trackers stand in for the loaders only while Lightning makes an epoch's iterator, which keeps them. So the
    script, which may ask the Trainer for its loaders, never sees one.

    Attributes:
        on_epoch_batches: Called once, just before an epoch's first batch is fetched.
    """

    def __init__(self, trainer: "Trainer", faults: Faults, patches: Patches, *, is_thorough: bool) -> None:
        super().__init__(trainer.lightning_module, trainer.strategy.root_device, patches, is_thorough=is_thorough)
        self._trainer = trainer
        self._faults = faults
        self.on_epoch_batches: Callable[[], None] | None = None
        self._standing_in = Patches()

    def hook(self) -> None:
        """Step in where Lightning makes its loaders, and where it iterates over them."""
        trainer = self._trainer
        moments.around_loading_data(trainer, self._patches, self._load)
        moments.before_first_iteration(trainer, self._patches, self._track)
        moments.around_starting_batches(trainer, self._patches, self._start_batches)
        if self._is_thorough:
            moments.after_loading_validation_data(trainer, self._patches, self._follow_validators)

    def training_loaders(self) -> list[Any]:
        return loops.train_loaders(self._trainer)

    def validation_loaders(self) -> list[Any]:
        return loops.evaluation_loaders(self._trainer, "fit")

    def _batches_a_step(self) -> int:
        return self._trainer.accumulate_grad_batches

    def unload(self) -> None:
        """Have the loaders made again, under the generators' states that `at_loading` has by then."""
        if self.training_loaders():
            data.unload_training_data(self._trainer)
            self._forget_loaders()

    def beginning_epoch(self) -> Patches:
        """Have the trackers stand in for the loaders. Within the returned context, an `iter` begins an epoch's data."""
        if self.has_other_loaders:
            self._faults.isolate(Feature.POSITION, self._make_trackers)
        if self.tracked and not self._faults.is_off(Feature.POSITION):
            data.iterate_over(self._trainer, self._standing_in, self.iterables)
            for tracker in self.tracked:
                tracker.is_epoch_start = True
                self._standing_in.on_removal(partial(setattr, tracker, "is_epoch_start", False))
        return self._standing_in

    @property
    def obstacle(self) -> str | None:
        """The reason that keeps the followed loaders from being taken to a position, if anything does."""
        if data.hands_over_the_iterator(self._trainer):
            return refusals.FETCHES_ITS_OWN_BATCHES
        if len(self.with_own_state) == len(self.training_loaders()):
            return None
        is_followed = data.is_iterating_over(self._trainer, self.iterables)
        is_replayable = all(tracker.is_replayable for tracker in self.tracked)
        if self._faults.is_off(Feature.POSITION) or not is_followed or not is_replayable:
            return refusals.LOADER_NOT_FOLLOWED
        if not all(tracker.is_in_order for tracker in self.tracked):
            return refusals.LOADER_OUT_OF_ORDER
        return None

    def position_at(self, place: Place) -> RankPosition:
        """Describe this rank's data, generators and logged sums as they were at the place."""
        trainer = self._trainer
        return self._position_at(
            place,
            {} if place.is_between_epochs else metrics.epoch_sums(trainer),
            is_replayable=self.obstacle is None,
            fetches_ahead=data.fetches_ahead(trainer),
            is_validating=trainer.validating,
            is_step_unfinished=counters.is_step_unfinished(trainer),
        )

    def can_recycle(self) -> bool:
        """Tell whether any loader has workers that can be replaced."""
        if self._faults.is_off(Feature.RECYCLING):
            return False
        return not data.hands_over_the_iterator(self._trainer) and self._has_workers_to_recycle()

    def recycle(self) -> bool:
        """Replace the workers. Return whether the new ones continue the random streams of the old."""
        salt = 1 + loops.current_step(self._trainer)
        return self._recycle(salt, is_iterated=data.is_iterating_over(self._trainer, self.iterables))

    def _load(self, load: Callable[[], object]) -> None:
        if self.loaders or not self.at_loading:
            self.at_loading = self._faults.isolate(Feature.POSITION, Generators({}).read) or {}
        else:
            self._faults.isolate(Feature.POSITION, self.generators.write, self.at_loading)
        with self._standing_in:
            load()

    def _track(self) -> None:
        self.iterables = []
        self.beginning_epoch()  # `_load` ends it

    def _start_batches(self, start: Callable[[], object]) -> None:
        self.left_out = loops.batches_this_epoch(self._trainer)
        with self.beginning_epoch():
            start()
        action = self.on_epoch_batches
        self.on_epoch_batches = None
        if action is not None:
            action()
